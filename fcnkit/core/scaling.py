"""The size at which an image goes through the network."""

from typing import NamedTuple

from fcnkit.core.errors import InputError
from fcnkit.core.sizes import Size

SCALES = ("frame", "pixel")
FAR_LARGER = 2  # times the longest side in training; past it, only the user knows what is meant
TILE = 1408  # for a network with no tile of its own


class Scaling(NamedTuple):
    """The part of a spec that decides it. Every side here is an image's longer one."""

    scale: str | None = None
    max_side: int | None = None
    fixed_size: tuple[int, int] | None = None
    usual_side: int | None = None  # of the training images, before any shrinking
    longest_side: int | None = None  # likewise; None: no image is too large
    trained_side: int | None = None  # the longest as the network saw it
    tile: int | None = None  # the network's own, if it has one
    limit: int | None = None  # a max_side that is given when a model with a scale is run

    def with_max_side(self, max_side: int | None) -> "Scaling":
        """Given when the model is run. With no stored scale, it settles how large images run."""
        if max_side is None or self.scale:
            return self._replace(limit=max_side)
        return self._replace(max_side=max_side, longest_side=None)

    def run_size(self, size: Size, *, tiled: bool = False) -> Size:
        """`tiled`: the user asked for tiles, so a far larger image shows more ground."""
        if self.fixed_size:
            return Size(*self.fixed_size)
        usual = self.usual_side
        if usual and self.scale:
            old = usual if self.scale == "pixel" else max(size)
            return size.scaled(min(self.max_side or usual, usual), old).shrunk(self.limit)
        if usual and tiled and self._is_far_larger(size):
            return size.scaled(min(self.trained_side or usual, usual), usual)
        return size.shrunk(self.limit or self.max_side)

    def check(self, size: Size) -> None:
        """At full size a network misses a phone photo's objects; shrunk, an aerial scene's."""
        if self.scale is None and self._is_far_larger(size):
            side = self.max_side or self.usual_side
            raise InputError(
                f"the image is {size.spelled_out()}, over {FAR_LARGER} times as long as any in "
                f"training ({self.longest_side}). If it shows the same kind of view with more "
                f"pixels, as a phone photo does, give --max-side {side} (max_side= in Python), or "
                "export the model with --scale frame. If it shows more ground at the same scale, "
                f"as an aerial picture does, give --tile {self.tile or TILE} (tile=), or export "
                "with --scale pixel"
            )

    def _is_far_larger(self, size: Size) -> bool:
        return self.longest_side is not None and max(size) > FAR_LARGER * self.longest_side
