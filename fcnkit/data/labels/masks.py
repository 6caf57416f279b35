"""Decoding one mask into keys. `class_map.py` then gives each key its class.

Each pixel becomes one key: a grey value as it is, or a colour or palette entry under a flag.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fcnkit.core.errors import InputError
from fcnkit.core.images.arrays import Pixels
from fcnkit.core.images.files import open_image, orientation, turned
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOC_COLOURS, VOID, Colour
from fcnkit.data.files.names import IMAGE, MASK
from fcnkit.data.labels.class_list import BLACK
from fcnkit.data.labels.drawing import Drawing
from fcnkit.data.labels.pair import Layers, Pair
from fcnkit.data.options import DataOptions

COLOUR, TRANSPARENT, PALETTE, SET_BIT = (1 << place for place in range(32, 36))
NO_LABEL = 1 << 36  # of a negative value, NaN, or a shape that marks void
WHITE = (255, 255, 255)
SNAP_REMEDY = (
    "export the masks as PNG with no smoothing, or use --snap-masks, which takes each pixel to the "
    "nearest class, or leaves it unlabelled if that is unclear"
)
_NEAR = 48  # levels, on each channel, from a class colour
_BLUR_WIDTH = 4  # pixels; those that are near no class colour must lie in a narrower band
_FEW_VALUES = 16
_MOST = 0.9  # of a mask's pixels have one of those few
_FLAT = 0.7  # the share of a mask's pixels, at least, that are as their neighbours
_SEEN_PIXELS = 1 << 18  # of a picture that may be a mask

Keys = NDArray[np.int64]
_DRAWN_KEYS = np.append(np.arange(VOID), NO_LABEL)


def colour_of(key: int) -> Colour:
    return key & 255, key >> 8 & 255, key >> 16 & 255


def index_of(key: int) -> int:
    return key >> 24 & 255


@dataclass(frozen=True)
class MaskCounts:
    pair: Pair
    keys: Keys
    areas_and_edges: NDArray[np.int64]  # for each key


@dataclass(frozen=True)
class StoredMask:
    """Held as runs along the rows: there are few, so work on them is cheap."""

    pixels: NDArray[np.integer]  # upright
    starts: NDArray[np.intp]
    keys: Keys  # those that occur, in order
    runs: NDArray[np.intp]  # each run's place in `keys`

    @classmethod
    def of(cls, pixels: NDArray[np.integer], table: Keys | None = None) -> "StoredMask":
        """`table` takes the pixels to keys, if they are none."""
        pixels = np.ascontiguousarray(pixels)
        flat = pixels.ravel()
        starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
        values = flat[starts].astype(np.int64)
        if pixels.dtype == np.uint32:  # RGBA bytes
            values = values & 0xFFFFFF | COLOUR | TRANSPARENT * (values >> 24 == 0)
        keys, runs = np.unique(values if table is None else table[values], return_inverse=True)
        return cls(pixels, starts, keys, runs)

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
        return self.spread(np.array([labels[key] for key in self.keys.tolist()], np.uint8))

    def spread(self, table: NDArray[Any]) -> NDArray[Any]:
        """Each pixel's entry in a table that has one for each key."""
        return table[self.runs].repeat(self.lengths).reshape(self.pixels.shape)


