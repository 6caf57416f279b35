"""When a large image runs as overlapping tiles, and where they lie.

Tiles start on the 32-pixel grid, so each sees what the whole image's run would, but for what lies
beyond its edge. A pixel is taken only from a tile that holds the model's margin around it.
"""

import itertools
import math
from typing import NamedTuple

from fcnkit.core.scaling import TILE
from fcnkit.core.sizes import GRID, Size, round_up
from fcnkit.core.spec import ModelSpec

WHOLE_PIXELS = 2048 * 2048  # a larger image is tiled; ResNet-18 needs 300 MB a megapixel
MARGIN_WITH_POOLING = 128  # no margin makes tiles exact there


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


def margin_of(spec: ModelSpec) -> int:
    return MARGIN_WITH_POOLING if spec.margin is None else spec.margin


def tiles_by_default(spec: ModelSpec) -> bool:
    """With no margin, tiles change a network's masks, so the user must have asked for them."""
    return spec.margin is not None or spec.scale == "pixel"


def tile_for(
    spec: ModelSpec, size: Size, asked: int | None = None, largest: Size | None = None
) -> Size | None:
    """None if the image runs whole, or the engine, which takes up to `largest`, must refuse it."""
    if spec.fixed_size or not (asked or tiles_by_default(spec)):
        return None
    side, margin = asked or max(size.padded()), margin_of(spec)
    # A transformer grows slower and less accurate with the image, so it has a smaller tile.
    whole_pixels = 2 * spec.tile**2 if spec.tile else WHOLE_PIXELS
    if not asked and size.height * size.width > whole_pixels:
        side = spec.tile or max(TILE, 4 * margin)
    tile = Size(*(min(side, limit) for limit in largest or (side, side)))
    cut = [longest for length, longest in zip(size, tile, strict=True) if length > longest]
    return tile if cut and min(cut) >= least_tile(margin) else None
