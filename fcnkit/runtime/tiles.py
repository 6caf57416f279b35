"""Running a large image as overlapping tiles.

Tiles start on the 32-pixel grid, so each sees what the whole image's run would, but for what lies
beyond its edge. A pixel is taken only from a tile that holds the model's margin around it.
"""

import itertools
import math
from collections import deque
from typing import NamedTuple

import numpy as np

from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.sizes import GRID, Size, round_up
from fcnkit.runtime.engines.base import Engine, FinishedRun, Run

_MAX_SCORES = 1 << 17  # about how many of a class's coarse scores are kept


class Span(NamedTuple):
    """Along one axis."""

    tile: slice  # of the image
    kept: slice  # of the image

    @property
    def inner(self) -> slice:
        """What is kept, within the tile."""
        return slice(self.kept.start - self.tile.start, self.kept.stop - self.tile.start)


def spans(length: int, longest: int, margin: int) -> list[Span]:
    """As few tiles as will do, all of one padded length, so that a GPU sees one shape."""
    padded = round_up(length)
    if padded <= longest:
        return [Span(slice(0, length), slice(0, length))]
    count = math.ceil((padded - 2 * margin) / (longest - 2 * margin))
    side = round_up(math.ceil((padded - 2 * margin) / count)) + 2 * margin
    starts = [min(place * (side - 2 * margin), padded - side) for place in range(count)]
    cuts = [0, *((late + early + side) // 2 for early, late in itertools.pairwise(starts)), length]
    return [
        Span(slice(start, start + side), slice(*kept))
        for start, kept in zip(starts, itertools.pairwise(cuts), strict=True)
    ]


def least_tile(margin: int) -> int:
    return 2 * margin + GRID


def run_in_tiles(engine: Engine, rgb: Pixels, tile: Size, margin: int) -> Run:
    """`rgb` is one HxWx3 image, which the run keeps."""
    size = Size(*rgb.shape[:2])
    mask = np.empty((1, *size), np.uint8)
    planes = np.empty((1, engine.spec.extra_planes, *size), np.float32)
    started: deque[tuple[Run, Span, Span]] = deque()
    scores: dict[int, list[Floats]] = {}  # of each row of tiles

    def join(leaving: int) -> None:
        while len(started) > leaving:
            run, down, across = started.popleft()
            mask[:, down.kept, across.kept] = run.masks()[:, down.inner, across.inner]
            if planes.size:
                planes[..., down.kept, across.kept] = run.extra()[..., down.inner, across.inner]
            if (coarse := run.scores()) is not None:
                stride = 2 ** round(math.log2(max(run.masks().shape[1:]) / max(coarse.shape[2:])))
                step = math.ceil(math.sqrt(mask.size / _MAX_SCORES) / stride)
                rows, columns = (
                    slice(span.inner.start // stride, -(-span.inner.stop // stride), step)
                    for span in (down, across)
                )
                scores.setdefault(down.kept.start, []).append(coarse[..., rows, columns].copy())

    axes = (spans(length, longest, margin) for length, longest in zip(size, tile, strict=True))
    for down, across in itertools.product(*axes):
        started.append(
            (engine.start(rgb[None, down.tile, across.tile], overlap=True), down, across)
        )
        join(leaving=engine.runs_in_flight - 1)
    join(leaving=0)
    joined = np.block(list(scores.values())) if scores else None
    return FinishedRun(mask, rgb[None], lambda: planes, joined)
