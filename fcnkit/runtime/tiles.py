"""Running a large image as overlapping tiles."""

import itertools
import math
from collections import deque

import numpy as np

from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.sizes import Size
from fcnkit.core.tiling import Span, spans
from fcnkit.runtime.engines.base import Engine, FinishedRun, Run

_MAX_SCORES = 1 << 17  # about how many of a class's coarse scores are kept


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
