"""`verify`: does a model, on an engine, still give PyTorch's masks?"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fcnkit.core.errors import InputError
from fcnkit.core.images.arrays import Pixels, resize_image
from fcnkit.core.images.files import read_image
from fcnkit.core.scaling import Scaling
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.data.finding import photographs
from fcnkit.export.pipeline import default_output
from fcnkit.importers.options import ImportOptions
from fcnkit.importers.source import Source, open_source
from fcnkit.measure.verification import verify_engines
from fcnkit.runtime.engines.base import Engine, EngineOptions
from fcnkit.runtime.parity import Parity
from fcnkit.runtime.probes import Probes
from fcnkit.workflows.open_model import (
    is_checkpoint,
    open_model,
    read_exported,
    run_sizes,
    sizes_of,
)

_COMPARED_FIELDS = (
    "classes", "palette", "mean", "std", "channels", "label_ids", "value_range", "bands",
)  # fmt: skip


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
    notes: list[str]  # what was assumed of another program's reference


def verify(
    model: Path,
    reference: Path | None,
    engine: str,
    images: Path | None,
    options: EngineOptions,
    stated: ImportOptions | None = None,
) -> Verdict:
    if is_checkpoint(model):
        raise InputError(
            f"{model} is a checkpoint, and verify checks what was exported from one; run "
            f"`fcnkit verify {default_output(model)} --reference {model}`"
        )
    if images and not reference:
        raise InputError("--images needs PyTorch's answers for them; add --reference X.pt")
    photos = photographs(images) if images else []
    if images and not photos:
        raise InputError(f"{images} is not a folder with images in it; check the path")
    probes, stated = read_exported(model).probes, stated or ImportOptions()
    options = replace(options, check_probes=False, run_sizes=run_sizes(sizes_of(photos), Scaling()))
    with open_model(model, engine, options) as running:
        if reference:
            original = open_source(reference, replace(stated, fallback=running.spec))
            parity, inputs = _against(original, running, probes, photos)
            faults, notes = _identity_faults(running.spec, original), original.notes
        else:
            parity, inputs = running.probe(probes), [f"{len(probes.images)} of {probes.size}"]
            faults, notes = [], []
        faults += parity.faults
        if not faults:
            with running.warming_up():  # in which an engine may compile for the probes' shape
                faults = [f"after warming up, {each}" for each in running.probe(probes).faults]
    used_reference = reference and (photos or running.spec.precision != "int8")
    return Verdict(
        passed=not faults,
        pixel_agreement=parity.pixel_agreement,
        conclusive=parity.conclusive,
        faults=faults,
        reference=str(reference) if used_reference else "probes",
        engine=running.name,
        precision=running.spec.precision,
        inputs=inputs,
        iou=parity.iou,
        score_error=parity.score_error,
        notes=notes,
    )


def _against(
    original: Source, engine: Engine, probes: Probes, photos: list[Path]
) -> tuple[Parity, list[str]]:
    """The parity, and a description of each kind of input."""
    spec = engine.spec
    if len(spec.classes) != len(original.spec.classes):
        return Parity(spec), []

    def read(photo: Path) -> Pixels:
        image = read_image(photo, spec)
        return resize_image(image, Size(*(spec.fixed_size or image.shape[:2])), spec.resample)[None]

    batches = map(read, photos) if photos else None
    (parity,), cases = verify_engines([engine], original.scores, probes, batches)
    inputs = [f"{case.batch} of {case.size}" for case in cases] or ["the probes"]
    if photos:
        inputs.append(f"{len(photos)} of your images")
    elif not cases:
        inputs = ["the probes (pass --images to compare INT8 with PyTorch)"]
    return parity, inputs


def _identity_faults(exported: ModelSpec, original: Source) -> list[str]:
    """Equal masks are not enough if they are named, coloured or fed differently."""
    faults = []
    for field in _COMPARED_FIELDS:
        ours, theirs = getattr(exported, field), getattr(original.spec, field)
        # The same normalisation may have been stated in bytes.
        if not (np.allclose(ours, theirs) if field in ("mean", "std") else ours == theirs):
            faults.append(f"the spec's {field} is not the checkpoint's")
    if faults and original.notes:
        faults[-1] += "; give verify the same --classes, --mean, --std and --bgr as export"
    if exported.weights_sha256 != original.weights_hash():
        faults.append("the model was exported from other weights than the reference's")
    return faults
