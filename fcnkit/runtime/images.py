"""Turning what users have into uint8 RGB arrays, and fitting those to a network."""

import io
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngInfo

from fcnkit.runtime.errors import InputError
from fcnkit.runtime.files import PathLike, atomic_write
from fcnkit.runtime.sizes import Size
from fcnkit.runtime.spec import ModelSpec

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")


def find_images(folder: Path) -> list[Path]:
    """Every image file below a folder, sorted, without hidden files and folders."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )


@contextmanager
def open_image(source: PathLike | bytes | Image.Image) -> Iterator[Image.Image]:
    """Open an image lazily; whatever goes wrong while decoding it becomes an InputError."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            with Image.open(file, formats=_FORMATS) as image:
                yield image
    except FileNotFoundError as error:
        raise InputError(f"{name} does not exist; check the path") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"cannot read {name}: it is not a {', '.join(_FORMATS)} image; convert or replace it"
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(f"cannot read {name}: {error} Shrink it or cut it up first") from error
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        raise InputError(f"cannot read {name}: {error}; replace it with a whole copy") from error


def orientation(image: Image.Image) -> int:
    tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    return tag if tag in range(2, 9) else 1


def upright_size(image: Image.Image) -> Size:
    return Size(*(image.size if orientation(image) >= 5 else image.size[::-1]))


def read_image(source: PathLike | bytes | Image.Image) -> Pixels:
    """Decode to an upright HxWx3 RGB array. Alpha is dropped; 16-bit values keep their top byte."""
    with open_image(source) as image:
        if image is source:
            image = ImageOps.exif_transpose(image)
        else:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):
            return as_three_channels((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode in ("I", "F"):
            name = source if isinstance(source, str | os.PathLike) else "the image"
            raise InputError(f"{name} has 32-bit pixels, of unknown range; save it with 8 bits")
        if image.mode == "P":
            image = image.convert("RGBA")  # Pillow's route for palettes with transparency
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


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


def as_three_channels(array: Pixels) -> Pixels:
    check_layout(array.shape, array.dtype)
    return array if array.ndim == 3 else np.stack([array] * 3, axis=-1)


def pad_into(target: Pixels, images: Pixels) -> None:
    """Copy NxHxWx3 images into a larger array, repeating the last column and row to fill it."""
    height, width = images.shape[1:3]
    target[:, :height, :width] = images
    if target.shape[2] > width:
        target[:, :height, width:] = images[:, :, -1:].repeat(target.shape[2] - width, axis=2)
    if target.shape[1] > height:
        target[:, height:] = target[:, height - 1 : height]


def pad(images: Pixels) -> Pixels:
    """NxHxWx3 images on the 32-pixel grid, contiguous."""
    size = Size(*images.shape[1:3])
    if size.padded() == size:
        return np.ascontiguousarray(images)
    padded = np.empty((len(images), *size.padded(), 3), np.uint8)
    pad_into(padded, images)
    return padded


def swap_red_and_blue(images: Pixels) -> Pixels:
    """A contiguous copy; channel by channel is several times faster than copying a flipped view."""
    swapped = np.empty(images.shape, np.uint8)
    for channel in range(3):
        swapped[..., channel] = images[..., 2 - channel]
    return swapped


def normalisation(spec: ModelSpec) -> tuple[Floats, Floats]:
    """Per-channel offset and scale, shaped for NCHW: the network takes (byte - offset) * scale."""
    mean, std = np.reshape(spec.mean, (1, 3, 1, 1)), np.reshape(spec.std, (1, 3, 1, 1))
    return (mean * 255).astype(np.float32), (1 / (std * 255)).astype(np.float32)


def normalise(images: Pixels, spec: ModelSpec) -> Floats:
    """NxHxWx3 bytes to the float NCHW input of a raw graph."""
    offset, scale = normalisation(spec)
    floats = np.ascontiguousarray(images.transpose(0, 3, 1, 2), dtype=np.float32)
    floats -= offset
    floats *= scale
    return floats


def resize_image(image: Pixels, size: Size) -> Pixels:
    if size == image.shape[:2]:
        return image
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR))


def resize_mask(mask: Pixels, size: Size) -> Pixels:
    """Nearest-neighbour, so that no new class id appears."""
    if size == mask.shape:
        return mask
    return np.array(Image.fromarray(mask).resize(size[::-1], Image.Resampling.NEAREST))


def save_image(image: Image.Image, path: PathLike, notes: PngInfo | None = None) -> None:
    """Write atomically, as JPEG if the name says so and otherwise as PNG."""
    with atomic_write(path) as file:
        if Path(path).suffix.lower() in (".jpg", ".jpeg"):
            image.save(file, "JPEG", quality=92)
        else:
            image.save(file, "PNG", compress_level=3, pnginfo=notes)
