"""Reading every pair once, for its size, its mask's keys and a thumbnail."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fcnkit.core.cpu_count import usable_cores
from fcnkit.core.errors import InputError
from fcnkit.core.images.arrays import Floats
from fcnkit.core.images.bit_depth import Percentiles, choose_range, has_fewer_bits, percentiles
from fcnkit.core.images.files import read_header, read_levels
from fcnkit.core.sizes import Size
from fcnkit.core.spec import Bands, ModelSpec
from fcnkit.data.labels.masks import SNAP_REMEDY, MaskCounts, MaskReader
from fcnkit.data.labels.pair import Pair
from fcnkit.data.near_duplicates import thumbnail

MAX_KEYS = 1024  # in one mask
MAX_THREADS = 8
DRAFT_SIDE = 64


@dataclass(frozen=True)
class Sample(MaskCounts):
    size: Size
    turn: int  # the image's EXIF orientation
    thumbnail: Floats
    levels: Percentiles | None  # of a 16-bit image


def survey(
    pairs: Sequence[Pair], reader: MaskReader, bands: Bands | None = None
) -> dict[Pair, Sample | str]:
    """Each pair's sample, or what is wrong with it."""
    with ThreadPoolExecutor(min(usable_cores(), MAX_THREADS)) as pool:
        return dict(zip(pairs, pool.map(partial(_survey_pair, reader, bands), pairs), strict=True))


class Glimpse(NamedTuple):
    pair: Pair
    thumbnail: Floats


def glimpse(pairs: Sequence[Pair], bands: Bands | None) -> list[Glimpse]:
    """Only the thumbnails, of the images that can be read."""

    def one(pair: Pair) -> Glimpse | None:
        with suppress(InputError):
            return Glimpse(pair, thumbnail(read_levels(pair.image, bands, at_least=DRAFT_SIDE)))
        return None

    with ThreadPoolExecutor(min(usable_cores(), MAX_THREADS)) as pool:
        return [each for each in pool.map(one, pairs) if each]


def with_value_range(spec: ModelSpec, samples: Sequence[Sample]) -> ModelSpec:
    """The spec with the range that these images need, if any has 16 bits."""
    levels = [each.levels for each in samples if each.levels is not None]
    if not levels:
        return spec
    dimmest_peak = min(int(each[-1]) for each in levels)
    return replace(spec, value_range=choose_range(levels), dimmest_peak=dimmest_peak)


def bit_depth_notes(spec: ModelSpec, samples: Sequence[Sample]) -> list[str]:
    """Dark scenes and a camera with fewer bits look alike, so only the user can tell."""
    value_range = spec.value_range or (0, 0)
    dark = [
        each.pair.image
        for each in samples
        if each.levels is not None and has_fewer_bits(each.levels, value_range)
    ]
    if not dark:
        return []
    return [
        f"{len(dark)} images, such as {dark[0]}, are nearly black in the 16-bit range of the "
        f"others, 0 to {value_range[1]}; if their camera has fewer bits, scale them to match"
    ]


def _survey_pair(reader: MaskReader, bands: Bands | None, pair: Pair) -> Sample | str:
    try:
        size, turn = read_header(pair.image)
        mask = reader(pair, size, turn)
        if len(mask.keys) > MAX_KEYS:
            return f"{pair.mask} has {len(mask.keys):,} colours, as if smoothed; {SNAP_REMEDY}"
        pixels = read_levels(pair.image, bands, at_least=DRAFT_SIDE)
    except InputError as error:
        return str(error)
    levels = None if pixels.dtype == np.uint8 else percentiles(pixels)
    return Sample(pair, mask.keys, mask.areas_and_edges(), size, turn, thumbnail(pixels), levels)
