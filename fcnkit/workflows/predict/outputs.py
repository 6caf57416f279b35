"""Where `predict` writes: no output replaces an input, a true mask or another output."""

import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fcnkit.core.errors import InputError, check_choice
from fcnkit.core.files import check_copy, check_output, check_replaceable, find_files, missing_file
from fcnkit.core.images.files import IMAGE_SUFFIXES, is_georeferenced, read_header
from fcnkit.data.video import VIDEO_SUFFIXES
from fcnkit.runtime.segmentation import MASK_KIND

PRELABEL_FORMATS = ("cvat", "labelme", "coco")
FORMATS = ("png", *PRELABEL_FORMATS, "geojson")
VIDEO_SUFFIX = ".overlay.mp4"
PRELABELS_KIND = "pre-label file"
IMAGE_KIND = "image"
REGIONS_KIND = "file of regions"
# What a person may have corrected is never set aside: the command stops instead.
_GUARDED = {
    "mask": MASK_KIND,
    "labels": PRELABELS_KIND,
    "image": IMAGE_KIND,
    "regions": REGIONS_KIND,
}
# The folder of the images, and the one file of all their labels.
_LAYOUTS = {
    "cvat": ("images", "annotations.xml"),
    "coco": ("images/default", "annotations/instances_default.json"),
}
_UNREAD = (".heic", ".heif", ".avif", ".gif")  # images too, so each is reported, not passed over

Outputs = dict[str, Path]  # by role, as in `predict --json`

log = logging.getLogger("fcnkit")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def plan_outputs(
    inputs: Sequence[Path], folder: Path, format: str | None, overlay: bool
) -> dict[Path, Outputs]:
    """With no format, an image gets a mask, and a video's frames get none."""
    check_choice("--format", "png" if format is None else format, FORMATS)
    if overlay and format in PRELABEL_FORMATS:
        raise InputError(f"overlays would pass for images among {format} labels; drop --overlay")
    outputs = {}
    for file, stem in output_stems(gather(inputs, folder)).items():
        if is_video(file):
            outputs[file] = _video_outputs(folder / stem, format)
        else:
            outputs[file] = _image_outputs(file, folder, stem, format)
            if overlay:
                outputs[file]["overlay"] = folder / f"{stem}.overlay.jpg"
    _check_outputs(outputs, format)
    return outputs


def plan_recording(folder: Path, number: int, format: str | None) -> Outputs:
    """A recording cannot be made again, so each has a name of its own."""
    stem = f"live{number}-{time.strftime('%Y%m%d-%H%M%S')}"
    while any(map(os.path.lexists, (paths := _video_outputs(folder / stem, format)).values())):
        stem = f"_{stem}"
    check_output(paths["overlay"], (".mp4",))
    return paths


def is_copied(image: Path, format: str | None) -> bool:
    """Whether the tool shows this file as the model saw it. If not, it gets an upright PNG."""
    if image.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        return False
    with suppress(InputError):  # a bad file is reported in its turn
        return format == "labelme" or read_header(image).turn == 1
    return True


def _image_outputs(image: Path, folder: Path, stem: Path, format: str | None) -> Outputs:
    if format == "geojson":
        if not is_georeferenced(image):
            raise InputError(
                f"{image} is not a readable, georeferenced TIFF, so it has no longitude and "
                "latitude; leave it out, or use --format coco for polygons in pixels"
            )
        return {"regions": folder / f"{stem}.geojson"}
    if format not in PRELABEL_FORMATS:
        return {"mask": folder / f"{stem}{'.tif' if is_georeferenced(image) else '.png'}"}
    images, labels = _LAYOUTS.get(format, ("", f"{stem}.json"))
    suffix = image.suffix if is_copied(image, format) else ".png"
    return {"image": folder / images / f"{stem}{suffix}", "labels": folder / labels}


def _video_outputs(stem: Path, format: str | None) -> Outputs:
    if format not in (None, "png"):
        raise InputError(
            f"--format {format} is for images, and an input is a video; pick its frames with "
            "`fcnkit suggest`, and give those"
        )
    suffixes = {"overlay": VIDEO_SUFFIX, "records": ".jsonl"}
    if format:
        suffixes["masks"] = ".masks"
    return {role: Path(f"{stem}{suffix}") for role, suffix in suffixes.items()}


def gather(inputs: Sequence[Path], output_folder: Path | None) -> dict[Path, Path]:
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
            # `resolve` fails on a link loop.
            real_output = Path(os.path.realpath(output_folder or source))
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


def output_stems(names: dict[Path, Path]) -> dict[Path, Path]:
    """Names without their extensions, except where only the extension tells two apart."""
    counts = Counter(_folded(name.with_suffix("")) for name in names.values())
    return {
        image: name if counts[_folded(name.with_suffix(""))] > 1 else name.with_suffix("")
        for image, name in names.items()
    }


def _check_outputs(outputs: dict[Path, Outputs], format: str | None) -> None:
    inputs = {_identity(image) for image in outputs if image.exists()}
    writers: dict[str, Path] = {}
    for image, paths in outputs.items():
        for role, path in paths.items():
            if role == "labels" and format in _LAYOUTS and _folded(path) in writers:
                continue
            if writers.setdefault(_folded(path), image) != image:
                raise InputError(
                    f"{writers[_folded(path)]} and {image} would both be written to {path}; "
                    "rename one of them"
                )
            with suppress(OSError):  # a name that is too long fails in its turn
                if role == "image" and is_copied(image, format):
                    check_copy(image, path)
                elif role == "masks":
                    for mask in path.glob("*.png"):
                        _check_output(mask, "mask", inputs)
                else:
                    _check_output(path, role, inputs)


def _check_output(path: Path, role: str, inputs: set[tuple[int, int]]) -> None:
    if os.path.exists(path) and _identity(path) in inputs:
        raise InputError(f"the output {path} would replace an input; give -o another folder")
    check_output(path, (path.suffix,))
    if role in _GUARDED:
        check_replaceable(path, _GUARDED[role])


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _folded(path: Path) -> str:
    """Windows and macOS do not tell names apart by case."""
    return str(path).casefold()
