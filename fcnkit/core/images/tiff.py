"""TIFF, through tifffile: Pillow misreads or refuses most files from satellites and microscopes.

Pillow still decodes those whose colours need converting, such as palette and CMYK. It also decodes
plain photos in LZW or JPEG where tifffile's large `imagecodecs` package is not installed.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffFile

from fcnkit.core.errors import FcnkitError, InputError, install_command
from fcnkit.core.images.arrays import Levels, pick_bands
from fcnkit.core.sizes import Size
from fcnkit.core.spec import Bands

_COLOUR_BANDS = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}
_PILLOW_CODECS = (COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.JPEG, COMPRESSION.ZSTD)
_ORIENTATION = 274
_GDAL_NODATA = 42113
_PLACE_TAGS = (33550, 33922, 34264, 34735, 50844)  # GeoTIFF's, and a satellite camera's model
_GEO_TAGS = (*_PLACE_TAGS, 42112, _GDAL_NODATA)  # with GDAL's own
_UNSPECIFIED = (0,)  # an extra sample that is not alpha
_MAX_BANDS_AT_THE_LIMIT = 4  # an image with more must have fewer pixels

# It logs what it finds odd in a file, which Python would print beside our own error.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class TiffImage:
    """The one image in a file. `page` chooses one in a stack, which is otherwise refused."""

    def __init__(self, file: IO[bytes], name: str, page: int | None = None) -> None:
        self._name = name
        self._page: Any
        with _damage_as_value_error():
            self._file = TiffFile(file, name="image.tif", offset=0)
            self._page = self._file.pages.get(page or 0).aspage()
            if page is None:
                self._refuse_a_stack()
            self.stored_size = Size(int(self._page.imagelength), int(self._page.imagewidth))
            self.orientation = self._page.tags.valueof(_ORIENTATION, 1)
            self._check_size()

    def read(self, bands: Bands | None) -> Levels | None:
        """HxW or HxWx3 as stored, or None to leave the decoding to Pillow."""
        page = self._page
        with _damage_as_value_error():
            if page.photometric not in _COLOUR_BANDS or page.bitspersample in (1, 2, 4):
                return None
            if page.dtype is None or page.dtype.kind not in "ui" or page.dtype.itemsize > 2:
                raise unknown_range(self._name, page.dtype)
            # tifffile cannot decode the separate planes of RGB as JPEG.
            is_jpeg = page.compression == COMPRESSION.JPEG
            if (is_jpeg or self._lacks_codec()) and self._is_plain_photo():
                has_alpha = page.samplesperpixel in (2, 4)
                if not (bands and has_alpha):
                    return None
            if self._lacks_codec():
                raise InputError(
                    f"{self._name} is a TIFF whose compression needs the imagecodecs package; "
                    f"run {install_command('tiff')}"
                )
            self._check_whole()
            # The axes are: separate bands, depth, rows, columns, interleaved bands.
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
            levels = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
            levels = pick_bands(levels, bands, self._name) if bands else self._colours(levels)
            return self._from_black(levels)

    def _refuse_a_stack(self) -> None:
        """Overviews, thumbnails and GDAL's masks are pages too, but not further images."""
        pages: Any = self._file.pages
        count = sum(not (page.is_reduced or page.is_mask) for page in pages)
        # Above 4 GB, ImageJ lists only the first page.
        listed = (self._file.imagej_metadata or {}).get("images", 1)
        count = max(count, listed, self._page.imagedepth)
        if count > 1:
            raise InputError(
                f"{self._name} is a TIFF stack of {count} pages, and one file must be one image; "
                "save each page as a file or, if the pages are channels, merge them into one page"
            )
        if self._page.is_reduced:
            raise InputError(
                f"{self._name} begins with a preview, as a camera's raw file does; "
                "export it as an ordinary TIFF"
            )

    def _check_size(self) -> None:
        """Pillow's limit, which it enforces at twice its setting."""
        limit = 2 * (Image.MAX_IMAGE_PIXELS or math.inf)
        values = max(self._page.size, math.prod(self._page.chunks))
        if math.prod(self.stored_size) > limit or values > _MAX_BANDS_AT_THE_LIMIT * limit:
            raise Image.DecompressionBombError(
                f"it holds {values:,} values, which is past the limit of {limit:,} pixels."
            )
        if not values:
            raise ValueError("it has no pixels")

    def _check_whole(self) -> None:
        """tifffile fills missing strips with zeros."""
        offsets, lengths = self._page.dataoffsets, self._page.databytecounts
        end = max(offset + length for offset, length in zip(offsets, lengths, strict=True))
        if end > self._file.filehandle.size or len(offsets) < math.prod(self._page.chunked):
            raise EOFError("the TIFF is cut short")

    def _lacks_codec(self) -> bool:
        page = self._page
        if page.compression not in TIFF.DECOMPRESSORS:
            return True
        if page.bitspersample in (8, 16):
            return False
        try:  # for packed 10- or 12-bit values
            import imagecodecs  # noqa: F401
        except ImportError:
            return True
        return False

    def _is_plain_photo(self) -> bool:
        page = self._page
        extra_bands = page.samplesperpixel - _COLOUR_BANDS[page.photometric]
        is_opaque_or_alpha = extra_bands == 0 or (
            extra_bands == 1 and page.bitspersample == 8 and self._declares_alpha()
        )
        is_interleaved = page.planarconfig == PLANARCONFIG.CONTIG or page.samplesperpixel == 1
        return (
            is_opaque_or_alpha
            and page.compression in _PILLOW_CODECS
            and page.dtype.kind == "u"
            and page.photometric != PHOTOMETRIC.MINISWHITE
            and (is_interleaved or (page.bitspersample == 8 and extra_bands == 0))
            and (page.bitspersample == 8 or not page.nodata)
        )

    def _declares_alpha(self) -> bool:
        """GDAL calls any fourth band of bytes alpha unless told not to, so its word is no proof."""
        tags = self._page.tags
        is_from_gdal = any(tag in tags for tag in _GEO_TAGS)
        return self._page.extrasamples not in ((), _UNSPECIFIED) and not is_from_gdal

    def _colours(self, levels: Levels) -> Levels:
        """One grey band or three colours, without alpha. No other band is ever dropped."""
        count, extra = levels.shape[2], self._page.extrasamples
        if count in (2, 4) and extra[-1:] != _UNSPECIFIED:
            if self._declares_alpha() or looks_like_alpha(levels[..., -1]):
                count -= 1
        elif count == 3 and any(extra):  # grey with two masks
            count = 0
        if count not in (1, 3):
            raise too_many_bands(self._name, levels.shape[2])
        return levels[..., 0] if count == 1 else levels[..., :3]

    def _from_black(self, levels: Levels) -> Levels:
        """Unsigned values in which 0 is black, as are the pixels with no data."""
        page = self._page
        levels = without_sign(levels, page.nodata, self._name)
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            return levels.dtype.type((1 << page.bitspersample) - 1) - levels
        return levels


