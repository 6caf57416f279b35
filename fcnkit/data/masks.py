"""Decoding mask files to class ids."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps

from fcnkit.runtime.errors import InputError
from fcnkit.runtime.images import open_image, orientation
from fcnkit.runtime.voc import VOC_COLOURS, Colour


class StoredMask(NamedTuple):
    values: NDArray[np.integer]
    orientation: int
    palette: list[Colour]  # empty unless the file has one


def read_mask(path: Path) -> StoredMask:
    """Palette indices and grey values as they are; RGB colours through VOC's colour map."""
    with open_image(path) as image:
        if image.format in ("JPEG", "MPO"):
            raise InputError(f"{path} is a JPEG, which blurs class ids; export masks as PNG")
        turned = orientation(image)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode in ("RGB", "RGBA"):
            return StoredMask(_from_colours(np.asarray(image)[..., :3], path), turned, [])
        if image.mode == "1":
            return StoredMask((np.asarray(image) != 0).astype(np.uint8), turned, [])
        if image.mode not in ("P", "L", "I", "I;16", "I;16B"):
            raise InputError(f"{path} has mode {image.mode}; save masks as palette, grey or RGB")
        flat = (image.getpalette() or []) if image.mode == "P" else []
        palette = list(zip(flat[0::3], flat[1::3], flat[2::3], strict=True))
        return StoredMask(np.asarray(image), turned, palette)


def _packed(colours: NDArray[np.uint8]) -> NDArray[np.int32]:
    wide = colours.astype(np.int32)
    return wide[..., 0] << 16 | wide[..., 1] << 8 | wide[..., 2]


def _from_colours(colours: NDArray[np.uint8], path: Path) -> NDArray[np.uint8]:
    known = _packed(np.array(VOC_COLOURS, np.uint8))
    order = np.argsort(known).astype(np.uint8)
    packed = _packed(colours)
    labels = order.take(np.searchsorted(known[order], packed), mode="clip")
    unknown = known.take(labels) != packed
    if unknown.any():
        raise InputError(
            f"{path} has the colour {tuple(colours[unknown][0].tolist())}, which is not in VOC's "
            "colour map; save masks with the class id as each pixel's palette index or grey value"
        )
    return labels
