"""Gathering unlabelled pictures from a folder or a video, without any that are in `val`."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from fcnkit.data.dataset import Dataset
from fcnkit.data.layouts.folders import entries_below, looks_like_a_mask
from fcnkit.data.likeness import copies, thumbnail
from fcnkit.data.video import VIDEO_SUFFIXES, Video
from fcnkit.runtime.errors import InputError
from fcnkit.runtime.files import cache_folder, find_files
from fcnkit.runtime.image_files import read_image, save_image
from fcnkit.runtime.images import Floats, Pixels
from fcnkit.runtime.sizes import Size

MAX_PICTURES = 50_000
SECONDS_A_FRAME = 0.25  # at least
# A picture is new if so many of its cells differ from the last one kept, by so many grey levels.
_CELLS, _CHANGED_CELLS, _CHANGED_LEVELS = 64, 8, 12


@dataclass
class Unlabelled:
    paths: list[Path] = field(default_factory=list)  # a video's frames are files in the cache
    sizes: list[Size] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # by reason

    def __str__(self) -> str:
        reasons = "".join(f"; left out {count} {why}" for why, count in self.left_out.items())
        return f"{len(self.paths)} unlabelled images{reasons}"


def gather_unlabelled(source: Path, dataset: Dataset) -> Unlabelled:
    files = find_files(source)
    masks = {
        path.resolve()
        for pairs in dataset.layout.splits.values()
        for pair in pairs
        for path in pair.files[1:]
    }
    if source.is_dir():
        entries = entries_below(source, files)
        photos = [
            each.path
            for each in entries
            if not looks_like_a_mask(each) and each.path.resolve() not in masks
        ]
        files = [*photos, *(path for path in files if path.suffix.lower() in VIDEO_SUFFIXES)]
    if not files:
        raise InputError(f"--unlabelled is {source}, which holds no image or video; check the path")
    found, last = Unlabelled(), np.full((_CELLS, _CELLS), -255)
    held = [each.thumbnail for each in dataset.splits["val"].facts]
    labelled = {pair.image.resolve() for pair in dataset.splits["train"].pairs}
    for path, pixels in _pictures(files, dataset, found.left_out, are_videos=not source.is_dir()):
        cells = Image.fromarray(pixels).convert("L").resize((_CELLS, _CELLS), Image.Resampling.BOX)
        if why := _reason_to_leave_out(
            pixels, np.asarray(cells, int) - last, held, path.resolve() in labelled
        ):
            found.left_out[why] += 1
            continue
        if len(found.paths) == MAX_PICTURES:
            raise InputError(f"{source} holds over {MAX_PICTURES:,} different pictures; use a part")
        if not path.exists():
            save_image(Image.fromarray(pixels), path)
        last = np.asarray(cells, int)
        found.paths.append(path)
        found.sizes.append(Size(*pixels.shape[:2]))
    if not found.paths:
        raise InputError(
            f"{source} gives {found}; add pictures of other scenes, or drop --unlabelled"
        )
    return found


def _reason_to_leave_out(
    pixels: Pixels, change: np.ndarray, held: Sequence[Floats], is_labelled: bool
) -> str | None:
    if copies([thumbnail(pixels)], held):
        return "that are in val, or nearly so"
    if is_labelled:
        return "that are in train"
    if np.count_nonzero(np.abs(change) >= _CHANGED_LEVELS) < _CHANGED_CELLS:
        return "nearly identical to the one before"
    return None


def _pictures(
    files: list[Path], dataset: Dataset, left_out: Counter[str], are_videos: bool
) -> Iterator[tuple[Path, Pixels]]:
    for file in files:
        if are_videos or file.suffix.lower() in VIDEO_SUFFIXES:
            with closing(Video(str(file))) as video:
                for frame in video.frames(SECONDS_A_FRAME):
                    pixels = np.ascontiguousarray(frame.pixels)
                    yield (
                        cache_folder()
                        / "frames"
                        / f"{hashlib.sha256(pixels.data).hexdigest()}.jpg",
                        pixels,
                    )
            continue
        try:
            pixels = read_image(file, dataset.spec.value_range)
        except InputError:
            left_out["that cannot be read"] += 1
        else:
            yield file, pixels
