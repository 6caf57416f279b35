"""Finding near-duplicate images, by the correlation of their thumbnails."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fcnkit.core.images.arrays import Floats
from fcnkit.data.labels.pair import Pair

SIDE = 16
SIMILAR = 0.9  # the correlation of two views of one scene
SAME = 0.97  # of two copies
SAME_DETAIL = 0.8  # of two copies' second derivatives
_PRODUCTS_AT_ONCE = 1 << 22

Thumbnails = Sequence[Floats] | Floats


class Seen(Protocol):
    @property
    def pair(self) -> Pair: ...
    @property
    def thumbnail(self) -> Floats: ...


def thumbnail(pixels: NDArray[np.integer]) -> Floats:
    """Grey, with mean 0 and length 1, so that a product of two is their correlation."""
    step = max(min(pixels.shape[:2]) // (16 * SIDE), 1)
    planes = np.atleast_3d(pixels[::step, ::step]).transpose(2, 0, 1)
    grey = planes.astype(np.float32, order="C").mean(axis=0)  # faster than along the last axis
    small = Image.fromarray(grey).resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return _unit(np.asarray(small))


def similar(
    first: Thumbnails, second: Thumbnails, least: float = SIMILAR
) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """For each of `first` that has any, those of `second` that resemble it or its mirror image."""
    if not len(second):
        return
    others = np.reshape(second, (len(second), -1)).T
    step = max(_PRODUCTS_AT_ONCE // len(second), 1)
    for start in range(0, len(first), step):
        block = np.array(first[start : start + step])
        straight, mirrored = (
            each.reshape(len(block), -1) @ others for each in (block, block[..., ::-1])
        )
        close = np.maximum(straight, mirrored) >= least
        for row in np.flatnonzero(close.any(axis=1)).tolist():
            yield start + row, np.flatnonzero(close[row])


def copies(first: Thumbnails, second: Thumbnails) -> dict[int, int]:
    """Those of `first` that are in `second`, perhaps saved anew, resized, relit or mirrored.

    Lighting alone can make thumbnails correlate, so their detail must too.
    """
    found: dict[int, int] = {}
    details = None  # most calls find no candidate, and need none
    for row, candidates in similar(first, second, SAME):
        if details is None:
            details = np.array([_detail(each).ravel() for each in second])
        both_ways = np.stack([_detail(first[row]).ravel(), _detail(first[row][:, ::-1]).ravel()])
        correlation = (both_ways @ details[candidates].T).max(axis=0)
        if correlation.max() >= SAME_DETAIL:
            found[row] = int(candidates[correlation.argmax()])
    return found


def find_leaks(held: Sequence[Seen], training: Sequence[Seen]) -> dict[int, int]:
    """For each held-out image that has one, the place of its copy or variant in `training`."""
    found = copies([each.thumbnail for each in held], [each.thumbnail for each in training])
    sources = {each.pair.name.partition(".rf.")[0]: place for place, each in enumerate(training)}
    for place, each in enumerate(held):
        source, is_variant, _ = each.pair.name.partition(".rf.")  # as Roboflow names them
        if is_variant and source in sources:
            found.setdefault(place, sources[source])
    return found


def _detail(small: Floats) -> Floats:
    return _unit(np.diff(np.diff(small, axis=0), axis=1))


def _unit(values: Floats) -> Floats:
    centred = values - values.mean()
    return centred / max(float(np.sqrt(np.square(centred).sum())), 1e-6)
