"""Masks that are drawn from an annotation's polygons, run lengths and bitmaps."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.errors import InputError, require
from fcnkit.core.images.arrays import Pixels
from fcnkit.core.sizes import MAX_PIXELS, Size
from fcnkit.core.voc import VOID

Bits = NDArray[np.bool_]
Points = NDArray[np.float64]  # Nx2: x, y


class Region(NamedTuple):
    """The pixels of one shape, in a window that lies within the image."""

    top: int
    left: int
    bits: Bits


class Shape(NamedTuple):
    value: int
    region: Callable[[Size], Region]  # given the image's size


@dataclass(frozen=True, eq=False)
class Drawing:
    """One image's shapes. What they leave uncovered is background."""

    file: Path
    image_name: str | None  # if the file holds several images' shapes
    size: Size | None  # if the file states it
    shapes: Sequence[Shape]
    by_area: bool  # the smaller lies on top, and void below all; else the later lies on top
    is_upright: bool  # the tool is known to show images upright

    def draw(self, image_size: Size) -> Pixels:
        size = self.size or image_size
        if not (min(size) > 0 and size.height * size.width <= 4 * MAX_PIXELS):
            raise InputError(f"{self} gives the size {size}; correct its height and width")
        values = np.zeros(size, np.uint8)
        depths = np.full(size, np.inf, np.float32) if self.by_area else None
        for shape in self.shapes:
            try:
                top, left, bits = shape.region(size)
            except (LookupError, TypeError, ValueError, OverflowError) as error:
                raise InputError(f"{self} has a damaged outline ({error}); export again") from error
            window = np.s_[top : top + bits.shape[0], left : left + bits.shape[1]]
            if depths is not None:
                depth = np.float32(np.inf if shape.value == VOID else np.count_nonzero(bits))
                bits = bits & (depth <= depths[window])
                depths[window][bits] = depth
            values[window][bits] = shape.value
        return values

    def __str__(self) -> str:
        return f"{self.image_name} in {self.file}" if self.image_name else str(self.file)


def window_around(points: Points, size: Size, margin: float = 1) -> tuple[int, int, Size]:
    """The top, left and size of the part of the image that a shape can reach."""
    if not np.abs(points).max() + margin <= 4 * max(size) + 64:
        raise ValueError("a shape lies far outside the image")
    left, top = np.clip(points.min(axis=0) - margin, 0, np.array(size[::-1]) - 1).astype(int)
    right, bottom = np.clip(points.max(axis=0) + margin + 1, 1, size[::-1]).astype(int)
    return int(top), int(left), Size(int(bottom - top), int(right - left))


def polygon_region(polygons: Sequence[Any], size: Size) -> Region:
    """As pycocotools draws it, and CVAT with it. It trusts its input, so that is checked first."""
    outlines = [np.array(each, np.float64).reshape(-1, 2) for each in polygons]
    if not (outlines := [points for points in outlines if len(points) >= 3]):  # else no area
        return Region(0, 0, np.zeros((0, 0), bool))
    top, left, window = window_around(np.concatenate(outlines), size)
    library = require("pycocotools.mask", extra="train", purpose="Drawing polygons")
    # It rounds to fifths of a pixel. Done here first, that cannot change with the window.
    rounded = (np.where(each > 0, np.floor(5 * each + 0.5) / 5, each) for each in outlines)
    shifted = [(points - (left, top)).ravel().tolist() for points in rounded]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of its own call into NumPy 2
        bits = library.decode(library.merge(library.frPyObjects(shifted, *window)))
    return Region(top, left, np.array(bits, bool, order="C"))


def box_outline(left: float, top: float, right: float, bottom: float) -> Points:
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.float64)


def bitmap_region(top: int, left: int, bits: Bits, size: Size) -> Region:
    """The part of a bitmap that lies within the image."""
    rows = slice(max(-top, 0), max(size.height - top, 0))
    columns = slice(max(-left, 0), max(size.width - left, 0))
    return Region(max(top, 0), max(left, 0), bits[rows, columns])


def bits_of_runs(runs: Sequence[int], size: Size) -> Bits:
    """Row by row, from the lengths of the runs of 0 and 1 in turn."""
    if min(runs) < 0 or not sum(runs) == size.height * size.width <= 4 * MAX_PIXELS:
        raise ValueError(f"its run lengths do not fill {size}")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size)


def coco_runs_region(shape: dict[str, Any], size: Size) -> Region:
    runs = _runs(shape["counts"]) if isinstance(shape["counts"], str) else shape["counts"]
    if tuple(shape["size"]) != size:
        raise ValueError(f"its run lengths do not fill {size}")
    bits = bits_of_runs(runs, Size(size.width, size.height))  # COCO's run down the columns
    columns = np.flatnonzero(bits.any(axis=1))
    left, right = (int(columns[0]), int(columns[-1]) + 1) if len(columns) else (0, 0)
    return Region(0, left, np.ascontiguousarray(bits[left:right].T))


def _runs(text: str) -> list[int]:
    """COCO's string form: signed five-bit groups, each from the fourth on a change of length."""
    runs: list[int] = []
    groups = (ord(letter) - 48 for letter in text)
    for first in groups:
        number = 0
        for place, group in enumerate(itertools.chain([first], itertools.islice(groups, 12))):
            number |= (group & 31) << 5 * place
            if not group & 32:
                number -= (group & 16) << 5 * place + 1
                break
        runs.append(number + (runs[-2] if len(runs) > 2 else 0))
    return runs
