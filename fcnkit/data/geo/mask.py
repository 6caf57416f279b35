"""A scene's mask as a GeoTIFF. It is built compressed, in memory, and read back in strips."""

import json
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fcnkit.core.files import atomic_write
from fcnkit.core.images.arrays import Pixels
from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import VOID
from fcnkit.data.geo.scene import Scene, rasterio
from fcnkit.runtime.segmentation import MASK_KIND, PREDICTED

BLOCK = 256
Strips = Iterable[tuple[int, Pixels]]  # each with its first row


class GeoMask:
    def __init__(self, file: Any, counts: list[int]) -> None:
        self.counts = counts  # of the pixels with each value
        self._file = file

    def open(self) -> Any:
        return self._file.open()

    def save(self, path: Path) -> None:
        self._file.seek(0)
        with atomic_write(path, MASK_KIND) as file:
            shutil.copyfileobj(self._file, file)


@contextmanager
def geo_mask(scene: Scene, spec: ModelSpec, strips: Strips, min_area: int) -> Iterator[GeoMask]:
    """It lies exactly on the scene. Void is its no-data value."""
    counts = np.zeros(256, np.int64)
    with rasterio().MemoryFile() as file:
        with file.open(nodata=VOID, **_layout(scene), **_place(scene.dataset)) as dataset:
            dataset.write_colormap(1, dict(enumerate(spec.palette)))
            dataset.update_tags(
                TIFFTAG_IMAGEDESCRIPTION=PREDICTED, CLASSES=json.dumps(spec.classes)
            )
            if min_area > 1 and scene.size != (1, 1):
                strips = _sieved(scene, strips, min_area)
            for top, mask in strips:
                _write(dataset, top, mask)
                counts += Image.fromarray(mask).histogram()
        yield GeoMask(file, counts.tolist())


def _layout(scene: Scene) -> dict[str, Any]:
    return {
        "driver": "GTiff", "height": scene.size.height, "width": scene.size.width, "count": 1,
        "dtype": "uint8", "tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK,
        "compress": "deflate", "zlevel": 1, "bigtiff": "if_safer",
    }  # fmt: skip


def _place(source: Any) -> dict[str, Any]:
    points, their_crs = source.gcps
    if points:
        return {"gcps": points, "crs": their_crs or rasterio().CRS(), "rpcs": source.rpcs}
    transform = None if source.transform.is_identity else source.transform
    return {"transform": transform, "crs": source.crs, "rpcs": source.rpcs}


def _write(dataset: Any, top: int, mask: Pixels) -> None:
    dataset.write(mask[None], window=((top, top + len(mask)), (0, dataset.width)))


def _sieved(scene: Scene, strips: Strips, min_area: int) -> Strips:
    """This alone holds the whole mask in memory, since rasterio's sieve writes only to an array.

    The sieve spares the zeros of a mask band, so void is moved to 0 meanwhile.
    """
    library, shift = rasterio(), np.uint8(256 - VOID)
    with library.MemoryFile() as file, library.open(file.name, "w+", **_layout(scene)) as dataset:
        for top, mask in strips:
            _write(dataset, top, mask + shift)
        band, whole, before = library.band(dataset, 1), np.zeros(scene.size, np.uint8), None
        blocks = [(top, whole[top : top + BLOCK]) for top in range(0, len(whole), BLOCK)]
        while True:  # one pass leaves two specks that are each other's largest neighbour
            library.features.sieve(band, min(min_area, whole.size - 1), whole, band, connectivity=8)
            if before == (before := zlib.crc32(whole.data)):
                break
            for top, block in blocks:
                _write(dataset, top, block)
    whole -= shift
    return blocks
