"""`predict` on a GeoTIFF: one row of tiles at a time, so that memory follows only its width."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fcnkit.core.sizes import Size, check_run_size
from fcnkit.core.spec import ModelSpec
from fcnkit.core.tiling import spans
from fcnkit.core.voc import VOID
from fcnkit.data.geo.mask import BLOCK, GeoMask, Strips, geo_mask
from fcnkit.data.geo.scene import Scene
from fcnkit.runtime.engines.base import Engine, FinishedRun
from fcnkit.runtime.enlarge import enlarge_mask
from fcnkit.runtime.resize_or_tile import Fitter
from fcnkit.runtime.segmentation import Segmentation
from fcnkit.runtime.tiles import run_in_tiles
from fcnkit.runtime.uncertainty import Doubt, doubt_of


@contextmanager
def segment_scene(
    scene: Scene, engine: Engine, fitter: Fitter, min_area: int
) -> Iterator[tuple[GeoMask, float | None]]:
    """Its mask and, if the engine keeps scores, its uncertainty."""
    doubts: list[tuple[Doubt, int]] = []
    with geo_mask(scene, engine.spec, _strips(scene, engine, fitter, doubts), min_area) as mask:
        if not doubts:
            yield mask, None
            return
        each, pixels = zip(*doubts, strict=True)
        yield mask, Doubt(*np.average(each, axis=0, weights=pixels).tolist()).uncertainty


def as_result(scene: Scene, mask: GeoMask, spec: ModelSpec, size: Size) -> Segmentation:
    """The whole scene in memory, at this size."""
    with mask.open() as dataset:
        classes = dataset.read(out_shape=(1, *size))
    return Segmentation(FinishedRun(classes, scene.read(0, scene.size.height, size)[0][None]), spec)


def _strips(
    scene: Scene, engine: Engine, fitter: Fitter, doubts: list[tuple[Doubt, int]]
) -> Strips:
    """Adds each strip's doubt, and the pixels that it stands for, to `doubts`."""
    height, width = run_size = fitter.run_size(scene.size)
    if not (tile := fitter.tile_for(run_size)):
        check_run_size(1, run_size)
        tile = run_size.padded()
    for down in spans(height, tile.height, fitter.margin):
        rows = down.tile.start, min(down.tile.stop, height), down.kept.start, down.kept.stop
        top, bottom, first, last = (row * scene.size.height / height for row in rows)
        rgb, valid = scene.read(top, bottom, Size(rows[1] - rows[0], width))
        run = run_in_tiles(engine, rgb, tile, fitter.margin)
        valid[: down.inner.start] = valid[down.inner.stop :] = False
        if engine.keeps_scores and valid.any() and (doubt := doubt_of(run, engine.spec, valid)):
            doubts.append((doubt, int(np.count_nonzero(valid))))
        mask, first, last = run.masks()[0, down.inner], round(first), round(last)
        del run, rgb  # or two strips would be in memory
        if run_size == scene.size:
            mask[~valid[down.inner]] = VOID
            yield first, mask
        elif last > first:
            mask = enlarge_mask(mask, Size(last - first, scene.size.width))
            for row in range(first, last, BLOCK):
                block = mask[row - first :][:BLOCK]
                if scene.has_void:
                    block[~scene.read(row, row + len(block))[1]] = VOID
                yield row, block