def states_its_place(path: Path) -> bool:
    with _damage_as_value_error(), TiffFile(path) as file:
        return any(tag in file.pages.first.tags for tag in _PLACE_TAGS)


def without_sign(levels: Levels, nodata: float | None, name: str) -> Levels:
    """Unsigned, and black where there is no data. Bytes stay as they are."""
    if nodata and levels.dtype != np.uint8:
        levels = np.where(levels == nodata, 0, levels).astype(levels.dtype, copy=False)
    if levels.dtype.kind != "i":
        return levels
    if levels.min() < 0:
        raise InputError(
            f"{name} has negative values, down to {levels.min()}; "
            "save it with unsigned pixels of 8 or 16 bits"
        )
    return levels.astype(f"u{levels.itemsize}")


def unknown_range(name: str, dtype: object) -> InputError:
    return InputError(
        f"{name} has {dtype} pixels, whose range is unknown; save it with 8 or 16 bits"
    )


def too_many_bands(name: str, count: int) -> InputError:
    return InputError(
        f"{name} has {count} bands, and a model takes three; choose them with "
        f"--bands (bands= in Python), such as --bands {'1,2,3' if count > 2 else '1,1,1'}"
    )


def looks_like_alpha(band: Levels) -> bool:
    """Most of the pixels that alpha shows are fully opaque; infrared varies like a photo."""
    return bool(2 * np.count_nonzero(band == band.max()) >= np.count_nonzero(band))


@contextmanager
def _damage_as_value_error() -> Iterator[None]:
    """On a damaged file, tifffile and its codecs raise errors of almost any type."""
    try:
        yield
    except (FcnkitError, MemoryError, Image.DecompressionBombError):
        raise
    except Exception as error:
        raise ValueError(f"it is a damaged TIFF ({error})") from error
