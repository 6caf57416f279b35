"""`predict`: write a mask, and perhaps an overlay, for each image."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.errors import InputError
from fcnkit.runtime.files import check_output
from fcnkit.runtime.image_files import find_images, open_image, save_image
from fcnkit.runtime.segmentation import PREDICTED, Segmentation
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.workflows.open_model import open_model

MASK_SUFFIX, OVERLAY_SUFFIX = ".png", ".overlay.jpg"


@dataclass
class Predictions:
    engine: str
    results: list[dict[str, Any]] = field(default_factory=list)
    failed: list[dict[str, str]] = field(default_factory=list)


def predict(
    model: Path,
    inputs: Sequence[Path],
    folder: Path,
    engine: str,
    options: EngineOptions,
    *,
    overlay: bool = False,
    max_side: int | None = None,
) -> Predictions:
    """A bad image is recorded and the rest are done; if all are bad, that is an error."""
    stems = _output_stems(_gather(inputs, folder))
    suffixes = [MASK_SUFFIX, OVERLAY_SUFFIX] if overlay else [MASK_SUFFIX]
    outputs = {
        image: [folder / f"{stem}{end}" for end in suffixes] for image, stem in stems.items()
    }
    _check_outputs(outputs)
    opened = open_model(model, engine, options, list(outputs), max_side)
    with Segmenter(opened, max_side=max_side) as segment:
        done = Predictions(segment.engine)
        for image, result in _each_outcome(segment, list(outputs)):
            if isinstance(result, InputError):
                cause = str(result) if str(image) in str(result) else f"{image}: {result}"
                done.failed.append({"input": str(image), "error": cause})
                continue
            paths = outputs[image]
            result.save(paths[0])
            if overlay:
                from fcnkit.report.pictures import overlay_with_legend  # fonts are slow to import

                save_image(overlay_with_legend(result), paths[1])
            written = dict(zip(("mask", "overlay"), map(str, paths), strict=False))
            areas = {name: share for name, share in result.areas.items() if share}
            done.results.append({"input": str(image), **written, "areas": areas})
    if not done.results:
        raise InputError("\n".join(failure["error"] for failure in done.failed[:10]))
    return done


def _each_outcome(
    segment: Segmenter, images: list[Path]
) -> Iterator[tuple[Path, Segmentation | InputError]]:
    """Through `stream`, so that reading and writing overlap the network. A bad image ends a
    stream, after the good ones before it, and the next stream begins behind it."""
    done = 0
    while done < len(images):
        rest = (images[index] for index in range(done, len(images)))
        try:
            for result in segment.stream(rest) if len(images) > 1 else map(segment, rest):
                yield images[done], result
                done += 1
        except InputError as error:
            yield images[done], error
            done += 1


def _gather(inputs: Sequence[Path], output_folder: Path) -> dict[Path, Path]:
    """Each image once, with its path below the input that named it."""
    images: dict[str, tuple[Path, Path]] = {}
    for source in inputs:
        if not source.exists():
            raise InputError(f"{source} does not exist; check the path")
        found, root = ([source], source.parent)
        if source.is_dir():
            found, root = find_images(source), source
            if source.resolve() in output_folder.resolve().parents:  # earlier results are no input
                inner = source / output_folder.resolve().relative_to(source.resolve())
                found = [image for image in found if inner not in image.parents]
        if not found:
            raise InputError(f"{source} holds no JPEG, PNG, TIFF, BMP or WebP file; check the path")
        for image in found:
            images.setdefault(os.path.abspath(image), (image, image.relative_to(root)))
    if len({_folded(name) for _, name in images.values()}) < len(images):
        shared = os.path.commonpath(list(images))  # a/x.jpg and b/x.jpg keep their folders
        return {image: Path(whole).relative_to(shared) for whole, (image, _) in images.items()}
    return dict(images.values())


def _output_stems(names: dict[Path, Path]) -> dict[Path, Path]:
    """Names without their extensions, except where only the extension tells two apart."""
    counts = Counter(_folded(name.with_suffix("")) for name in names.values())
    return {
        image: name if counts[_folded(name.with_suffix(""))] > 1 else name.with_suffix("")
        for image, name in names.items()
    }


def _check_outputs(outputs: dict[Path, list[Path]]) -> None:
    inputs = {_identity(image) for image in outputs if image.exists()}
    writers: dict[str, Path] = {}
    for image, paths in outputs.items():
        for path in paths:
            if path.exists() and _identity(path) in inputs:
                raise InputError(
                    f"the output {path} would replace an input; give -o another folder"
                )
            if writers.setdefault(_folded(path), image) != image:
                raise InputError(
                    f"{writers[_folded(path)]} and {image} would both be written to {path}; "
                    "rename one of them"
                )
            check_output(path, (path.suffix,))
        if paths[0].exists() and not _is_prediction(paths[0]):
            raise InputError(
                f"{paths[0]} exists and is no earlier prediction, so it may be a true mask; "
                "give -o another folder, or delete the file"
            )


def _is_prediction(path: Path) -> bool:
    with suppress(InputError), open_image(path) as image:
        return image.info.get("Comment") == PREDICTED
    return False


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _folded(path: Path) -> str:
    """Windows and macOS do not tell names apart by case."""
    return str(path).casefold()
