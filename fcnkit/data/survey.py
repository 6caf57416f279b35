"""Reading every pair once, for its size, its mask's keys and a thumbnail."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.cpu_count import usable_cores
from fcnkit.core.errors import InputError
from fcnkit.core.image_files import open_image, orientation, read_levels, upright_size
from fcnkit.core.images import Floats
from fcnkit.core.sizes import Size
from fcnkit.data.labels.masks import SNAP_REMEDY, Keys, MaskReader
from fcnkit.data.layouts.base import Pair
from fcnkit.data.near_duplicates import thumbnail

MAX_KEYS = 1024  # in one mask
MAX_THREADS = 8
DRAFT_SIDE = 64
_OUTLIERS = 0.01  # percent of the pixels at either end, such as a sensor's stuck ones


@dataclass(frozen=True)
class Sample:
    pair: Pair
    size: Size
    turn: int  # the image's EXIF orientation
    keys: Keys
    areas_and_edges: NDArray[np.int64]  # for each key
    thumbnail: Floats
    levels: tuple[int, int] | None  # the darkest and brightest value of a 16-bit image


def survey(pairs: Sequence[Pair], reader: MaskReader) -> dict[Pair, Sample | str]:
    """Each pair's sample, or what is wrong with it."""
    with ThreadPoolExecutor(min(usable_cores(), MAX_THREADS)) as pool:
        return dict(zip(pairs, pool.map(partial(_survey_pair, reader), pairs), strict=True))


def value_range(samples: Sequence[Sample]) -> tuple[int, int] | None:
    """The 16-bit values that become black and white.

    A 10- or 12-bit camera gets its whole scale. Values in a narrow band, as a thermal camera's are,
    get that band with a margin.
    """
    levels = [each.levels for each in samples if each.levels]
    if not levels:
        return None
    low, high = min(low for low, _ in levels), max(high for _, high in levels)
    full = (1 << max(high.bit_length(), 8)) - 1
    if 4 * (high - low) >= full or full == 255:
        return 0, full
    margin = max((high - low) // 4, (256 - high + low) // 2)
    return max(low - margin, 0), min(high + margin, 65535)


def _survey_pair(reader: MaskReader, pair: Pair) -> Sample | str:
    try:
        with open_image(pair.image) as image:
            turn, size = orientation(image), upright_size(image)
        mask = reader(pair, size, turn)
        if len(mask.keys) > MAX_KEYS:
            return f"{pair.mask} has {len(mask.keys):,} colours, as if smoothed; {SNAP_REMEDY}"
        pixels = read_levels(pair.image, at_least=DRAFT_SIDE)
    except InputError as error:
        return str(error)
    levels = None
    if pixels.dtype != np.uint8:
        low, high = np.percentile(pixels[::2, ::2], [_OUTLIERS, 100 - _OUTLIERS])
        levels = int(low), int(high)
    return Sample(pair, size, turn, mask.keys, mask.areas_and_edges(), thumbnail(pixels), levels)
