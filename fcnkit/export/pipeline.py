"""The one export pipeline: plain graph, passes, check, and only then the file."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnx import TensorProto

from fcnkit.core.errors import CheckFailedError, InputError, ModelError, check_choice
from fcnkit.core.files import PathLike, check_output
from fcnkit.core.sizes import Size, SizeLike
from fcnkit.core.spec import EXTRAS, INT8_TARGETS, PRECISIONS, ModelSpec
from fcnkit.data.finding import photographs
from fcnkit.export.camera import CLASS_LIST_SUFFIX, Sizing, check_camera, save_class_list
from fcnkit.export.convert import Converter
from fcnkit.export.int8.calibration import CalibrationImages, read_tiles
from fcnkit.export.normalisation_check import check_normalisation
from fcnkit.importers.options import ImportOptions
from fcnkit.importers.source import Source, is_pretrained, open_source
from fcnkit.measure.verification import verify_engines
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.fp16.convert import at_precision, rounded_like_a_gpu
from fcnkit.runtime.model_file import ModelFile, has_spec, parse_model
from fcnkit.runtime.ort import onnxruntime
from fcnkit.runtime.parity import Parity

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Exported:
    """What `export` wrote. It can be passed wherever a path can."""

    path: Path
    spec: ModelSpec
    parity: Parity
    notes: list[str]  # what was assumed of another program's file, and why any pass declined

    def __fspath__(self) -> str:
        return str(self.path)


def export(
    source: "PathLike | nn.Module",
    spec: ModelSpec | None = None,
    output: PathLike | None = None,
    *,
    precision: str = "fp32",
    calibrate: PathLike | None = None,
    target: str | None = None,
    raw: bool = False,
    extra: str | None = None,
    scale: str | None = None,
    max_side: int | None = None,
    input_size: SizeLike | None = None,
    options: ImportOptions | None = None,
    check_on: PathLike | None = None,
) -> Exported:
    """Write a model file, or a module with its spec, as ONNX that is checked against the original.

    A module maps normalised NCHW images to scores; it is left as it is. The default output lies
    beside the file, or is `model.onnx`. INT8 needs `calibrate`, a folder of images, and is made for
    one `target`: "cpu", the default, or "trt". `extra` adds the output "confidence" or "logits".
    `scale` is "frame" or "pixel", and says how to run an image of another size than training's.
    `max_side` shrinks larger ones. With `input_size`, the file takes frames of that (height, width)
    and resizes them itself. These three can also be given to an `.onnx` that fcnkit wrote.
    `options` states what another program's file does not hold. `check_on` is labelled data, on
    which no other usual normalisation may be clearly better.
    """
    check_choice("the precision", precision, PRECISIONS)
    if extra is not None:
        check_choice("--with", extra, EXTRAS)
    if extra and raw:
        raise InputError("--raw gives the scores themselves; drop it, or --with")
    sizing = Sizing(scale, max_side, None if input_size is None else Size.of(input_size))
    if sizing.input_size and (raw or extra):
        raise InputError("--input-size gives only a mask; drop it, or --raw and --with")
    samples = _calibration_images(precision, calibrate, target, raw)
    target = (target or "cpu") if samples else None
    onnxruntime()  # for the check; if it is missing, say so before the slow part
    if isinstance(source, str | os.PathLike) == isinstance(spec, ModelSpec):
        raise InputError(
            "export takes a checkpoint's path alone, or a module with a ModelSpec; "
            "name the file to write with output="
        )
    origin = Path(source if isinstance(source, str | os.PathLike) else "model.pt")
    number_type = "" if precision == "fp32" else "-".join(filter(None, (precision, target)))
    variants = filter(None, ("raw" if raw else extra, number_type, str(sizing.input_size or "")))
    path = Path(output) if output else default_output(origin, *variants)
    if not output and _is_someone_elses(path):
        path = path.with_suffix(".fcnkit.onnx")  # the file of that name is someone's own export
    check_output(path, (".onnx",), origin)
    keeps_the_graph = not (spec or samples or raw or extra or check_on)
    if sizing != Sizing() and keeps_the_graph and (model := _already_exported(origin)):
        stated = (options or ImportOptions()).renamed(model.spec, origin)
        stated, notes = sizing.applied(_for_precision(stated, precision))
        model = replace(model, name=str(path), spec=stated)
        model = model if precision == "fp32" else at_precision(model, precision)
        return _written(model, _check_on_probes(model, origin), notes)
    original: Source
    if spec:
        from fcnkit.importers.module import ModuleSource

        original = ModuleSource.from_module(source, spec)
    else:
        original = open_source(origin, options or ImportOptions())
    original.spec, assumed = sizing.applied(_for_precision(original.spec, precision))

    checked = [check_normalisation(original, Path(check_on))] if check_on else []
    converter, notes = Converter(original, str(path), extra), original.notes + assumed + checked
    if samples and target:
        model, parity, count = _first_passing_int8(converter, samples, target)
        if count:
            notes.append(f"the {count} most sensitive layers stay in float; `bench` shows the cost")
    else:
        model = at_precision(converter.in_float(raw=raw), precision)
        parity = check(model, original)
    if precision != "fp32":
        notes.append(_precision_note(model))
    return _written(model, parity, notes + converter.notes)


def _for_precision(spec: ModelSpec, precision: str) -> ModelSpec:
    """Without the engine that `tune` chose for another precision, which `auto` would follow."""
    is_kept = precision in ("fp32", spec.precision)
    return spec if is_kept else replace(spec, engine=None, run_precision=None)


def _written(model: ModelFile, parity: Parity, notes: list[str]) -> Exported:
    path = Path(model.name)
    if model.spec.input_size:
        class_list = path.with_suffix(CLASS_LIST_SUFFIX)
        notes = [*notes, check_camera(model), f"its classes and colours are in {class_list}"]
        if model.spec.target == "cpu":
            notes.append("this form of INT8 is for CPUs; TensorRT needs --target trt, or fp16")
        save_class_list(model.spec, class_list)
    model.save(path)
    return Exported(path, model.spec, parity, notes)


def _already_exported(path: Path) -> ModelFile | None:
    """A file of ours that gives masks. A raw one goes through every pass, as anyone's does."""
    if path.suffix.lower() != ".onnx" or not has_spec(parse_model(path)):
        return None
    model = ModelFile.load(path)
    return None if model.spec.raw else model


