"""Region: one connected piece of a class, with its measures and its outline."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.errors import InputError
from fcnkit.core.images.arrays import Pixels
from fcnkit.runtime.regions.tracing import Runs, find_runs, trace


@dataclass(frozen=True, eq=False, slots=True)
class Region:
    """Pixels of one class that touch at a side or a corner."""

    name: str
    area: int  # in pixels, without the holes
    box: tuple[int, int, int, int]  # left, top, right, bottom; the last two exclusive
    centroid: tuple[float, float]  # the pixels' mean column and row
    polygon: NDArray[np.int32] = field(repr=False)  # Nx2 x, y, along the pixels' outer edges
    holes: list[NDArray[np.int32]] = field(repr=False)


def find_regions(
    mask: Pixels, names: Sequence[str], labels: Collection[int], min_area: float = 0
) -> list[Region]:
    """Those of the classes in `labels`, largest first."""
    if not isinstance(min_area, Real) or not min_area >= 0:
        raise InputError(f"min_area is {min_area!r}; it must be a number of pixels, 0 or more")
    runs = find_runs(mask)
    areas = np.bincount(runs.region, runs.stop - runs.start)
    kept = np.isin(mask[runs.row, runs.start], list(labels)) & (areas[runs.region] >= min_area)
    if not kept.any():
        return []
    _, first_runs, numbers = np.unique(runs.region[kept], return_index=True, return_inverse=True)
    runs = Runs(runs.row[kept], runs.start[kept], runs.stop[kept], numbers)

    lengths = runs.stop - runs.start
    areas = np.bincount(numbers, lengths)
    middles = (runs.start + runs.stop - 1) / 2, runs.row
    centroids = np.stack([np.bincount(numbers, lengths * each) / areas for each in middles], axis=1)
    points, bounds, owners = trace(runs)
    rings = [points[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]
    outer = np.searchsorted(owners, np.arange(len(areas)))
    corners = (each.reduceat(points, bounds[outer]) for each in (np.minimum, np.maximum))
    rows = zip(
        mask[runs.row[first_runs], runs.start[first_runs]].tolist(),
        areas.astype(int).tolist(),
        np.hstack(list(corners)).tolist(),
        centroids.tolist(),
        itertools.pairwise([*outer.tolist(), len(rings)]),
        strict=True,
    )
    regions = [
        Region(names[label], area, tuple(box), tuple(centre), rings[first], rings[first + 1 : end])
        for label, area, box, centre, (first, end) in rows
    ]
    return sorted(regions, key=lambda region: -region.area)
