"""Reading a GeoTIFF of any size, some rows at a time."""

import itertools
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.errors import InputError, require
from fcnkit.core.images.arrays import Levels, Pixels, check_bands
from fcnkit.core.images.bit_depth import check_fits, in_8_bits
from fcnkit.core.images.resize import is_averaged
from fcnkit.core.images.tiff import looks_like_alpha, too_many_bands, unknown_range, without_sign
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec

MAX_SIDE = 1 << 18  # a strip is as wide as the scene
_CACHE_BYTES = 64 << 20  # GDAL's own would take a twentieth of the machine's memory
_SAMPLE_SIDE = 64
_SAMPLES_A_SIDE = 8

Valid = NDArray[np.bool_]


def rasterio() -> Any:
    for module in ("rasterio", "rasterio.features", "rasterio.warp"):
        require(module, extra="geo", purpose="A georeferenced TIFF")
    return sys.modules["rasterio"]


@contextmanager
def open_scene(path: Path, spec: ModelSpec) -> Iterator["Scene"]:
    library = rasterio()
    errors = (library.errors.RasterioError, library.errors.CRSError, library._err.CPLE_BaseError)
    try:
        with library.Env(GDAL_CACHEMAX=_CACHE_BYTES), warnings.catch_warnings():
            # Control points, with no transform, are a place too.
            warnings.simplefilter("ignore", library.errors.NotGeoreferencedWarning)
            with library.open(path.absolute(), driver="GTiff") as dataset:
                yield Scene(dataset, str(path), spec)
    except errors as error:
        raise InputError(
            f"cannot read or place {path}: {error.__cause__ or error}; check it with gdalinfo"
        ) from error


class Scene:
    """Bands and 16-bit values are taken as from any TIFF."""

    def __init__(self, dataset: Any, name: str, spec: ModelSpec) -> None:
        self.dataset, self.name, self._spec = dataset, name, spec
        self.size = Size(dataset.height, dataset.width)
        if max(self.size) > MAX_SIDE:
            raise InputError(
                f"{name} is {self.size}, and {MAX_SIDE:,} a side is the most; cut it up"
            )
        if dataset.subdatasets:
            raise InputError(f"{name} is a TIFF stack; save each page as a file")
        if dataset.dtypes[0] not in ("uint8", "int8", "uint16", "int16"):
            raise unknown_range(name, dataset.dtypes[0])
        kinds, count = [each.name for each in dataset.colorinterp], dataset.count
        self._alpha = kinds[-1] == "alpha" and looks_like_alpha(self._sample([count]))
        self._has_mask = [flag.name for flag in dataset.mask_flag_enums[0]] == ["per_dataset"]
        self.has_void = self._alpha or self._has_mask or dataset.nodata is not None
        check_bands(spec.bands or (1,), count, name)
        if not spec.bands and count - self._alpha not in (1, 3):
            raise too_many_bands(name, count)
        self._bands = list(spec.bands or range(1, count - self._alpha + 1))
        self._palette = None
        if kinds[0] == "palette":
            colours = dataset.colormap(1)
            self._palette = np.array([colours[entry] for entry in sorted(colours)], np.uint8)
        elif (sample := self._unsigned(self._sample(self._bands))).itemsize == 2:
            check_fits(np.moveaxis(sample, 0, 2), spec, name)  # a strip alone may be all sea

    def read(self, top: float, bottom: float, size: Size | None = None) -> tuple[Pixels, Valid]:
        """These rows as RGB, resized to `size`, and which pixels are not void."""
        size = size or Size(int(bottom - top), self.size.width)
        place = {"window": rasterio().windows.Window(0, top, self.size.width, bottom - top)}
        method = "average" if is_averaged(self.size.width, size.width, None) else "bilinear"
        blend = rasterio().enums.Resampling[method if self._palette is None else "nearest"]
        shape = (len(self._bands), *size)
        levels = self.dataset.read(self._bands, out_shape=shape, resampling=blend, **place)
        valid = np.ones(size, bool)
        if (nodata := self.dataset.nodata) is not None:
            valid[:] = False
            for band in levels:  # a dark pixel may have that value in some bands
                valid |= band != nodata
        if self._alpha:
            valid &= self.dataset.read(self.dataset.count, out_shape=size, **place) > 0
        if self._has_mask:
            valid &= self.dataset.read_masks(1, out_shape=size, **place) > 0
        if self._palette is not None:
            return self._palette[:, :3].take(levels[0], axis=0, mode="clip"), valid
        levels = self._unsigned(levels)
        if levels.itemsize == 2:
            levels = in_8_bits(levels, self._spec)
        return np.broadcast_to(np.moveaxis(levels, 0, 2), (*size, 3)), valid

    def _unsigned(self, levels: Levels) -> Levels:
        return without_sign(levels, self.dataset.nodata, self.name)

    def _sample(self, bands: list[int]) -> Levels:
        """Bands by rows by columns, from patches all over the scene."""
        axes = []
        for side in self.size:
            step = max(side // _SAMPLES_A_SIDE, _SAMPLE_SIDE)
            axes.append([(at, min(at + _SAMPLE_SIDE, side)) for at in range(0, side, step)])
        patches = (self.dataset.read(bands, window=each) for each in itertools.product(*axes))
        return np.block([list(itertools.islice(patches, len(axes[1]))) for _ in axes[0]])
