"""Polygons with few points, for a person to correct.

Douglas-Peucker runs on the middles of the pixels' edges, which are smoother than their corners.
Points where three regions meet are always kept, and no choice depends on a ring's direction. So two
neighbours get the same points along their border, and no gap opens between them.

Coordinates here are doubled, which makes the middle of an edge a whole number.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from fcnkit.core.errors import InputError
from fcnkit.core.images.arrays import Pixels
from fcnkit.core.spec import ModelSpec
from fcnkit.runtime.regions.region import Region, find_regions

MAX_RINGS = 5000  # outlines and holes in one image
_TOLERANCES = (1.5, 1, 0.7, 0.5, 0.35, 0)  # in pixels, tried in turn
_MAX_WRONG_IN_IMAGE = 0.007
_MAX_WRONG_IN_OBJECTS = 0.008
_FINEST_FOR_OBJECTS = 0.5  # below it, an outline has a point at almost every step of a stair
_SHARP_SIDE = 3  # pixels; a corner between two sides this long is a real one

Points = NDArray[np.float64]  # Nx2: x, y
_Whole = NDArray[np.int64]


class Polygon(NamedTuple):
    region: Region
    points: Points  # each hole is joined to the outline by a cut of no width


class _Ring(NamedTuple):
    """Its first point is an anchor, and is repeated at the end."""

    points: _Whole
    inside: _Whole  # the centre of the region's pixel at each point
    anchors: NDArray[np.bool_]


def simple_polygons(mask: Pixels, spec: ModelSpec, *, inclusive: bool = False) -> list[Polygon]:
    """One for each region but the background's, largest first.

    `inclusive` is for a tool that paints every pixel on an outline, as labelme does.
    """
    regions = find_regions(mask, spec.classes, spec.foreground)
    outlines = [ring for region in regions for ring in (region.polygon, *region.holes)]
    if len(outlines) > MAX_RINGS:
        raise InputError(
            f"the mask has {len(outlines):,} regions and holes, and nobody could correct over "
            f"{MAX_RINGS:,}; drop the specks with --min-area"
        )
    if not regions:
        return []
    framed = np.pad(mask.astype(np.int16), 1, constant_values=-1)
    rings = [_ring(corners, framed) for corners in outlines]
    points, inside, kept = (np.concatenate(parts) for parts in zip(*rings, strict=True))
    bounds = list(itertools.pairwise(np.cumsum([0, *(len(ring.points) for ring in rings)])))
    shown = (inside if inclusive else points) / 2

    def polygons() -> list[Polygon]:
        simple = (shown[start : stop - 1][kept[start : stop - 1]] for start, stop in bounds)
        return [
            Polygon(each, _joined(*itertools.islice(simple, 1 + len(each.holes))))
            for each in regions
        ]

    _split(points, kept, 0)  # once at any tolerance, so that a thin region keeps an area
    objects = sum(region.area for region in regions)
    for tolerance in _TOLERANCES:
        while _split(points, kept, 2 * tolerance):
            pass
        wrong = _painted_wrongly(polygons(), mask, spec) if inclusive else _crossed(points, kept)
        suits_objects = wrong <= _MAX_WRONG_IN_OBJECTS * objects or tolerance <= _FINEST_FOR_OBJECTS
        if suits_objects and wrong <= _MAX_WRONG_IN_IMAGE * mask.size:
            break
    return polygons()


def _ring(corners: NDArray[np.int32], framed: NDArray[np.int16]) -> _Ring:
    sides = np.roll(corners, -1, axis=0).astype(np.int64) - corners
    lengths = np.abs(sides).sum(axis=1)
    steps = np.sign(sides).repeat(2 * lengths, axis=0)
    points = 2 * corners[0] + steps.cumsum(axis=0) - steps
    turns = 2 * (lengths.cumsum() - lengths)
    right = steps[:, ::-1] * (-1, 1)
    inside = points + right
    inside[::2] += steps[::2]
    inside[turns] = points[turns] + right[turns] + right[turns - 1]

    x, y = points[::2].T // 2
    around = np.stack([framed[y, x], framed[y, x + 1], framed[y + 1, x + 1], framed[y + 1, x]])
    anchors = np.zeros(len(points), bool)
    is_image_corner = (around < 0).sum(axis=0) == 3
    anchors[::2] = ((around != np.roll(around, 1, axis=0)).sum(axis=0) > 2) | is_image_corner
    usable = anchors.copy()
    usable[1::2] = True
    usable[turns] |= np.minimum(lengths, np.roll(lengths, 1)) >= _SHARP_SIDE
    points, inside, anchors = points[usable], inside[usable], anchors[usable]
    if anchors.sum() < 2:
        anchors[[_keys(points).argmin(), _keys(points).argmax()]] = True
    order = (np.arange(len(points) + 1) + anchors.argmax()) % len(points)
    return _Ring(points[order], inside[order], anchors[order])


def _keys(points: _Whole) -> _Whole:
    """In reading order."""
    return points[:, 1] << 32 | points[:, 0]


def _chords(points: _Whole, kept: NDArray[np.bool_]) -> tuple[_Whole, _Whole]:
    """For each point, the chord that replaces it, and its offset from the chord's start."""
    ends, number = np.flatnonzero(kept), kept.cumsum() - 1
    first, last = points[ends], points[np.roll(ends, -1)]
    is_backwards = (_keys(first) > _keys(last))[:, None]
    first, last = np.where(is_backwards, last, first), np.where(is_backwards, first, last)
    return (last - first).take(number, axis=0), points - first.take(number, axis=0)