@dataclass(frozen=True)
class MaskReader:
    options: DataOptions
    colours: tuple[Colour, ...] | None  # what --snap-masks snaps to

    def __call__(self, pair: Pair, size: Size, turn: int) -> StoredMask:
        """`size` is the image's when upright, and `turn` its EXIF orientation."""
        if isinstance(pair.mask, Layers):
            return self._combined(pair.mask, pair, size, turn)
        if isinstance(pair.mask, Path):
            with open_image(pair.mask) as image:
                own_turn = orientation(image)
                pixels, table = self._read(image, pair.mask)
                if image.format == "TIFF":  # Pillow has turned it upright
                    pixels = turned(pixels, {6: 8, 8: 6}.get(own_turn, own_turn))
        else:
            is_stored = self.options.exif == "stored"
            pixels = pair.mask.draw(Size(*size[::-1]) if is_stored and turn >= 5 else size)
            table, own_turn = _DRAWN_KEYS, 1
        is_known = isinstance(pair.mask, Drawing) and pair.mask.is_upright
        if own_turn != turn and not (self.options.exif or is_known):
            raise InputError(
                f"{pair.image} has EXIF orientation {turn} and its mask {own_turn}, so it is "
                "unclear which way up it was labelled; use --exif upright if it was as viewers "
                "show it, or --exif stored if the labelling tool ignored the tag"
            )
        pixels = turned(pixels, turn if self.options.exif == "stored" else own_turn)
        mask = StoredMask.of(self._fitted(pixels, size, pair), table)
        is_clear = mask.keys & TRANSPARENT > 0
        if COLOUR in mask.keys and is_clear.any() and np.count_nonzero(~is_clear) > 1:
            raise InputError(
                f"{pair.mask} has both transparent and black pixels, and either may be the "
                "background; save the masks without transparency"
            )
        return mask

    def _combined(self, layers: Layers, pair: Pair, size: Size, turn: int) -> StoredMask:
        """Where they overlap, the smaller region lies on top."""
        result, depths = np.zeros(size, np.int64), np.full(size, np.inf, np.float32)
        for place, path in enumerate(layers.files):
            mask = self(replace(pair, mask=path), size, turn)
            levels = _levels(mask.keys)
            if layers.values:
                keys = np.full(len(levels), _DRAWN_KEYS[layers.values[place]])
                is_drawn = self._region_of_a_class(levels, path)
                areas = np.full(len(levels), mask.lengths[is_drawn[mask.runs]].sum())
            else:
                keys, is_drawn = mask.keys, levels > 0
                areas = np.bincount(mask.runs, mask.lengths)
                if not is_drawn.all():  # the background keeps the key that the files give it
                    result[depths == np.inf] = keys[~is_drawn][0]
            depth = mask.spread(np.where(is_drawn, areas, np.inf).astype(np.float32))
            on_top = (depth <= depths) & (depth < np.inf)
            result[on_top], depths[on_top] = mask.spread(keys)[on_top], depth[on_top]
        return StoredMask.of(result)

    def _region_of_a_class(self, levels: Keys, path: Path) -> NDArray[np.bool_]:
        if len(set(levels.tolist()) - {0}) > 1 and not self.options.snap_masks:
            raise InputError(
                f"{path} is one class's mask, so it must hold only 0 and one other value; if it "
                "was smoothed, use --snap-masks"
            )
        # JPEG leaves specks in a mask that is all black.
        return 2 * levels > max(levels.max(), _NEAR if levels.max() > 1 and len(levels) > 2 else 0)

    def _read(self, image: Image.Image, path: Path) -> tuple[NDArray[np.integer], Keys | None]:
        """The pixels, and a table from them to keys if they need one."""
        if self.options.snap_masks and not self._is_grey(image):
            return self._snapped(image, path), None
        if image.format in ("JPEG", "MPO") and not self.options.snap_masks:
            raise InputError(f"{path} is a JPEG, which blurs class ids; {SNAP_REMEDY}")
        if self.options.snap_masks and image.mode in ("RGB", "P"):
            return np.asarray(image.convert("L")), None
        # A GIF's indices mean nothing, since writers renumber them.
        if image.mode in ("RGB", "RGBA", "LA") or image.format == "GIF":
            return _packed(np.asarray(image.convert("RGBA"))), None
        if image.mode == "1":
            return np.asarray(image.convert("L")), np.array([0] + [SET_BIT] * 255)
        if image.mode == "P":
            palette = np.zeros((256, 4), np.uint8)
            stored = np.reshape(image.getpalette() or [], (-1, 3))
            palette[: len(stored), :3], palette[:, 3] = stored, np.arange(256)
            return np.asarray(image), _packed(palette).astype(np.int64) | PALETTE
        if image.mode not in ("L", "F") and not image.mode.startswith("I"):
            raise InputError(f"{path} has mode {image.mode}; save masks as palette, grey or RGB")
        pixels = np.asarray(image)
        if image.mode in ("F", "I"):
            is_label = pixels >= 0
            whole = np.where(is_label, pixels, 0)
            if not ((whole < COLOUR / 2) & (whole == np.floor(whole))).all():
                raise InputError(f"{path} has values that are no class ids; save whole numbers")
            return np.where(is_label, whole.astype(np.int64), NO_LABEL), None
        return pixels, None

    def _is_grey(self, image: Image.Image) -> bool:
        """Grey levels are snapped later, once the whole data set has shown which are classes."""
        if self.colours:
            return image.mode not in ("RGB", "RGBA", "P") and any(
                len(set(colour)) > 1 for colour in self.colours
            )
        if image.mode not in ("RGB", "P"):
            return image.mode not in ("RGBA", "LA", "CMYK")
        return bool(np.ptp(np.asarray(image.convert("RGB")), axis=2).max() <= _NEAR // 2)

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


def content_of(path: Path) -> str | None:
    """MASK for few values or flat regions, IMAGE for many values and fine detail, or neither."""
    if (rows := _some_rows(path)) is None:
        return None
    flat = np.count_nonzero(rows[:, 1:] == rows[:, :-1]) / rows.size
    usual = _share(rows, _FEW_VALUES)
    if usual == 1 or (flat >= _FLAT and usual >= _MOST):
        return MASK
    # A JPEG mask has many values too, but they lie near a few.
    is_colour = rows.dtype == np.uint32 and (rows & 255 != rows >> 8 & 255).any()
    near = (
        _share(rows & 0xC0C0C0, 4)
        if is_colour
        else _share(np.nan_to_num(rows).astype(np.int64) >> 5 & 7, 2)
    )
    return IMAGE if max(flat, usual) < _FLAT and near < _MOST else None


def is_binary(path: Path) -> bool:
    """Whether it can be the mask of one class, though perhaps a smoothed one."""
    rows = _some_rows(path)
    return rows is not None and not 2 < len(np.unique(rows)) <= _FEW_VALUES


def _some_rows(path: Path) -> NDArray[Any] | None:
    try:
        with open_image(path) as image:
            image.draft(None, (512, 512))
            pixels = np.asarray(image.convert("RGBA") if len(image.getbands()) > 1 else image)
    except InputError:
        return None
    pixels = _packed(pixels) if pixels.ndim == 3 else pixels
    return pixels[:: max(pixels.size // _SEEN_PIXELS, 1)]


def _share(pixels: NDArray[Any], count: int) -> float:
    """Of the pixels that have one of the `count` commonest values."""
    return np.sort(np.unique(pixels, return_counts=True)[1])[-count:].sum() / pixels.size


def _levels(keys: Keys) -> Keys:
    """How far each key is from the background: 0, black or transparent."""
    brightest = np.max([keys >> shift & 255 for shift in (0, 8, 16)], axis=0)
    levels = np.where(keys & (COLOUR | PALETTE), brightest, np.where(keys == SET_BIT, 255, keys))
    if (keys & TRANSPARENT).any():  # then a black shape is drawn too
        return np.where(keys & TRANSPARENT, 0, 255)
    return levels


def _packed(rgba: NDArray[np.uint8]) -> NDArray[np.uint32]:
    return np.ascontiguousarray(rgba).view("<u4")[..., 0]
