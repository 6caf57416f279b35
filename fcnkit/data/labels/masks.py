"""Decoding one mask into keys. `class_map.py` then gives each key its class.

Each pixel becomes one key: a grey value as it is, or a colour or palette entry under a flag.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fcnkit.core.errors import InputError
from fcnkit.core.image_files import open_image, orientation, turned
from fcnkit.core.images import Pixels
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOC_COLOURS, VOID, Colour
from fcnkit.data.layouts.base import Pair
from fcnkit.data.options import DataOptions

COLOUR, TRANSPARENT, PALETTE, SET_BIT = (1 << place for place in range(32, 36))
BLACK, WHITE = (0, 0, 0), (255, 255, 255)
SNAP_REMEDY = (
    "export the masks as PNG with no smoothing, or use --snap-masks, which takes each pixel to the "
    "nearest class colour (black or white, unless a class file gives colours)"
)
_NEAR = 48  # levels, on each channel, from a class colour
_BLUR_WIDTH = 4  # pixels; those that are near no class colour must lie in a narrower band

Keys = NDArray[np.int64]


def colour_of(key: int) -> Colour:
    return key & 255, key >> 8 & 255, key >> 16 & 255


def index_of(key: int) -> int:
    return key >> 24 & 255


@dataclass(frozen=True)
class StoredMask:
    """Held as runs along the rows: there are few, so work on them is cheap."""

    pixels: NDArray[np.integer]  # upright
    starts: NDArray[np.intp]
    keys: Keys  # those that occur, in order
    runs: NDArray[np.intp]  # each run's place in `keys`

    @cached_property
    def lengths(self) -> NDArray[np.intp]:
        return np.diff(self.starts, append=self.pixels.size)

    def areas_and_edges(self) -> NDArray[np.int64]:
        """For each key, its pixels, and the length of their border with other keys."""
        count, width = len(self.keys), self.pixels.shape[1]
        below = np.flatnonzero(self.pixels[1:] != self.pixels[:-1])
        beside = self.starts[self.starts % width > 0]
        sides = np.concatenate([below, below + width, beside, beside - 1])
        bordering = self.runs[np.searchsorted(self.starts, sides, "right") - 1]
        areas = np.bincount(self.runs, self.lengths, count)
        return np.stack([areas, np.bincount(bordering, minlength=count)], axis=1).astype(np.int64)

    def labelled(self, labels: dict[int, int]) -> Pixels:
        table = np.array([labels[key] for key in self.keys.tolist()], np.uint8)
        return table[self.runs].repeat(self.lengths).reshape(self.pixels.shape)


@dataclass(frozen=True)
class MaskReader:
    options: DataOptions
    colours: tuple[Colour, ...] | None  # what --snap-masks snaps to

    def __call__(self, pair: Pair, size: Size, turn: int) -> StoredMask:
        """`size` is the image's when upright, and `turn` its EXIF orientation."""
        if isinstance(pair.mask, Path):
            with open_image(pair.mask) as image:
                own_turn = orientation(image)
                pixels, table = self._read(image, pair.mask)
                if image.format == "TIFF":  # Pillow has turned it upright
                    pixels = turned(pixels, {6: 8, 8: 6}.get(own_turn, own_turn))
        else:
            pixels, table, own_turn = pair.mask.draw(), None, 1
        if own_turn != turn and not self.options.exif:
            raise InputError(
                f"{pair.image} has EXIF orientation {turn} and its mask {own_turn}, so it is "
                "unclear which way up it was labelled; use --exif upright if it was as viewers "
                "show it, or --exif stored if the labelling tool ignored the tag"
            )
        pixels = turned(pixels, turn if self.options.exif == "stored" else own_turn)
        pixels = np.ascontiguousarray(self._fitted(pixels, size, pair))
        flat = pixels.ravel()
        starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
        values = flat[starts].astype(np.int64)
        if pixels.dtype == np.uint32:  # RGBA bytes
            values = values & 0xFFFFFF | COLOUR | TRANSPARENT * (values >> 24 == 0)
        keys, runs = np.unique(values if table is None else table[values], return_inverse=True)
        if (
            COLOUR in keys
            and keys[-1] & TRANSPARENT
            and np.count_nonzero(keys & TRANSPARENT == 0) > 1
        ):
            raise InputError(
                f"{pair.mask} has both transparent and black pixels, and either may be the "
                "background; save the masks without transparency"
            )
        return StoredMask(pixels, starts, keys, runs)

    def _read(self, image: Image.Image, path: Path) -> tuple[NDArray[np.integer], Keys | None]:
        """The pixels, and a table from them to keys if they need one."""
        if self.options.snap_masks:
            return self._snapped(image, path), None
        if image.format in ("JPEG", "MPO"):
            raise InputError(f"{path} is a JPEG, which blurs class ids; {SNAP_REMEDY}")
        if image.mode in ("RGB", "RGBA", "LA"):
            return _packed(np.asarray(image.convert("RGBA"))), None
        if image.mode == "1":
            return np.asarray(image.convert("L")), np.array([0] + [SET_BIT] * 255)
        if image.mode == "P":
            palette = np.zeros((256, 4), np.uint8)
            stored = np.reshape(image.getpalette() or [], (-1, 3))
            palette[: len(stored), :3], palette[:, 3] = stored, np.arange(256)
            return np.asarray(image), _packed(palette).astype(np.int64) | PALETTE
        if image.mode != "L" and not image.mode.startswith("I"):
            raise InputError(f"{path} has mode {image.mode}; save masks as palette, grey or RGB")
        pixels = np.asarray(image)
        if pixels.min() < 0:
            raise InputError(f"{path} has the value {pixels.min()}; use 255 for unlabelled pixels")
        return pixels, None

    def _snapped(self, image: Image.Image, path: Path) -> NDArray[np.uint32]:
        colours = (*self.colours, VOC_COLOURS[VOID]) if self.colours else (BLACK, WHITE)
        targets = np.array([(*colour, 255) for colour in colours], np.uint8)
        pixels = _packed(np.asarray(image.convert("RGB").convert("RGBA")))
        found, places = np.unique(pixels, return_inverse=True)
        channels = found.view(np.uint8).reshape(-1, 4).astype(np.int32)
        distances = np.stack([np.square(channels - target).sum(axis=1) for target in targets])
        far = (distances.min(axis=0) > 3 * _NEAR**2)[places].reshape(pixels.shape)
        if np.asarray(Image.fromarray(far).convert("L").reduce(_BLUR_WIDTH)).max() == 255:
            raise InputError(
                f"a region of {path} is far from every class colour, so --snap-masks would guess; "
                "give --classes a file with a line name:r,g,b for each class"
            )
        return _packed(targets)[distances.argmin(axis=0)][places].reshape(pixels.shape)

    def _fitted(self, pixels: NDArray[np.integer], size: Size, pair: Pair) -> NDArray[np.integer]:
        own = Size(*pixels.shape)
        if own == size:
            return pixels
        same_shape = abs(own.height * size.width / (own.width * size.height) - 1) < 0.02
        if same_shape and self.options.resize_masks:
            rows, columns = (
                (2 * np.arange(new) + 1) * old // (2 * new)
                for old, new in zip(own, size, strict=True)
            )
            return pixels[rows][:, columns]
        remedy = "export both again"
        if same_shape:
            remedy = "if it shows the same view, use --resize-masks"
        elif own == size[::-1] and self.options.exif:
            remedy = "try the other value of --exif"
        raise InputError(
            f"{pair.image} is {size.spelled_out()} but {pair.mask} is {own}; a mask must have its "
            f"image's size: {remedy}"
        )


def _packed(rgba: NDArray[np.uint8]) -> NDArray[np.uint32]:
    return np.ascontiguousarray(rgba).view("<u4")[..., 0]
