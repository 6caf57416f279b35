"""How large each tensor gets, which decides whether half precision can hold it.

The mask cannot tell: ArgMax turns NaN into class 0, and ONNX Runtime's CPU provider computes a
half-precision graph in fp32. So the intermediates themselves are measured.
"""

import hashlib
import json

import numpy as np
from onnx import ModelProto, TensorProto, shape_inference

from fcnkit.core.images.arrays import Pixels, normalise, pad
from fcnkit.runtime.graph.edit import IMAGE, Writer, assemble, tensor_info
from fcnkit.runtime.model_file import RANGES_KEY, ModelFile, parse_json
from fcnkit.runtime.ort import open_session, translated_errors


def float_tensors(model: ModelProto) -> set[str]:
    """The names of all fp32 tensors: inputs, constants, intermediates and outputs."""
    graph = shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    names = {each.name for each in values if each.type.tensor_type.elem_type == TensorProto.FLOAT}
    return names | {each.name for each in graph.initializer if each.data_type == TensorProto.FLOAT}


def peaks(model: ModelFile) -> dict[str, float]:
    """Each fp32 tensor's largest magnitude: as export stored it, if the graph is still the same.

    The stored record lets a device with TensorRT alone convert a model.
    """
    stored = parse_json(model.records.get(RANGES_KEY, "null"), model.name)
    if isinstance(stored, dict) and stored.get("graph_sha256") == graph_hash(model.onnx):
        found = stored.get("peaks")
        if isinstance(found, dict) and all(isinstance(peak, float) for peak in found.values()):
            return found
    return measure_peaks(model)


def ranges_record(graph: ModelProto, peaks: dict[str, float]) -> str:
    return json.dumps({"graph_sha256": graph_hash(graph), "peaks": peaks})


def graph_hash(model: ModelProto) -> str:
    return hashlib.sha256(model.graph.SerializeToString()).hexdigest()


def measure_peaks(model: ModelFile) -> dict[str, float]:
    graph, floats = model.onnx.graph, float_tensors(model.onnx)
    names = [IMAGE, *(name for node in graph.node for name in node.output)]
    names = [name for name in names if name in floats]
    meters = Writer("peak")
    outputs = [
        tensor_info(
            meters.op("ReduceMax", meters.op("Abs", name), keepdims=0), TensorProto.FLOAT, []
        )
        for name in names
    ]
    metered = assemble(model.onnx, [*graph.node, *meters.nodes], outputs=outputs)
    session = open_session(metered.SerializeToString(), model.name)
    probes = pad(model.probes.images, model.spec.padding)
    with translated_errors(f"run {model.name}"):
        readings = [
            session.run(None, {IMAGE: normalise(image, model.spec) if model.spec.raw else image})
            for image in np.concatenate([probes, _harsh_images(probes.shape[1:])])[:, None]
        ]
    return dict(zip(names, np.nan_to_num(readings, nan=1e38).max(axis=0).tolist(), strict=True))


def _harsh_images(shape: tuple[int, ...]) -> Pixels:
    """Black, white, and saturated random blocks of several sizes: harsher than any photo."""
    height, width, _ = shape
    noise = np.random.default_rng(0).integers(0, 2, shape, np.uint8) * np.uint8(255)
    blocks = [noise[np.arange(height) // side][:, np.arange(width) // side] for side in (1, 4, 16)]
    return np.stack([np.zeros_like(noise), np.full_like(noise, 255), *blocks])
