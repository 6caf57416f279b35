"""Reading and writing image files."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from fcnkit.core.errors import InputError
from fcnkit.core.files import PathLike, atomic_write, find_files
from fcnkit.core.images import Levels, Pixels, as_rgb
from fcnkit.core.sizes import Size

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
# With the first two loaded, Pillow need not load all its plug-ins to open either.
_FORMATS = (
    JpegImagePlugin.JpegImageFile.format,
    PngImagePlugin.PngImageFile.format,
    "TIFF",
    "BMP",
    "WEBP",
)
_STRIP_PIXELS = 1 << 22  # converting a larger image whole would hold four copies of it at once

ImageSource = PathLike | bytes | Image.Image
_Array = TypeVar("_Array", bound=NDArray[Any])


def find_images(folder: Path) -> list[Path]:
    return [path for path in find_files(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


@contextmanager
def open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Open an image lazily; whatever goes wrong while decoding it becomes an InputError."""
    name = _name_of(source)
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            # Given a path, Pillow maps an uncompressed TIFF, and scrambles one that is on its side.
            file = io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")  # noqa: SIM115
            with file, Image.open(file, formats=_FORMATS) as image:
                yield image
    except FileNotFoundError as error:
        raise InputError(f"{name} does not exist; check the path") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"cannot read {name}: it is not a {', '.join(_FORMATS)} image; convert or replace it"
        ) from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(
            f"cannot read {name}: {error} If you trust the file, raise PIL.Image.MAX_IMAGE_PIXELS "
            "in your program; otherwise cut it up"
        ) from error
    except (
        OSError,
        ValueError,
        TypeError,
        SyntaxError,
        EOFError,
        OverflowError,
        struct.error,
    ) as error:
        raise InputError(f"cannot read {name}: {error}; replace it with a whole copy") from error


def orientation(image: Image.Image) -> int:
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, struct.error):  # viewers, too, ignore EXIF that they cannot read
        tag = 1
    return tag if tag in range(2, 9) else 1


def upright_size(image: Image.Image) -> Size:
    is_on_its_side = orientation(image) >= 5 and image.format != "TIFF"  # which Pillow turns itself
    return Size(*(image.size if is_on_its_side else image.size[::-1]))


def turned(pixels: _Array, turn: int) -> _Array:
    """A view of stored pixels, upright by their EXIF orientation."""
    down, across = (-1 if turn in flips else 1 for flips in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return (pixels.swapaxes(0, 1) if turn >= 5 else pixels)[::down, ::across]  # type: ignore[return-value]


def read_image(source: ImageSource, value_range: tuple[int, int] | None = None) -> Pixels:
    """Decode to an upright HxWx3 RGB array, without alpha. `value_range` is the spec's."""
    return as_rgb(read_levels(source), value_range, _name_of(source))


def read_levels(source: ImageSource, at_least: int | None = None) -> Levels:
    """Upright HxWx3 or HxW, with 8 or 16 bits as stored. A JPEG may shrink to `at_least` a side."""
    with open_image(source) as image:
        if image.mode in ("I", "F"):
            raise InputError(
                f"{_name_of(source)} has 32-bit pixels, of unknown range; save it with 8 or 16 bits"
            )
        if at_least and image is not source:
            image.draft(None, (at_least, at_least))
        is_16_bit = _has_16_bit_colour(image)
        if image.format == "TIFF" and _is_unusual_tiff(image):
            raise InputError(
                f"{_name_of(source)} is a 16-bit TIFF in separate planes or with white as zero, "
                "which Pillow misreads; save it as PNG, or as an ordinary TIFF"
            )
        if is_16_bit and image is source:
            return read_levels(_whole_file(image))
        if image.format in ("JPEG", "MPO") and image is not source and not _has_end_marker(image):
            raise EOFError("the JPEG has no end")
        pixels = _array_of(image)
        if is_16_bit:
            pixels = pixels.astype(np.uint16) << 8 | _low_bytes(source)
        return turned(pixels, orientation(image))


def _array_of(image: Image.Image) -> Levels:
    image.load()
    width, height = image.size
    if width * height > _STRIP_PIXELS and height > 1:
        rows = max(_STRIP_PIXELS // width, 1)
        first = _array_of(image.crop((0, 0, width, 1)))
        pixels = np.empty((height, *first.shape[1:]), first.dtype)
        for top in range(0, height, rows):
            pixels[top : top + rows] = _array_of(
                image.crop((0, top, width, min(top + rows, height)))
            )
        return pixels
    if image.mode.startswith("I;16"):
        return np.asarray(image).astype(np.uint16, copy=False)
    if image.mode == "P":
        image = image.convert("RGBA")  # Pillow's route for palettes with transparency
    return np.asarray(image if image.mode in ("RGB", "L") else image.convert("RGB"))


def _whole_file(image: Any) -> bytes:
    image.fp.seek(0)
    return image.fp.read()


def _has_end_marker(image: Any) -> bool:
    """An unfinished download may be filled up with zeros, which decode without an error."""
    start = image.fp.tell()
    image.fp.seek(-2, os.SEEK_END)
    is_padded = image.fp.read() == b"\0\0"
    content = _whole_file(image) if is_padded else b""
    image.fp.seek(start)
    # Some cameras pad a whole file, or put more behind its end.
    return not is_padded or content.find(b"\xff\xd9", max(start, 2)) >= 0


def _is_unusual_tiff(image: Any) -> bool:
    tags, names = image.tag_v2, ExifTags.Base
    is_planar = tags.get(names.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    is_inverted = tags.get(names.PhotometricInterpretation) == 0
    return 16 in tags.get(names.BitsPerSample, ()) and (is_planar or is_inverted)


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _has_16_bit_colour(image: Any) -> bool:
    modes = map(_raw_mode, getattr(image, "tile", None) or ())  # none, once it is loaded
    return any(mode.startswith(("RGB;16", "RGBA;16", "RGBX;16")) for mode in modes)


def _low_bytes(source: ImageSource) -> Levels:
    """Pillow keeps the top byte of 16-bit colour; told the wrong byte order, it keeps the other."""
    other = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}
    image: Any
    with open_image(source) as image:
        for place, tile in enumerate(image.tile):
            mode = _raw_mode(tile)[:-1] + other[_raw_mode(tile)[-1]]
            arguments = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
            image.tile[place] = tile._replace(args=arguments)
        return _array_of(image)


def _name_of(source: ImageSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"


def save_image(image: Image.Image, path: PathLike, kind: str = "", **png_settings: Any) -> None:
    """Write atomically, as JPEG if the name says so and otherwise as PNG."""
    with atomic_write(path, kind) as file:
        if Path(path).suffix.lower() in (".jpg", ".jpeg"):
            image.save(file, "JPEG", quality=92)
        else:
            image.save(file, "PNG", compress_level=3, **png_settings)
