"""The one export pipeline: plain graph, passes, check, and only then the file."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fcnkit.models import Checkpoint  # isort: skip  (first: it names the extra that brings torch)

from torch import nn

from fcnkit.data.finding import photographs
from fcnkit.export.calibration import Samples, pieces
from fcnkit.export.convert import Converter
from fcnkit.measure.parity import CASES, MEDIUM, compare, mosaics
from fcnkit.models.reference import numpy_scores
from fcnkit.runtime.engines.cpu import CpuEngine
from fcnkit.runtime.errors import CheckFailedError, InputError, check_choice
from fcnkit.runtime.files import PathLike, check_output
from fcnkit.runtime.graph.half import at_precision, rounded_like_a_gpu
from fcnkit.runtime.images import Pixels
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.ort import onnxruntime
from fcnkit.runtime.parity import Parity
from fcnkit.runtime.spec import INT8_TARGETS, PRECISIONS, ModelSpec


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
    calibrate: PathLike | None = None,
    target: str | None = None,
    raw: bool = False,
) -> Exported:
    """Write a checkpoint, or a module with its spec, as ONNX that is checked against PyTorch.

    A module maps normalised NCHW images to scores of the same height and width; it is left as it
    is. The default output lies beside the checkpoint, or is `model.onnx`. INT8 needs
    `calibrate`, a folder of images, and is made for one `target`: "cpu", the default, or "trt".
    """
    check_choice("the precision", precision, PRECISIONS)
    samples = _calibration_samples(precision, calibrate, target, raw)
    target = (target or "cpu") if samples else None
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
    variant += f"-{target}" if target else ""
    path = Path(output) if output else origin.with_name(f"{origin.stem}{variant}.onnx")
    check_output(path, (".onnx",), origin)

    converter = Converter(module, spec, str(path))
    if samples and target:
        model = converter.in_int8(samples.calibration, target)
    else:
        model = at_precision(converter.in_float(raw=raw), precision)
    parity = check(model, module, samples.held_out if samples else ())
    model.save(path)
    return Exported(path, model.spec, parity, converter.notes)


def _calibration_samples(
    precision: str, calibrate: PathLike | None, target: str | None, raw: bool
) -> Samples | None:
    if precision != "int8":
        if calibrate or target:
            raise InputError(f"--calibrate and --target are for int8, not {precision}; drop them")
        return None
    if calibrate is None or raw:
        raise InputError(
            "int8 needs --calibrate, a folder of typical images, and has no --raw form"
        )
    check_choice("the target", target or "cpu", INT8_TARGETS)
    return Samples.of(photographs(Path(calibrate)), calibrate)


_REMEDIES = {
    "fp32": "the network must compute the same at every size, and without randomness",
    "fp16": "export it in fp32",
    "int8": "calibrate on more images like those that it will see, let `fcnkit tune` keep "
    "sensitive layers in float, or export it in fp32",
}


def check(model: ModelFile, module: nn.Module, held_out: Sequence[Path] = ()) -> Parity:
    """The graph as any program would run it, and as the cpu engine does, against PyTorch.

    INT8 is judged on `held_out` images: it is faithful only on those like its calibration's.
    """
    precision = model.spec.precision
    engines = [
        CpuEngine(rounded_like_a_gpu(model) if precision == "fp16" else model, as_written=True)
    ]
    if model.head and precision != "fp16":
        engines.append(CpuEngine(model))
    batches: Iterable[Pixels] = pieces(held_out, model.spec)
    if precision != "int8":
        batches = [model.probes.images, *mosaics(model.probes, [*CASES, MEDIUM])]
    parities = compare(engines, partial(numpy_scores, module, model.spec), batches)
    if precision == "int8":
        parities.append(engines[-1].probe(model.probes))
    for parity in parities:
        if parity.faults:
            remedy = _REMEDIES[precision]
            if not parity.conclusive:
                remedy = "a model that gives one class for any image needs more training"
            raise CheckFailedError(
                f"{model.name} was not written: {'; '.join(parity.faults)}; {remedy}"
            )
    return parities[0]
