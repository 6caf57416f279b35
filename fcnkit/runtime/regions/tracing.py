"""Labelling connected regions, and tracing their outlines along the pixels' edges.

Each run of a region's pixels in a row has a left edge, which points up, and a right edge, which
points down. On each grid line, sorted along it, the nth edge of a region that arrives is followed
by the nth that leaves. So one sort links all the edges into rings, with the region on their right.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.images.arrays import Pixels
from fcnkit.core.voc import VOID

Indices = NDArray[np.intp]


class Runs(NamedTuple):
    """Stretches of one class within a row, in reading order, without void."""

    row: Indices
    start: Indices
    stop: Indices
    region: Indices  # from 0


class Rings(NamedTuple):
    """The first ring of each region is its outline. Any others are its holes."""

    points: NDArray[np.int32]  # x, y of every ring, one after another
    bounds: Indices  # ring n is points[bounds[n] : bounds[n + 1]]
    region: Indices


def label(mask: Pixels) -> tuple[NDArray[Any], int]:
    """Each 8-connected region's number, from 1, and their count. Void is 0."""
    import cc3d  # which a plain mask need not wait for

    values = np.ascontiguousarray(mask + np.uint8(256 - VOID))  # which wraps void round to 0
    return cc3d.connected_components(values, connectivity=8, return_N=True, out_dtype=np.uint32)


def find_runs(mask: Pixels) -> Runs:
    is_first = np.ones(mask.shape, bool)
    np.not_equal(mask[:, 1:], mask[:, :-1], out=is_first[:, 1:])
    firsts = np.flatnonzero(is_first)
    numbers = label(mask)[0].ravel()[firsts].astype(np.intp)
    kept = numbers > 0
    row, start = np.divmod(firsts[kept], mask.shape[1])
    return Runs(row, start, start + np.diff(firsts, append=mask.size)[kept], numbers[kept] - 1)


def trace(runs: Runs) -> Rings:
    count = len(runs.row)
    x, region = np.concatenate([runs.start, runs.stop]), np.tile(runs.region, 2)
    head, tail = np.concatenate([runs.row, runs.row + 1]), np.concatenate([runs.row + 1, runs.row])
    # The sorts are stable and the left edges come first, which joins pixels that touch at a corner.
    along = np.argsort(x, kind="stable")
    arriving, leaving = (
        along[np.argsort((region * (runs.row[-1] + 2) + y)[along], kind="stable")]
        for y in (head, tail)
    )
    following = np.empty(2 * count, np.intp)
    following[arriving] = leaving

    edges, firsts = _cycles(following.tolist(), np.argsort(runs.region, kind="stable").tolist())
    turns = x[following[edges]] != x[edges]
    before = edges[turns]
    points = np.stack([x[before], head[before], x[following[before]], head[before]], axis=1)
    bounds = 2 * np.concatenate([[0], np.cumsum(turns)])[np.append(firsts, len(edges))]
    return Rings(points.astype(np.int32).reshape(-1, 2), bounds, region[edges[firsts]])


def _cycles(following: list[int], seeds: list[int]) -> tuple[Indices, Indices]:
    """Every cycle's members in turn, and where each cycle begins among them."""
    members: list[int] = []
    firsts = []
    for edge in seeds:
        if following[edge] >= 0:
            firsts.append(len(members))
            while (after := following[edge]) >= 0:
                members.append(edge)
                following[edge] = -1
                edge = after
    return np.array(members, np.intp), np.array(firsts, np.intp)
