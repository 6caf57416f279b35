"""Turning arrays into uint8 RGB, and fitting those to a network."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fcnkit.core.errors import InputError
from fcnkit.core.images.bit_depth import to_8_bits
from fcnkit.core.images.resize import Both, in_turn, resize_into
from fcnkit.core.sizes import Size
from fcnkit.core.spec import Bands, ModelSpec
from fcnkit.core.voc import Colour

Pixels = NDArray[np.uint8]
Levels = NDArray[Any]  # uint8 or uint16
Floats = NDArray[np.float32]


def check_layout(shape: Sequence[int], dtype: Any) -> None:
    """Refuse an array that is not uint8 HxWx3 or HxW, saying how to convert it."""
    if dtype != np.uint8:
        raise InputError(
            f"the image's type is {dtype}; it must be uint8, 0 to 255. "
            "For floats from 0 to 1, use (image * 255).round().astype('uint8')"
        )
    if 0 in shape or not (len(shape) == 2 or (len(shape) == 3 and shape[2] == 3)):
        remedy = "pass one image that is not empty"
        if len(shape) == 3 and shape[0] in (1, 3):
            remedy = "if channels come first, use image.transpose(1, 2, 0)"
        elif len(shape) == 3 and shape[2] in (1, 4):
            remedy = "use image[..., :3]" if shape[2] == 4 else "use image[..., 0]"
        raise InputError(f"the image's shape is {tuple(shape)}; it must be HxWx3 or HxW: {remedy}")


def as_rgb(levels: Levels, spec: ModelSpec | None, name: str = "the image") -> Pixels:
    """HxWx3 bytes, by the model's bands and 16-bit range. Grey is a view."""
    if spec and spec.bands and levels.ndim == 3 and levels.shape[2] > 3:
        levels = pick_bands(levels, spec.bands, name)
    is_16_bit = levels.dtype.kind == "u" and levels.itemsize == 2
    check_layout(levels.shape, np.uint8 if is_16_bit else levels.dtype)
    if is_16_bit:
        levels = to_8_bits(levels, spec, name)
    return levels if levels.ndim == 3 else np.broadcast_to(levels[..., None], (*levels.shape, 3))


def pick_bands(levels: Levels, bands: Bands, name: str) -> Levels:
    """HxWxN to HxWx3. Bands count from 1, as in GDAL."""
    check_bands(bands, levels.shape[2], name)
    return np.stack([levels[..., band - 1] for band in bands], axis=2)


def check_bands(bands: Bands, count: int, name: str) -> None:
    if max(bands) > count:
        raise InputError(
            f"{name} has no band {max(bands)}, only {count} in all, and the chosen "
            f"bands are {','.join(map(str, bands))}; choose others with --bands (bands= in Python)"
        )


def pad_into(target: Pixels, images: Pixels, colour: Colour) -> None:
    """Copy NxHxWx3 images into a larger array, and fill the rest with a colour."""
    size = Size(*images.shape[1:3])
    target[:, : size.height, : size.width] = images
    _fill_around(target, size, colour)


def _fill_around(target: Pixels, size: Size, colour: Colour) -> None:
    height, width = size
    if target.shape[1:3] != size:
        row = np.tile(np.array(colour, np.uint8), (target.shape[2], 1))  # pixel by pixel is slow
        target[:, :height, width:], target[:, height:] = row[width:], row


def pad(images: Pixels, colour: Colour) -> Pixels:
    """NxHxWx3 images on the 32-pixel grid, contiguous."""
    size = Size(*images.shape[1:3])
    if size.padded() == size:
        return np.ascontiguousarray(images)
    padded = np.empty((len(images), *size.padded(), 3), np.uint8)
    pad_into(padded, images, colour)
    return padded


def with_edges(planes: NDArray[Any]) -> NDArray[Any]:
    """The outer rows and columns repeated once, in a third of the time that `np.pad` takes."""
    *others, height, width = planes.shape
    grid = np.empty((*others, height + 2, width + 2), planes.dtype)
    grid[..., 1:-1, 1:-1] = planes
    grid[..., 1:-1, 0], grid[..., 1:-1, -1] = planes[..., 0], planes[..., -1]
    grid[..., 0, :], grid[..., -1, :] = grid[..., 1, :], grid[..., -2, :]
    return grid


def own_rgb(images: Pixels, bgr: bool = False) -> Pixels:
    """A packed copy. Channel by channel is far faster for flipped, grey or turned views."""
    if not bgr and images.strides[-2:] == (3, 1):
        return images.copy()
    packed = np.empty(images.shape, np.uint8)
    for channel in range(3):
        packed[..., channel] = images[..., 2 - channel if bgr else channel]
    return packed


def normalisation(spec: ModelSpec) -> tuple[Floats, Floats]:
    """Per-channel offset and scale, shaped for NCHW: the network takes (byte - offset) * scale."""
    mean, std = np.reshape(spec.mean, (1, 3, 1, 1)), np.reshape(spec.std, (1, 3, 1, 1))
    return (mean * 255).astype(np.float32), (1 / (std * 255)).astype(np.float32)


def normalise(images: Pixels, spec: ModelSpec) -> Floats:
    """NxHxWx3 bytes to the float NCHW input of a raw graph."""
    offset, scale = normalisation(spec)
    images = images[..., ::-1] if spec.channels == "bgr" else images
    floats = np.ascontiguousarray(images.transpose(0, 3, 1, 2), dtype=np.float32)
    floats -= offset
    floats *= scale
    return floats


def resize_image(image: Pixels, size: Size, resample: str | None = None) -> Pixels:
    if size == image.shape[:2]:
        return image
    resized = np.empty((*size, 3), np.uint8)
    resize_into(resized, image if image.flags.c_contiguous else own_rgb(image), resample)
    return resized


def resize_and_pad(
    image: Pixels, size: Size, spec: ModelSpec, bgr: bool, both: Both = in_turn
) -> Pixels:
    """A contiguous HxWx3 image as the network's RGB input, a batch of one."""
    padded = np.empty((1, *size.padded(), 3), np.uint8)
    resize_into(padded[0, : size.height, : size.width], image, spec.resample, bgr=bgr, both=both)
    _fill_around(padded, size, spec.padding)
    return padded


def resize_mask(mask: Pixels, size: Size) -> Pixels:
    """Nearest-neighbour, so that no new class id appears."""
    if size == mask.shape:
        return mask
    return np.array(Image.fromarray(mask).resize(size[::-1], Image.Resampling.NEAREST))
