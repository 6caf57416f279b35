"""Reading and writing image files."""

import io
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from fcnkit.core.errors import InputError
from fcnkit.core.files import PathLike, atomic_write, find_files, missing_file
from fcnkit.core.images.arrays import Levels, Pixels, as_rgb, pick_bands
from fcnkit.core.sizes import Size
from fcnkit.core.spec import Bands, ModelSpec

if TYPE_CHECKING:
    from fcnkit.core.images.tiff import TiffImage

TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", *TIFF_SUFFIXES, ".bmp", ".webp")
# With the first two loaded, Pillow need not load all its plug-ins to open either.
_FORMATS = (
    JpegImagePlugin.JpegImageFile.format,
    PngImagePlugin.PngImageFile.format,
    "TIFF",
    "BMP",
    "WEBP",
    "GIF",
)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # classic, and BigTIFF
_STRIP_PIXELS = 1 << 22  # converting a larger image whole would hold four copies of it at once
_DECODING_ERRORS = (
    OSError, ValueError, TypeError, SyntaxError, EOFError, OverflowError, IndexError, struct.error,
)  # fmt: skip

ImageSource = PathLike | bytes | Image.Image
_Array = TypeVar("_Array", bound=NDArray[Any])


class Header(NamedTuple):
    size: Size  # when upright
    turn: int  # the EXIF orientation


def find_images(folder: Path) -> list[Path]:
    return [path for path in find_files(folder) if path.suffix.lower() in IMAGE_SUFFIXES]


@contextmanager
def open_image(source: PathLike | bytes) -> Iterator[Image.Image]:
    """Open a file lazily with Pillow, as for a mask. A stack or an animation is refused."""
    with _opened(source) as (file, tiff):
        try:
            image = _pillow_image(file, _name_of(source))
        except UnidentifiedImageError:
            if tiff:
                raise InputError(
                    f"{_name_of(source)} is a TIFF whose bands or pixel type cannot be read here; "
                    "save it with one band, or as RGB with 8 bits"
                ) from None
            raise
        with image:
            yield image


def read_header(source: PathLike | bytes) -> Header:
    with _opened(source) as (file, tiff):
        if tiff:
            size, turn = tiff.stored_size, _valid_turn(tiff.orientation)
        else:
            with _pillow_image(file, _name_of(source)) as image:
                size, turn = Size(image.height, image.width), orientation(image)
    return Header(Size(size.width, size.height) if turn >= 5 else size, turn)


def read_image(source: ImageSource, spec: ModelSpec | None = None) -> Pixels:
    """Decode to upright HxWx3 RGB without alpha, by the model's bands and 16-bit range."""
    return as_rgb(read_levels(source, spec.bands if spec else None), spec, _name_of(source))


def read_levels(
    source: ImageSource, bands: Bands | None = None, at_least: int | None = None
) -> Levels:
    """Upright HxWx3 or HxW, with 8 or 16 bits as stored.

    `bands` applies only to a TIFF. A JPEG may shrink to `at_least` pixels a side.
    """
    name = _name_of(source)
    if isinstance(source, Image.Image):
        with _translated_errors(name):
            return _read_pil_image(source, bands)
    with _opened(source) as (file, tiff):
        if tiff and (levels := tiff.read(bands)) is not None:
            return turned(levels, _valid_turn(tiff.orientation))
        with _pillow_image(file, name) as image:
            if at_least:
                image.draft(None, (at_least, at_least))
            if image.format in ("JPEG", "MPO") and not _has_end_marker(image):
                raise EOFError("the JPEG has no end")
            return _decode(image, bands, name)


