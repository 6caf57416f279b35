"""Image sizes, always height first, and the 32-pixel grid that the networks run on."""

import re
from numbers import Integral
from typing import NamedTuple

from fcnkit.core.errors import InputError

GRID = 32
MAX_PIXELS = 8192 * 8192  # in one run; past this, activations need tens of gigabytes
MAX_IMAGE_PIXELS = 1 << 31  # in an image that is tiled or shrunk

SizeLike = str | tuple[int, int]


def round_up(length: int) -> int:
    return -(-length // GRID) * GRID


class Size(NamedTuple):
    height: int
    width: int

    @classmethod
    def parse(cls, text: str) -> "Size":
        match = re.fullmatch(r"\s*(\d{1,6})\s*[xX]\s*(\d{1,6})\s*", text)
        if not match or not 0 < int(match[1]) * int(match[2]) <= MAX_PIXELS:
            raise InputError(
                f"the size is {text!r}; write HEIGHTxWIDTH, such as 320x480, "
                f"for 1 to {MAX_PIXELS:,} pixels"
            )
        return cls(int(match[1]), int(match[2]))

    @classmethod
    def of(cls, size: SizeLike) -> "Size":
        return cls.parse("x".join(map(str, size)) if isinstance(size, tuple | list) else str(size))

    def padded(self) -> "Size":
        return Size(round_up(self.height), round_up(self.width))

    def shrunk(self, max_side: int | None) -> "Size":
        """The size with the same shape whose longer side is at most `max_side`."""
        if max_side is None or max(self) <= max_side:
            return self
        return self.scaled(max_side, max(self))

    def scaled(self, new: int, old: int) -> "Size":
        """By the ratio of `new` to `old`."""
        return Size(*(max(1, round(side * new / old)) for side in self))

    def spelled_out(self) -> str:
        return f"{self} ({self.height} high, {self.width} wide)"

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"


def check_max_side(max_side: int | None) -> None:
    if max_side is not None and (not isinstance(max_side, Integral) or max_side < GRID):
        raise InputError(f"max_side is {max_side!r}; it must be a whole number of {GRID} or more")


def check_run_size(batch: int, size: Size) -> None:
    if batch * round_up(size.height) * round_up(size.width) > MAX_PIXELS:
        raise InputError(
            f"the input is {batch} of {size.spelled_out()}, and one run takes at most "
            f"{MAX_PIXELS:,} pixels; shrink it with max_side (--max-side), or tile it with tile "
            "(--tile)"
        )
