"""Where `predict` writes: no output replaces an input, a true mask or another output."""

import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fcnkit.core.errors import InputError
from fcnkit.core.files import check_output, check_replaceable, find_files, missing_file
from fcnkit.core.image_files import IMAGE_SUFFIXES
from fcnkit.data.video import VIDEO_SUFFIXES
from fcnkit.runtime.segmentation import MASK_KIND

MASK_SUFFIX, OVERLAY_SUFFIX, VIDEO_SUFFIX = ".png", ".overlay.jpg", ".overlay.mp4"
_UNREAD = (".heic", ".heif", ".avif", ".gif")  # images too, so each is reported, not passed over

log = logging.getLogger("fcnkit")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def plan_outputs(inputs: Sequence[Path], folder: Path, overlay: bool) -> dict[Path, list[Path]]:
    """Each file's outputs: an image's mask and perhaps its overlay, or a video's overlay."""
    suffixes = [MASK_SUFFIX, OVERLAY_SUFFIX] if overlay else [MASK_SUFFIX]
    outputs = {
        file: [folder / f"{stem}{end}" for end in ([VIDEO_SUFFIX] if is_video(file) else suffixes)]
        for file, stem in _output_stems(_gather(inputs, folder)).items()
    }
    _check_outputs(outputs)
    return outputs


def recording_path(folder: Path, number: int) -> Path:
    """A recording cannot be made again, so each has a name of its own."""
    path = folder / f"live{number}-{time.strftime('%Y%m%d-%H%M%S')}{VIDEO_SUFFIX}"
    while path.exists():
        path = path.with_name(f"_{path.name}")
    check_output(path, (path.suffix,))
    return path


def _gather(inputs: Sequence[Path], output_folder: Path) -> dict[Path, Path]:
    """Each image once, with its path below the input that named it."""
    images: dict[str, tuple[Path, Path]] = {}
    for source in inputs:
        if not source.exists():
            raise missing_file(source)
        found, root = ([source], source.parent)
        if source.is_dir():
            listed = find_files(source, with_broken_links=True)
            files = [path for path in listed if not path.name.endswith(VIDEO_SUFFIX)]
            photos = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES + _UNREAD]
            videos = [path for path in files if is_video(path)]
            found, root = photos or videos, source
            broken = [path for path in files if not os.path.exists(path)]  # each fails in its turn
            found = sorted({*found, *broken})
            if photos and videos:
                log.info("%s has %d videos too; name each to segment it", source, len(videos))
            real_output = Path(os.path.realpath(output_folder))  # `resolve` fails on a link loop
            if source.resolve() in real_output.parents:  # earlier results are no input
                inner = source / real_output.relative_to(source.resolve())
                found = [image for image in found if inner not in image.parents]
        if not found:
            raise InputError(
                f"{source} holds no JPEG, PNG, TIFF, BMP or WebP file, and no video; check the path"
            )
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
            if os.path.exists(path) and _identity(path) in inputs:
                raise InputError(
                    f"the output {path} would replace an input; give -o another folder"
                )
            if writers.setdefault(_folded(path), image) != image:
                raise InputError(
                    f"{writers[_folded(path)]} and {image} would both be written to {path}; "
                    "rename one of them"
                )
            with suppress(OSError):  # a name that is too long fails in its turn
                check_output(path, (path.suffix,))
                if path.suffix == MASK_SUFFIX:
                    check_replaceable(path, MASK_KIND)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _folded(path: Path) -> str:
    """Windows and macOS do not tell names apart by case."""
    return str(path).casefold()
