"""Default class colours."""

import itertools
from collections.abc import Sequence
from functools import cache

from fcnkit.core.voc import VOC_CLASSES, VOC_COLOURS, VOID, Colour

_LEVELS = range(15, 256, 38)  # of each channel
_WEIGHTS = (3, 4, 2)  # the eye tells greens apart best


def default_palette(classes: Sequence[str]) -> tuple[Colour, ...]:
    """VOC's own colours are hard to tell apart, so only its own classes get them."""
    if tuple(classes[1:]) == VOC_CLASSES[1:]:
        return VOC_COLOURS[: len(classes)]
    return distinct_colours(len(classes))


@cache
def distinct_colours(count: int) -> tuple[Colour, ...]:
    """Black first. Each next one is the farthest from those before it, and from void's colour."""

    def distance(first: Colour, second: Colour) -> int:
        return sum(w * (a - b) ** 2 for w, a, b in zip(_WEIGHTS, first, second, strict=True))

    chosen = [(0, 0, 0)]
    grid = itertools.product(_LEVELS, _LEVELS, _LEVELS)
    nearest = {colour: distance(colour, VOC_COLOURS[VOID]) for colour in grid}
    while len(chosen) < count:
        nearest = {each: min(far, distance(each, chosen[-1])) for each, far in nearest.items()}
        chosen.append(max(nearest, key=nearest.__getitem__))
    return tuple(chosen)
