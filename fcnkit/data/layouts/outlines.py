"""One COCO annotation as a region. pycocotools trusts its input, so that is checked first."""

import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.errors import require
from fcnkit.core.sizes import Size


class Outline(NamedTuple):
    label: int
    shape: Any  # a list of polygons, or run lengths
    crowd: bool


def region_of(outline: Outline, size: Size) -> NDArray[np.bool_]:
    library = require("pycocotools.mask", extra="train", purpose="Reading COCO JSON")
    shape = outline.shape
    if isinstance(shape, dict):
        runs = _runs(shape["counts"]) if isinstance(shape["counts"], str) else shape["counts"]
        if tuple(shape["size"]) != size or min(runs) < 0 or sum(runs) != size.height * size.width:
            raise ValueError(f"its run lengths do not fill {size}")
        encoded = library.frPyObjects({"size": list(size), "counts": runs}, *size)
    else:
        listed = shape if isinstance(shape[0], list) else [shape]
        polygons = [points for points in listed if len(points) >= 6]  # fewer have no area
        for points in polygons:
            if len(points) % 2 or not np.abs(points).max() <= 4 * max(size):
                raise ValueError("a polygon's points are unpaired, or far outside the image")
        if not polygons:
            return np.zeros(size, bool)
        encoded = library.merge(library.frPyObjects(polygons, *size))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of its own call into NumPy 2
        return np.array(library.decode(encoded), bool, order="C")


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