def _check_on_probes(model: ModelFile, origin: Path) -> Parity:
    with _as_any_program_runs_it(model) as engine:
        parity = engine.probe(model.probes)
    if parity.faults:
        raise CheckFailedError(
            f"{model.name} was not written: {'; '.join(parity.faults)}; export {origin} again "
            "from its checkpoint"
        )
    return parity


def _as_any_program_runs_it(model: ModelFile) -> CpuEngine:
    is_half = model.spec.precision == "fp16"
    return CpuEngine(rounded_like_a_gpu(model) if is_half else model, as_written=True)


def _precision_note(model: ModelFile) -> str:
    precision, tensors = model.spec.precision, model.onnx.graph.initializer
    wanted = TensorProto.FLOAT16 if precision == "fp16" else TensorProto.INT8
    taken = sum(math.prod(each.dims) for each in tensors if each.data_type == wanted)
    share = taken / sum(math.prod(each.dims) for each in tensors)
    return f"{share:.1%} of the weights are {precision}"


def default_output(origin: Path, *variants: str) -> Path:
    """`x.pth.tar` gives `x.onnx`, and someone else's `x.onnx` gives `x.fcnkit.onnx`.

    A folder's model goes beside it, and that of a name on the hub goes here.
    """
    if is_pretrained(origin):
        folder = origin if origin.name.strip(".") else origin.resolve()
        place = folder.parent if folder.is_dir() else Path()
        return place / ".".join([folder.name or "model", *variants, "onnx"])
    stem = re.sub(r"(?i)(\.pth?)?\.[^.]*$", "", origin.name) or "model"
    if not variants and origin.suffix.lower() == ".onnx":
        variants = ("fcnkit",)
    return origin.parent / ".".join([stem, *variants, "onnx"])


def _is_someone_elses(path: Path) -> bool:
    with suppress(ModelError):  # absent, or damaged
        return not has_spec(parse_model(path))
    return False


def _first_passing_int8(
    converter: Converter, samples: CalibrationImages, target: str
) -> tuple[ModelFile, Parity, int]:
    refusals = []
    for count, model in converter.int8_forms(samples.calibration, target):
        try:
            return model, check(model, converter.source, samples.held_out), count
        except CheckFailedError as error:
            refusals.append(error)
            if isinstance(error, _InconclusiveError):
                break
    raise refusals[0]


class _InconclusiveError(CheckFailedError):
    pass


def _calibration_images(
    precision: str, calibrate: PathLike | None, target: str | None, raw: bool
) -> CalibrationImages | None:
    if precision != "int8":
        if calibrate or target:
            raise InputError(f"--calibrate and --target are for int8, not {precision}; drop them")
        return None
    if calibrate is None or raw:
        raise InputError(
            "int8 needs --calibrate, a folder of typical images, and has no --raw form"
        )
    check_choice("the target", target or "cpu", INT8_TARGETS)
    return CalibrationImages.of(photographs(Path(calibrate)), calibrate)


_REMEDIES = {
    "fp32": "the network must compute the same at every size, and without randomness: one that "
    "keeps a size from its trace, or branches on it, works only at that size",
    "fp16": "export it in fp32",
    "int8": "leaving most of its layers in float did not mend that: calibrate on more images "
    "like those that it will see, or export it in fp32",
}


def check(model: ModelFile, original: Source, held_out: Sequence[Path] = ()) -> Parity:
    """The graph as any program would run it, and as the cpu engine does, against the original."""
    precision = model.spec.precision
    engines = [_as_any_program_runs_it(model)]
    if model.head and precision != "fp16":
        engines.append(CpuEngine(model))
    photos = read_tiles(held_out, model.spec)
    parities, _ = verify_engines(engines, original.scores, model.probes, photos, quick=True)
    if parity := next((each for each in parities if each.faults), None):
        refusal = f"{model.name} was not written: {'; '.join(parity.faults)}"
        if parity.conclusive:
            raise CheckFailedError(f"{refusal}; {_REMEDIES[precision]}")
        remedy = "a model that gives one class for any image needs more training"
        if precision == "int8":
            remedy += ", or calibration images that show its classes"
        if len(model.spec.classes) == 2:
            remedy += "; one channel must be a logit, or come from a sigmoid"
        raise _InconclusiveError(f"{refusal}; {remedy}")
    return parities[0]