def is_georeferenced(path: Path) -> bool:
    """A TIFF that says where it lies, in its tags or in a world file. False if it is damaged."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return False
    from fcnkit.core.images.tiff import states_its_place

    try:
        return states_its_place(path) or any(
            path.with_suffix(end).is_file() for end in (".tfw", ".TFW", f"{path.suffix}w", ".wld")
        )
    except ValueError:
        return False


def check_bands_apply(bands: Bands | None, images: Iterable[Path]) -> None:
    if bands and not any(path.suffix.lower() in TIFF_SUFFIXES for path in images):
        raise InputError("--bands chooses bands of TIFF files, and no image is one; drop it")


def orientation(image: Image.Image) -> int:
    try:
        return _valid_turn(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, struct.error):  # viewers, too, ignore EXIF that they cannot read
        return 1


def turned(pixels: _Array, turn: int) -> _Array:
    """A view of stored pixels, upright by their EXIF orientation."""
    down, across = (-1 if turn in flips else 1 for flips in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return (pixels.swapaxes(0, 1) if turn >= 5 else pixels)[::down, ::across]  # type: ignore[return-value]


def _valid_turn(tag: Any) -> int:
    return int(tag) if isinstance(tag, int) and 2 <= tag <= 8 else 1


@contextmanager
def _opened(source: PathLike | bytes) -> Iterator[tuple[IO[bytes], "TiffImage | None"]]:
    """The file and, if it is a TIFF, its image."""
    name = _name_of(source)
    if not isinstance(source, bytes) and not os.path.exists(source):
        raise missing_file(source)
    with (
        _translated_errors(name),
        io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file,
    ):
        seekable = file if file.seekable() else io.BytesIO(file.read())  # a pipe
        is_tiff = seekable.read(4) in _TIFF_SIGNATURES
        yield seekable, _tiff_image(seekable, name) if is_tiff else None


@contextmanager
def _translated_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise InputError(
            f"cannot read {name}: it is not a {', '.join(_FORMATS)} image; convert or replace it"
        ) from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(
            f"cannot read {name}: {error} If you trust the file, raise PIL.Image.MAX_IMAGE_PIXELS "
            "in your program; otherwise cut it up"
        ) from error
    except _DECODING_ERRORS as error:
        raise InputError(f"cannot read {name}: {error}; replace it with a whole copy") from error


def _tiff_image(file: IO[bytes], name: str, page: int | None = None) -> "TiffImage":
    from fcnkit.core.images.tiff import TiffImage  # 50 ms that other formats need not pay

    return TiffImage(file, name, page)


def _pillow_image(file: IO[bytes], name: str) -> Image.Image:
    # Given a path instead, Pillow would map an uncompressed TIFF, and scramble one on its side.
    image: Any = Image.open(file, formats=_FORMATS)
    # The further images in a TIFF or a JPEG may be previews.
    if image.format in ("PNG", "WEBP", "GIF") and image.is_animated:
        raise InputError(
            f"{name} is an animation of {image.n_frames} frames, and one file must be one image; "
            "save each frame as a file"
        )
    return image


def _read_pil_image(image: Any, bands: Bands | None) -> Levels:
    """A caller's image. Until it is loaded, its file holds what Pillow would lose."""
    name = _name_of(image)
    if getattr(image, "tile", None) and image.fp:
        if image.format == "TIFF":
            tiff = _tiff_image(image.fp, name, image.tell())
            if (levels := tiff.read(bands)) is not None:
                return turned(levels, _valid_turn(tiff.orientation))
        if _has_16_bit_channels(image):  # on a copy, since that changes the image
            return _decode(_reopened(image), bands, name)
    return _decode(image, bands, name)


def _decode(image: Image.Image, bands: Bands | None, name: str) -> Levels:
    if image.mode in ("I", "F"):
        raise InputError(f"{name} has 32-bit pixels, of unknown range; save it with 8 or 16 bits")
    levels = _all_16_bits(image) if _has_16_bit_channels(image) else _array_of(image)
    if bands and image.format == "TIFF":
        levels = pick_bands(np.atleast_3d(levels), bands, name)
    return turned(levels, orientation(image))  # Pillow turns a TIFF as it loads, and drops the tag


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


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _has_16_bit_channels(image: Any) -> bool:
    modes = map(_raw_mode, getattr(image, "tile", None) or ())  # none, once it is loaded
    return any(mode.startswith(("RGB;16", "RGBA;16", "LA;16")) for mode in modes)


def _reopened(image: Any) -> Any:
    copy = Image.open(io.BytesIO(_whole_file(image)), formats=_FORMATS)
    copy.seek(image.tell())
    return copy


def _all_16_bits(image: Any) -> Levels:
    """Of 16-bit channels Pillow keeps the top byte; told the wrong byte order, the other."""
    if _raw_mode(image.tile[0]) == "LA;16B":  # these four bytes a pixel fit in RGBA as they are
        image.tile = [tile._replace(args="RGBA") for tile in image.tile]
        return np.asarray(image).view(">u2")[..., 0].astype(np.uint16)
    other = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}
    low = _reopened(image)
    for place, tile in enumerate(low.tile):
        mode = _raw_mode(tile)[:-1] + other[_raw_mode(tile)[-1]]
        arguments = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
        low.tile[place] = tile._replace(args=arguments)
    return _array_of(image).astype(np.uint16) << 8 | _array_of(low)


def _name_of(source: ImageSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"


def save_image(image: Image.Image, path: PathLike, kind: str = "", **png_settings: Any) -> None:
    """Write atomically, as JPEG if the name says so and otherwise as PNG."""
    with atomic_write(path, kind) as file:
        if Path(path).suffix.lower() in (".jpg", ".jpeg"):
            image.save(file, "JPEG", quality=92)
        else:
            image.save(file, "PNG", compress_level=3, **png_settings)
