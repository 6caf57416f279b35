"""Resizing an image for a network: in training, in calibration and on every engine.

An axis that shrinks by `BOX_RATIO` or more is averaged over boxes of whole pixels, which leave no
pixel out, so a thin line stays in the picture. Any other axis is interpolated bilinearly. The
arithmetic is in integers, so the GPU kernel gives the same bytes.

A model from elsewhere keeps the filter that it was trained with: its spec's `resample`.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

PILLOW_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
BOX_RATIO = 1.5  # below it, bilinear interpolation keeps at least half of any pixel
STEPS = 16  # of a bilinear weight; a byte times two such weights fits 16 bits
_BAND_VALUES = 1 << 18  # the rows being summed stay in the cache

# Makes two calls, perhaps on two threads, and gives both results.
Both = Callable[[Callable[[], Any], Callable[[], Any]], tuple[Any, Any]]


def in_turn(first: Callable[[], Any], second: Callable[[], Any]) -> tuple[Any, Any]:
    return first(), second()


class Taps(NamedTuple):
    """Along one axis, what each new pixel is made of: `length` old ones from its `first`."""

    first: NDArray[np.intp]
    length: int
    far: NDArray[np.uint16] | None  # the second pixel's weight, in `STEPS`; None for a box

    @property
    def total(self) -> int:
        """Of one pixel's weights."""
        return self.length if self.far is None else STEPS


def is_averaged(old: int, new: int, resample: str | None) -> bool:
    """A box of one pixel serves where there is nothing to interpolate."""
    return old in (1, new) or (resample is None and old >= BOX_RATIO * new)


@lru_cache(64)
def taps(old: int, new: int, resample: str | None = None) -> Taps:
    centres = (2 * np.arange(new) + 1) * old  # in units of 1 / (2 * new) old pixels
    if is_averaged(old, new, resample):
        count = -(-old // new)
        first = (centres - (count - 1) * new) // (2 * new)
        return Taps(first.clip(0, old - count), count, None)
    places = ((STEPS * (centres - new) + new) // (2 * new)).clip(0, STEPS * (old - 1))
    first = np.minimum(places // STEPS, old - 2)
    return Taps(first, 2, (places - STEPS * first).astype(np.uint16))


def resize_into(
    target: NDArray[np.uint8],
    image: NDArray[np.uint8],
    resample: str | None = None,
    *,
    bgr: bool = False,
    both: Both = in_turn,
) -> None:
    """Fill an HxWx3 RGB array, which may be the corner of a padded one, from a contiguous image."""
    (height, width), (old_height, old_width) = target.shape[:2], image.shape[:2]
    if resample in PILLOW_FILTERS:
        resized = Image.fromarray(image).resize((width, height), PILLOW_FILTERS[resample])
        target[:] = np.asarray(Image.merge("RGB", resized.split()[::-1]) if bgr else resized)
        return
    rows = image.reshape(old_height, -1)
    down, across = taps(old_height, height, resample), _byte_taps(old_width, width, resample, bgr)
    total = down.total * across.total
    kind = np.promote_types(np.uint16, np.min_scalar_type(256 * total - 1))
    step = max(_BAND_VALUES // (3 * max(width, old_width)), 1)

    def fill(start: int, stop: int) -> None:
        for top in range(start, stop, step):
            band = slice(top, min(top + step, stop))
            sums = _sum_across(_sum_down(rows, down, band, kind), across)
            sums += total // 2
            sums //= total
            target[band] = sums.reshape(-1, width, 3)

    middle = height // 2 if height > step else height
    both(partial(fill, 0, middle), partial(fill, middle, height))


def _sum_down(rows: NDArray[np.uint8], down: Taps, band: slice, kind: Any) -> NDArray[Any]:
    first = down.first[band]
    sums = rows.take(first, axis=0).astype(kind)
    if down.far is not None:
        return _mix(sums, rows[1:].take(first, axis=0).astype(kind), down.far[band, None])
    for offset in range(1, down.length):
        sums += rows[offset:].take(first, axis=0)
    return sums


def _sum_across(rows: NDArray[Any], across: Taps) -> NDArray[Any]:
    """NumPy adds many times faster than it gathers, so every box is summed and then a few taken."""
    if across.far is not None:
        near, far = (rows.take(across.first + offset, axis=1) for offset in (0, 3))
        return _mix(near, far, across.far)
    values = sums = rows.reshape(-1)
    length = 1
    for bit in f"{across.length:b}"[1:]:  # doubling the boxes, as a power is found by squaring
        sums, length = _plus_shifted(sums, sums, 3 * length), 2 * length
        if bit == "1":
            sums, length = _plus_shifted(sums, values, 3 * length), length + 1
    return sums.reshape(rows.shape).take(across.first, axis=1)


def _plus_shifted(sums: NDArray[Any], values: NDArray[Any], shift: int) -> NDArray[Any]:
    """The last `shift` results, which no box uses, are left unset."""
    result = np.empty_like(sums)
    np.add(sums[:-shift], values[shift:], out=result[:-shift])
    return result


def _mix(near: NDArray[Any], far: NDArray[Any], weight: NDArray[np.uint16]) -> NDArray[Any]:
    near *= STEPS - weight
    far *= weight
    near += far
    return near


@lru_cache(64)
def _byte_taps(old: int, new: int, resample: str | None, swap: bool) -> Taps:
    """For each byte of a row of pixels. Swapping the channels here costs nothing."""
    first, count, far = taps(old, new, resample)
    channels = (2, 1, 0) if swap else (0, 1, 2)
    bytes_first = (3 * first[:, None] + channels).reshape(-1)
    return Taps(bytes_first, count, None if far is None else far.repeat(3))


def filter_weights(
    old: int, new: int, resample: str | None
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Any of the filters along one axis, as [tap, new pixel] old pixels and their weights."""
    if resample not in PILLOW_FILTERS:
        first, count, far = taps(old, new, resample)
        weights = np.ones((count, new)) if far is None else np.stack([STEPS - far, far])
        return first + np.arange(count)[:, None], weights / weights.sum(axis=0)
    # Pillow's answer to a comb shows its weights, if no window holds two of the teeth.
    reach = (2 if resample == "bicubic" else 1) * max(old / new, 1)
    count = min(math.ceil(2 * reach), old)
    first = ((np.arange(new) + 0.5) * old / new - reach + 0.5).astype(np.intp).clip(0, old - count)
    places = first + np.arange(count)[:, None]
    combs = Image.fromarray((np.arange(old) % count == np.arange(count)[:, None]).astype("f4"))
    answers = np.asarray(combs.resize((new, count), PILLOW_FILTERS[resample]), np.float64)
    return places, np.take_along_axis(answers, places % count, axis=0)