def _split(points: _Whole, kept: NDArray[np.bool_], tolerance: float) -> bool:
    """Keep the furthest point from each chord, if it is beyond the tolerance. True if any was."""
    (across, down), (x, y) = (each.T for each in _chords(points, kept))
    along = np.clip((x * across + y * down) / np.maximum(across**2 + down**2, 1), 0, 1)
    distances = ((x - along * across) ** 2 + (y - along * down) ** 2) * ~kept  # squared
    ends, number = np.flatnonzero(kept), kept.cumsum() - 1
    furthest = np.maximum.reduceat(distances, ends)[number]
    chosen = (distances == furthest) & (distances > tolerance**2 + 1e-9)
    keys = np.where(chosen, _keys(points), -1)
    kept |= chosen & (keys == np.maximum.reduceat(keys, ends)[number])
    return bool(chosen.any())


def _crossed(points: _Whole, kept: NDArray[np.bool_]) -> float:
    """About how many pixels' centres lie between the chords and the true outlines."""
    (across, down), (x, y) = (each.T for each in _chords(points, kept))
    is_level = np.abs(across) >= np.abs(down)
    is_counted = np.where(is_level, points[:, 0], points[:, 1]) % 2 == 1  # once a column, or a row
    gaps = np.abs(x * down - y * across) / np.maximum(np.maximum(abs(across), abs(down)), 1) / 2
    middles = _keys(points[is_counted])
    once = np.unique(middles, return_index=True)[1]  # a shared border is in two rings
    return float(np.floor(gaps[is_counted][once] + 0.5).sum())


def _painted_wrongly(polygons: list[Polygon], mask: Pixels, spec: ModelSpec) -> int:
    canvas = Image.new("L", mask.shape[::-1], 0)
    pen = ImageDraw.Draw(canvas)
    for region, points in polygons:
        value = spec.classes.index(region.name) + 1
        pen.polygon(points.ravel().tolist(), value, value)
    values = np.zeros(256, np.uint8)
    values[spec.foreground] = np.add(spec.foreground, 1)
    return int(np.count_nonzero(np.asarray(canvas) != values[mask]))


def _joined(outline: Points, *holes: Points) -> Points:
    """No tool's polygon has holes. This one goes in to each, round it, and back the same way."""
    for hole in holes:
        outer = int(np.square(outline - hole[0]).sum(axis=1).argmin())
        inner = int(np.square(hole - outline[outer]).sum(axis=1).argmin())
        parts = outline[: outer + 1], hole[inner:], hole[: inner + 1], outline[outer:]
        outline = np.concatenate(parts)
    return outline
