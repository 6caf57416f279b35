"""`verify`: does a model, on an engine, still give PyTorch's masks?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from fcnkit.core.errors import InputError
from fcnkit.core.image_files import read_image
from fcnkit.core.images import Pixels, resize_image
from fcnkit.core.sizes import MAX_PIXELS, Size
from fcnkit.core.spec import ModelSpec
from fcnkit.data.finding import photographs
from fcnkit.export.sources.base import Source, open_source
from fcnkit.importers.options import Statement
from fcnkit.measure.verification import CASES, LARGE, MEDIUM, Case, compare, mosaics
from fcnkit.runtime.engines.base import Engine, EngineOptions
from fcnkit.runtime.model_file import has_spec, parse_model
from fcnkit.runtime.parity import Parity
from fcnkit.runtime.probes import Probes
from fcnkit.workflows.open_model import is_checkpoint, open_model, read_exported


@dataclass(frozen=True)
class Verdict:
    passed: bool
    pixel_agreement: float
    conclusive: bool
    faults: list[str]
    reference: str  # the checkpoint, or "probes"
    engine: str
    precision: str
    inputs: list[str]
    iou: dict[str, float]
    score_error: float | None  # as a share of the largest score, where the file gives scores


def verify(
    model: Path,
    reference: Path | None,
    engine: str,
    images: Path | None,
    options: EngineOptions,
    statement: Statement | None = None,
) -> Verdict:
    if is_checkpoint(model):
        raise InputError(
            f"{model} is a checkpoint, and verify checks what was exported from one; run "
            f"`fcnkit verify {model.with_suffix('.onnx')} --reference {model}`"
        )
    if images and not reference:
        raise InputError("--images needs PyTorch's answers for them; add --reference X.pt")
    photos = photographs(images) if images else []
    if images and not photos:
        raise InputError(f"{images} is not a folder with images in it; check the path")
    probes = read_exported(model).probes
    options = replace(options, check_probes=False)
    with open_model(model, engine, options, photos, max_side=MAX_PIXELS, whole=True) as running:
        if reference:
            parity, inputs, faults = _against(
                _original(reference, running.spec, statement or Statement()),
                running,
                probes,
                photos,
            )
        else:
            parity, faults = running.probe(probes), []
            inputs = [f"{len(probes.images)} of {probes.size}"]
    faults += parity.faults
    met_pytorch = reference and (photos or running.spec.precision != "int8")
    return Verdict(
        passed=not faults,
        pixel_agreement=parity.pixel_agreement,
        conclusive=parity.conclusive,
        faults=faults,
        reference=str(reference) if met_pytorch else "probes",
        engine=running.name,
        precision=running.spec.precision,
        inputs=inputs,
        iou=parity.iou,
        score_error=parity.score_error,
    )


def _original(path: Path, exported: ModelSpec, statement: Statement) -> Source:
    """Another program's file holds no classes or normalisation, so it takes the export's."""
    is_foreign = statement.builder or (
        path.suffix.lower() == ".onnx" and not has_spec(parse_model(path))
    )
    count = str(len(exported.classes)) if statement.builder else None
    original = open_source(
        path, replace(statement, mean="imagenet", classes=count) if is_foreign else statement
    )
    if original.is_foreign and len(original.spec.classes) == len(exported.classes):
        original.spec = exported
    return original


def _against(
    original: Source, engine: Engine, probes: Probes, photos: list[Path]
) -> tuple[Parity, list[str], list[str]]:
    spec, answers = engine.spec, original.scores
    faults = _spec_faults(spec, original.spec)
    if spec.weights_sha256 != original.weights_hash():
        faults.append("the model was exported from other weights than the reference's")
    if len(spec.classes) != len(original.spec.classes):
        return Parity(spec), [], faults

    def pictures() -> Iterator[Pixels]:
        for photo in photos:
            image = read_image(photo, spec.value_range)
            yield (resize_image(image, Size(*spec.fixed_size)) if spec.fixed_size else image)[None]

    if engine.spec.precision == "int8":  # it is faithful only on images like its calibration's
        parity = engine.probe(probes)
        if not photos:
            return parity, ["INT8 meets PyTorch itself only on --images"], faults
        faults += [f"on the probes, {fault}" for fault in parity.faults]
        parity = compare(
            [engine],
            answers,
            pictures(),
        )[0]
        return parity, ["the probes", f"{len(photos)} of your images"], faults

    cases = [Case(len(probes.images), probes.size), *CASES, MEDIUM, LARGE]
    if spec.fixed_size:
        cases = cases[:1]
    elif engine.profile:
        cases = [case for case in cases if engine.profile.takes(case.size)]
        bounds = (engine.profile.min_size, engine.profile.max_size)
        cases += [Case(1, size) for size in dict.fromkeys(bounds) if Case(1, size) not in cases]

    def batches() -> Iterator[Pixels]:
        if cases[0].size == probes.size:
            yield probes.images
        yield from mosaics(probes, cases)
        yield from pictures()

    inputs = [f"{case.batch} of {case.size}" for case in cases]
    inputs += [f"{len(photos)} of your images"] if photos else []
    return compare([engine], answers, batches())[0], inputs, faults


def _spec_faults(exported: ModelSpec, trained: ModelSpec) -> list[str]:
    """Equal masks are not enough if they are named, coloured or fed differently."""
    return [
        f"the spec's {field} is not the checkpoint's"
        for field in (
            "classes",
            "palette",
            "mean",
            "std",
            "channels",
            "max_side",
            "label_ids",
            "value_range",
        )
        if getattr(exported, field) != getattr(trained, field)
    ]
