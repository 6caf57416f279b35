"""From coarse scores straight to a mask of any size: bilinear interpolation and argmax, exactly.

Along a row of the mask, each class's score is a straight line from one column of scores to the
next. A class that wins at both ends of such a segment wins all of it. In the few other segments,
the class changes where two lines cross. So the scores are interpolated only down their own columns,
and the mask is written as runs: the work follows its height and its boundaries, not its area.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.sizes import Size

Indices = NDArray[np.intp]

_SCORES_AT_ONCE = 1 << 21  # if every class might win
_POINTS_AT_ONCE = 1 << 17  # of one class; the cache of their corners takes 32 bytes for each


def mask_from_scores(scores: Floats, stride: int, run_size: Size, size: Size) -> Pixels:
    """[C, h, w] finite scores of an image that ran at `run_size`, to class ids of `size`."""
    if stride == 1 and size == run_size:  # nothing to interpolate
        inside = scores[:, : size.height, : size.width]
        return _argmax(inside.reshape(len(scores), -1)).reshape(size)
    scores = scores[:, :, : (run_size.width + stride // 2) // stride + 1]  # less the padding's
    above, far = neighbours(scores.shape[1], stride, run_size.height, size.height)
    pitch = stride * size.width / run_size.width  # pixels from one column of scores to the next
    step = max(min(_SCORES_AT_ONCE // len(scores), _POINTS_AT_ONCE) // scores.shape[2], 1)
    labels, lengths = [], []
    for top in range(0, size.height, step):
        rows = above[top : top + step]
        band = np.ascontiguousarray(scores[:, rows[0] : rows[-1] + 2])
        classes = _possible_winners(band)
        points = _down_the_columns(band[classes], rows - rows[0], far[top : top + step])
        winners, run_lengths = _runs(points, pitch, size.width)
        labels.append(classes.astype(np.uint8).take(winners))
        lengths.append(run_lengths)
    return np.concatenate(labels).repeat(np.concatenate(lengths)).reshape(size)


@lru_cache(64)
def neighbours(count: int, stride: int, run_length: int, length: int) -> tuple[Indices, Floats]:
    """For each pixel along an axis: the last of `count` scores before it, and the next's weight."""
    places = (np.arange(length) + 0.5) * run_length / (length * stride) - 0.5
    far, before = np.modf(places.clip(0, count - 1))
    return before.astype(np.intp), far.astype(np.float32)


def _possible_winners(scores: Floats) -> Indices:
    """To win between four points, a class must reach each of their winners at one of them."""
    flat, corners = scores.reshape(len(scores), -1), _corners(*scores.shape[1:])
    winners = _argmax(flat)
    at_corners = winners.take(corners)
    mixed = (at_corners[1:] != at_corners[0]).any(axis=0).nonzero()[0]
    corners = corners.take(mixed, axis=1)
    rivals = flat[at_corners.take(mixed, axis=1)[:, None], corners]  # [winner, corner, cell]
    can_win = (flat.take(corners, axis=1)[:, None] >= rivals).any(axis=2).all(axis=1).any(axis=1)
    can_win[winners[0]] = True  # there may be no boundary
    return can_win.nonzero()[0]


@lru_cache(16)
def _corners(height: int, width: int) -> Indices:
    """[4, cell]: each point, and those to its right and below, as far as there are any."""
    grid = np.pad(np.arange(height * width).reshape(height, width), (0, 1), "edge")
    return np.stack([grid[:-1, :-1], grid[:-1, 1:], grid[1:, :-1], grid[1:, 1:]]).reshape(4, -1)


def _down_the_columns(scores: Floats, above: Indices, far: Floats) -> Floats:
    rises = np.zeros(scores.shape, np.float32)
    np.subtract(scores[:, 1:], scores[:, :-1], out=rises[:, :-1])
    points = rises.take(above, axis=1)
    points *= far.repeat(scores.shape[2]).reshape(len(far), -1)  # broadcasting short rows is slow
    points += scores.take(above, axis=1)
    return points


def _runs(points: Floats, pitch: float, width: int) -> tuple[Pixels, Indices]:
    """From [class, row, column] scores, the class and length of each run, row after row."""
    classes, height, columns = points.shape
    points = points.reshape(classes, -1)
    winners = _argmax(points)
    changes = winners[:-1] != winners[1:]
    changes[columns - 1 :: columns] = False
    # A run starts in a segment, at a share of its length. A row's first starts before the row.
    segments = [np.arange(0, height * columns, columns)]
    shares, labels = [np.full(height, -1, np.float32)], [winners[::columns]]
    unfinished = changes.nonzero()[0]
    leader = winners.take(unfinished)
    while len(unfinished):
        share, leader = _overtaking(points, unfinished, leader)
        last = winners.take(unfinished + 1)
        leader = np.where(share < 1, leader, last)  # a tie at the end goes to the first class
        segments.append(unfinished)
        shares.append(share)
        labels.append(leader)
        goes_on = leader != last
        unfinished, leader = unfinished[goes_on], leader[goes_on]

    segment = np.concatenate(segments)
    order = segment.argsort(kind="stable")
    segment = segment.take(order)
    row = segment // columns
    place = segment - row * columns + np.concatenate(shares).take(order)
    starts = np.empty(len(order) + 1, np.intp)
    starts[:-1] = np.ceil(place * pitch + (pitch - 1) / 2).clip(0, width) + row * width
    starts[-1] = height * width
    np.maximum.accumulate(starts, out=starts)  # rounding may swap two crossings at one place
    return np.concatenate(labels).take(order), starts[1:] - starts[:-1]


def _overtaking(points: Floats, segments: Indices, leader: Pixels) -> tuple[Floats, Pixels]:
    """At what share of each segment its leader is first overtaken, or 1; and by which class."""
    lead = points[leader, segments] - points.take(segments, axis=1)
    lag = points.take(segments + 1, axis=1) - points[leader, segments + 1]
    np.maximum(lead, 0, out=lead)
    left = np.maximum(lag, 0) / np.maximum(lead + lag, np.float32(1e-30))
    return 1 - left.max(axis=0), _argmax(left)


def _argmax(values: Floats) -> Pixels:
    """Over the first axis, where NumPy's own is several times slower."""
    ranks = np.arange(len(values), 0, -1, dtype=np.uint8)[:, None]
    return len(values) - ((values == values.max(axis=0)).view(np.uint8) * ranks).max(axis=0)
