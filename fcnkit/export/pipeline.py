"""The one export pipeline: plain graph, passes, check, and only then the file."""

import copy
import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fcnkit.models import Checkpoint  # isort: skip  (first: it names the extra that brings torch)

import torch
from torch import nn

from fcnkit.export.passes.byte_input import take_bytes
from fcnkit.export.passes.mask_output import give_mask
from fcnkit.export.plain import plain_graph
from fcnkit.export.probes import SIZE, make_probes
from fcnkit.measure.parity import CASES, MEDIUM, compare, mosaics
from fcnkit.models.reference import numpy_scores
from fcnkit.models.weights import weights_hash
from fcnkit.runtime.engines.cpu import CpuEngine
from fcnkit.runtime.errors import CheckFailedError, InputError, ModelError, check_choice
from fcnkit.runtime.files import PathLike, check_output
from fcnkit.runtime.graph.half import at_precision, rounded_like_a_gpu
from fcnkit.runtime.graph.ranges import ranges_record
from fcnkit.runtime.model_file import PROBES_KEY, RANGES_KEY, ModelFile
from fcnkit.runtime.ort import onnxruntime
from fcnkit.runtime.parity import Parity
from fcnkit.runtime.spec import PRECISIONS, ModelSpec


@dataclass(frozen=True)
class Exported:
    """What `export` wrote. It can be passed wherever a path can."""

    path: Path
    spec: ModelSpec
    parity: Parity
    notes: list[str]  # passes that declined, with their reasons

    def __fspath__(self) -> str:
        return str(self.path)


def export(
    source: PathLike | nn.Module,
    spec: ModelSpec | None = None,
    output: PathLike | None = None,
    *,
    precision: str = "fp32",
    raw: bool = False,
) -> Exported:
    """Write a checkpoint, or a module with its spec, as ONNX that is checked against PyTorch.

    A module maps normalised NCHW images to scores of the same height and width; it is left as it
    is. The default output lies beside the checkpoint, or is `model.onnx`.
    """
    check_choice("the precision", precision, PRECISIONS)
    onnxruntime()  # for the check; if it is missing, say so before the slow part
    if isinstance(source, nn.Module) != isinstance(spec, ModelSpec):
        raise InputError(
            "export takes a checkpoint's path alone, or a module with a ModelSpec; "
            "name the file to write with output="
        )
    if isinstance(source, nn.Module):
        assert spec
        module, origin = copy.deepcopy(source).cpu().float().eval(), Path("model.pt")
    else:
        checkpoint = Checkpoint.load(source)
        module, spec, origin = checkpoint.model, checkpoint.spec, Path(source)
    variant = (".raw" if raw else "") + ("" if precision == "fp32" else f".{precision}")
    path = Path(output) if output else origin.with_name(f"{origin.stem}{variant}.onnx")
    check_output(path, (".onnx",), origin)

    model, notes = convert(module, spec, str(path), raw=raw)
    model = at_precision(model, precision)
    parity = _check(model, module)
    model.save(path)
    return Exported(path, model.spec, parity, notes)


def convert(
    module: nn.Module, spec: ModelSpec, name: str, *, raw: bool
) -> tuple[ModelFile, list[str]]:
    """An eval-mode module as an fp32 model that has not been checked, and the passes' notes."""
    _check_scores_shape(module, spec)
    graph, head_input, notes = plain_graph(module, len(spec.classes)), None, []
    if not raw:
        graph, head_input, declined = give_mask(take_bytes(graph, spec))
        notes = [f"the upsampling runs as written: {declined}"] if declined else []
    spec = replace(
        spec, precision="fp32", raw=raw, head_input=head_input, weights_sha256=weights_hash(module)
    )
    records = {PROBES_KEY: json.dumps(make_probes(module, spec).to_dict())}
    model = ModelFile(name, graph, spec, records)
    records[RANGES_KEY] = ranges_record(model)
    return model, notes


def _check_scores_shape(module: nn.Module, spec: ModelSpec) -> None:
    expected = (1, len(spec.classes), *SIZE)
    with torch.no_grad():
        scores = module(torch.zeros(1, 3, *SIZE))
    found = tuple(scores.shape) if isinstance(scores, torch.Tensor) else type(scores).__name__
    if found != expected:
        raise ModelError(
            f"the module gives {found} for one image of {SIZE}; with {len(spec.classes)} classes "
            f"it must give one tensor of {expected}: wrap it, or correct the spec's classes"
        )


def _check(model: ModelFile, module: nn.Module) -> Parity:
    """The graph as any program would run it and, where that differs, as the cpu engine does."""
    runnable = model if model.spec.precision == "fp32" else rounded_like_a_gpu(model)
    engines = [CpuEngine(runnable, as_written=True)]
    if model.head and model.head.kernel is None and runnable is model:
        engines.append(CpuEngine(model))
    batches = [model.probes.images, *mosaics(model.probes, [*CASES, MEDIUM])]
    parities = compare(engines, partial(numpy_scores, module, model.spec), batches)
    for parity in parities:
        if parity.faults:
            remedy = (
                "the network must compute the same at every size, and without randomness"
                if model.spec.precision == "fp32"
                else "export it in fp32"
            )
            if not parity.conclusive:
                remedy = "a model that gives one class for any image needs more training"
            raise CheckFailedError(
                f"{model.name} was not written: {'; '.join(parity.faults)}; {remedy}"
            )
    return parities[0]
