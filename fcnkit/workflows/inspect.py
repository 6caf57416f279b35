"""`inspect`: what a model file holds."""

import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnx import helper

from fcnkit.importers.options import NOTHING_STATED
from fcnkit.importers.source import open_source
from fcnkit.runtime.graph.edit import sides
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.open_model import is_checkpoint, read_exported


def inspect(path: Path) -> dict[str, Any]:
    facts = _checkpoint_facts(path) if is_checkpoint(path) else _exported_facts(path)
    return {"file": str(path), "bytes": path.stat().st_size if path.is_file() else None, **facts}


def _checkpoint_facts(path: Path) -> dict[str, Any]:
    source = open_source(path, NOTHING_STATED)
    assert source.module is not None
    return {
        "kind": "checkpoint",
        "architecture": source.checkpoint and asdict(source.checkpoint.model.architecture),
        "parameters": sum(each.numel() for each in source.module.parameters()),
        **source.spec.to_dict(),
        "weights_sha256": source.weights_hash(),
    }


def _exported_facts(path: Path) -> dict[str, Any]:
    model = read_exported(path)
    shared = {"probes": len(model.probes.images), **model.spec.to_dict()}
    if not isinstance(model, ModelFile):
        return {**model.facts(), **shared}
    graph, head = model.onnx.graph, model.head
    ends = {
        end: {
            "name": value.name,
            "type": helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            "shape": sides(value),
        }
        for end, value in (("input", graph.input[0]), ("output", graph.output[0]))
    }
    if size := model.spec.input_size:
        ends["input"]["shape"], ends["output"]["shape"] = [1, *size, 3], [1, *size]
    kind = "bilinear" if head and head.kernel is None else "learned"
    return {
        "kind": "onnx",
        **ends,
        "head": f"{kind} {head.stride}x, then argmax" if head else "as written",
        "parameters": sum(math.prod(tensor.dims) for tensor in graph.initializer),
        "operators": dict(Counter(node.op_type for node in graph.node).most_common()),
        **shared,
    }
