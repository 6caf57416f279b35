"""Gathering unlabelled images from a folder or a video, without any that are held out."""

import hashlib
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fcnkit.core.errors import InputError
from fcnkit.core.files import cache_folder, find_files
from fcnkit.core.images.arrays import Floats, Pixels, as_rgb
from fcnkit.core.images.files import read_image, save_image
from fcnkit.core.scaling import FAR_LARGER
from fcnkit.core.sizes import Size
from fcnkit.data.dataset import Dataset
from fcnkit.data.finding import unmarked_pictures
from fcnkit.data.holdout import NEIGHBOURS, frame_order
from fcnkit.data.near_duplicates import copies, thumbnail
from fcnkit.data.survey import glimpse
from fcnkit.data.video import VIDEO_SUFFIXES, Video

MAX_IMAGES = 50_000
SECONDS_A_FRAME = 0.25  # at least
# A picture is new if so many of its cells differ from the last one kept, by so many grey levels.
_CELLS = 64  # a side
_CHANGED_CELLS = 8
_CHANGED_LEVELS = 12
_NEAR_FRAMES = 8  # on either side of a held-out picture go with it, if they show its scene
_HELD_OUT = "that are in val or test, or nearly so"


@dataclass
class Unlabelled:
    paths: list[Path] = field(default_factory=list)  # a video's frames are files in the cache
    sizes: list[Size] = field(default_factory=list)  # at which each is used
    left_out: Counter[str] = field(default_factory=Counter)  # by reason
    shrunk: int = 0

    def part(self, count: int) -> "Unlabelled":
        """Up to so many, spread evenly."""
        places = np.linspace(0, len(self.paths) - 1, np.clip(count, 0, len(self.paths))).astype(int)
        return Unlabelled([self.paths[n] for n in places], [self.sizes[n] for n in places])

    def __str__(self) -> str:
        shrunk = f", {self.shrunk} shrunk to the labelled ones' size" if self.shrunk else ""
        reasons = "".join(f"; left out {count} {why}" for why, count in self.left_out.items())
        return f"{len(self.paths)} unlabelled images{shrunk}{reasons}"


class _Candidate(NamedTuple):
    path: Path
    size: Size
    thumbnail: Floats


def gather_unlabelled(source: Path, dataset: Dataset, scale: str | None = None) -> Unlabelled:
    """`scale` is the model's: with "pixel", no image is shrunk."""
    found, last = Unlabelled(), np.full((_CELLS, _CELLS), -255)
    held, training = _held_out_thumbnails(dataset), dataset.splits["train"]
    labelled = {pair.image.resolve() for pair in training.pairs}
    kept: dict[int, _Candidate] = {}  # these two by their place among all the pictures
    matches: dict[int, Floats] = {}
    for place, (path, pixels) in enumerate(_images(source, dataset, found.left_out)):
        small = thumbnail(pixels)
        grey = Image.fromarray(pixels).convert("L")
        cells = np.asarray(grey.resize((_CELLS, _CELLS), Image.Resampling.BOX), int)
        if copies([small], held):
            found.left_out[_HELD_OUT] += 1
            matches[place] = small
        elif path.resolve() in labelled:
            found.left_out["that are in train"] += 1
        elif np.count_nonzero(np.abs(cells - last) >= _CHANGED_LEVELS) < _CHANGED_CELLS:
            found.left_out["nearly identical to the one before"] += 1
        elif len(kept) == MAX_IMAGES:
            raise InputError(f"{source} holds over {MAX_IMAGES:,} different pictures; use a part")
        else:
            if not path.exists():
                save_image(Image.fromarray(pixels), path)
            last, kept[place] = cells, _Candidate(path, Size(*pixels.shape[:2]), small)

    for place in _around(matches, kept, np.array([each.thumbnail for each in training.samples])):
        found.left_out[_HELD_OUT] += 1
        del kept[place]
    # Labelled images are often small exports of the frames, and objects must look as large in both.
    longest = int(np.percentile([max(size) for size in training.sizes], 90))
    for picture in kept.values():
        if scale == "pixel" and max(picture.size) > FAR_LARGER * longest:
            raise InputError(
                f"{picture.path} is {picture.size.spelled_out()}, and with --scale pixel it cannot "
                f"be shrunk; cut the unlabelled images into pieces about {longest} pixels long"
            )
        found.paths.append(picture.path)
        found.sizes.append(picture.size.shrunk(None if scale == "pixel" else longest))
        found.shrunk += found.sizes[-1] != picture.size
    if not found.paths:
        raise InputError(
            f"{source} gives {found}; add pictures of other scenes, or drop --unlabelled"
        )
    return found


def _around(matches: dict[int, Floats], kept: dict[int, _Candidate], training: Floats) -> set[int]:
    """The frames that show a held-out picture's scene: those near it, and further ones for as long
    as they are more like it than like any training image."""
    places, found, marks = list(kept), set(), [-math.inf, *matches, math.inf]
    for before, (place, match), after in zip(marks, matches.items(), marks[2:], strict=False):
        near = range(place - _NEAR_FRAMES, place + _NEAR_FRAMES + 1)
        found |= {n for n in near if n in kept and np.vdot(kept[n].thumbnail, match) >= NEIGHBOURS}
        # Further ones, outwards as far as the next match, which takes over from there.
        earlier = places[bisect_left(places, before) : bisect_left(places, near.start)]
        later = places[bisect_left(places, near.stop) : bisect_left(places, after)]
        for side in (reversed(earlier), later):
            for other in side:
                small = kept[other].thumbnail
                if np.vdot(small, match) < max(np.tensordot(training, small).max(), NEIGHBOURS):
                    break
                found.add(other)
    return found


def _held_out_thumbnails(dataset: Dataset) -> list[Floats]:
    """Two of each: the survey's, which suits a shrunk copy, and one made as a candidate's is."""
    validation, test = dataset.splits["val"], dataset.layout.splits.get("test", [])
    held = [
        each.thumbnail
        for part in (validation.samples, glimpse(test, dataset.spec.bands))
        for each in part
    ]
    for pair in (*validation.pairs, *test):
        with suppress(InputError):
            held.append(thumbnail(read_image(pair.image, dataset.spec)))
    return held


def _files(source: Path, dataset: Dataset) -> list[Path]:
    files = find_files(source)
    masks = {
        path.resolve()
        for pairs in dataset.layout.splits.values()
        for pair in pairs
        for path in pair.files[1:]
    }
    if source.is_dir():
        photos = [path for path in unmarked_pictures(source) if path.resolve() not in masks]
        photos.sort(key=lambda path: frame_order(str(path)))
        files = [*photos, *(path for path in files if path.suffix.lower() in VIDEO_SUFFIXES)]
    if not files:
        raise InputError(f"--unlabelled is {source}, which holds no image or video; check the path")
    return files


def _images(
    source: Path, dataset: Dataset, left_out: Counter[str]
) -> Iterator[tuple[Path, Pixels]]:
    for file in _files(source, dataset):
        if not source.is_dir() or file.suffix.lower() in VIDEO_SUFFIXES:
            with closing(Video(str(file))) as video:
                for frame in video.frames(SECONDS_A_FRAME):
                    pixels = np.ascontiguousarray(as_rgb(frame.pixels, dataset.spec, str(file)))
                    name = hashlib.sha256(pixels.data).hexdigest()
                    yield cache_folder() / "frames" / f"{name}.jpg", pixels
            continue
        try:
            pixels = read_image(file, dataset.spec)
        except InputError:
            left_out["that cannot be read"] += 1
        else:
            yield file, pixels
