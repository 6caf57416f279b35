"""16-bit images: which values become black and white, and whether an image fits that range.

A file does not say how many of its 16 bits the camera used. So training stores a range in the
model, and an image that this range would turn white or black is refused.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.errors import InputError
from fcnkit.core.spec import ModelSpec

Range = tuple[int, int]
Percentiles = NDArray[np.uint16]  # 101 of them, from the darkest value to the brightest

_TOP = 65535
_BLOCKS_A_SIDE = 256  # of the sample that percentiles are taken from
_OUTLIERS = 0.0001  # the share of that sample that is ignored at either end
_MAX_ABOVE_CAMERA = 0.02  # a camera never exceeds its own scale, so little may lie above it
_MAX_OUTSIDE_BAND = 0.25  # but a hot object may well leave a thermal camera's band
_FEW_GREYS = 16  # an image with no more grey levels than this, of 256, has lost its detail
_NOISE = 32  # values no further apart than this may be a sensor's noise


def percentiles(levels: NDArray[np.uint16]) -> Percentiles | None:
    """Without hot pixels and columns, or the 0 and 65535 of borders. None if nothing is left."""
    height, width = levels.shape[:2]
    rows, columns = (np.arange(0, n, max(2, n // _BLOCKS_A_SIDE)) for n in (height, width))
    corners = [
        levels[np.minimum(rows + down, height - 1)].take(columns + across, axis=1, mode="clip")
        for down in (0, 1)
        for across in (0, 1)
    ]
    sample = np.minimum.reduce(corners)  # a hot pixel has a darker neighbour in its 2x2 block
    sample = np.sort(sample[(sample > 0) & (sample < _TOP)], kind="stable")
    if not sample.size:
        return None
    places = np.linspace(_OUTLIERS, 1 - _OUTLIERS, 101) * (sample.size - 1)
    return sample[places.astype(int)]


def choose_range(images: Sequence[Percentiles]) -> Range:
    """A 10- or 12-bit camera gets its whole scale. Values in a narrow band, as a thermal camera's
    are, get that band with a margin."""
    low, high = min(int(each[0]) for each in images), max(int(each[-1]) for each in images)
    full = (1 << max(high.bit_length(), 8)) - 1
    if 4 * (high - low) >= full or full == 255:
        return 0, full
    margin = max((high - low) // 4, (256 - high + low) // 2)
    return max(low - margin, 0), min(high + margin, _TOP)


def has_fewer_bits(values: Percentiles, value_range: Range) -> bool:
    """An image with contrast that comes out nearly black. A frame of noise alone is just dark."""
    darkest, brightest = int(values[1]), int(values[-1])
    has_contrast = brightest > max(2 * darkest, darkest + _NOISE)
    return has_contrast and brightest * 256 <= _FEW_GREYS * (value_range[1] + 1)


def to_8_bits(levels: NDArray[np.uint16], spec: ModelSpec | None, name: str) -> NDArray[np.uint8]:
    check_fits(levels, spec, name)
    return in_8_bits(levels, spec)


def check_fits(levels: NDArray[np.uint16], spec: ModelSpec | None, name: str) -> None:
    values = percentiles(levels)
    if values is not None and (fault := _misfit(values, spec)):
        raise InputError(
            f"{name} has 16-bit values from about {values[0]} to {values[-1]}, {fault}. Scale it "
            "to uint8 so that it looks like the training images, or train on images like it"
        )


def in_8_bits(levels: NDArray[np.uint16], spec: ModelSpec | None) -> NDArray[np.uint8]:
    return _table((spec and spec.value_range) or (0, _TOP))[levels]


def _misfit(values: Percentiles, spec: ModelSpec | None) -> str | None:
    """Why the model's range would spoil an image with these values, if it would."""
    darkest, brightest = int(values[0]), int(values[-1])
    is_widened = not (values % 257).any()  # from 8 bits, so dark means dark
    if not (spec and spec.value_range):
        if is_widened:
            return None
        if brightest < 1 << 14:
            return "as from a 12-bit or 14-bit camera, and the model was not trained on such"
        if brightest - darkest < _FEW_GREYS * 256 and brightest > darkest:
            return "a narrow band as from a thermal camera, and the model was not trained on such"
        return None
    low, high = spec.value_range
    is_whole_scale = low == 0 and not high & (high + 1)
    outside = np.mean((values < low) | (values > high))
    if outside > (_MAX_ABOVE_CAMERA if is_whole_scale else _MAX_OUTSIDE_BAND):
        return f"of which {outside:.0%} lie outside the model's range of {low} to {high}"
    is_like_training = 2 * brightest >= (spec.dimmest_peak or 2 * _TOP)
    if has_fewer_bits(values, spec.value_range) and not (is_like_training or is_widened):
        return f"which the model's range of {low} to {high} would turn nearly black"
    return None


@lru_cache(8)
def _table(value_range: Range) -> NDArray[np.uint8]:
    return np.interp(np.arange(_TOP + 1), value_range, (0, 255)).round().astype(np.uint8)
