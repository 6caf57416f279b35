"""`predict` on a large GeoTIFF: peak memory, the engine's share of the CPU time, and placement.

The scene repeats one photograph, is deflated, and has a void corner. One thread runs the model.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import rasterio
from rasterio.transform import from_origin

from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import Size
from fcnkit.runtime.engines.base import Engine, EngineOptions
from fcnkit.workflows.predict.run import predict

ROWS = 256


def void_in(window, width):
    (top, bottom), _ = window
    return np.arange(width) < (width // 4 - np.arange(top, bottom))[:, None]


def windows(height, width):
    return [((top, min(top + ROWS, height)), (0, width)) for top in range(0, height, ROWS)]


def write_scene(path, photo, height, width):
    place = {"crs": "EPSG:32633", "transform": from_origin(500_000, 5_000_000, 0.3, 0.3)}
    form = {"count": 3, "dtype": "uint8", "tiled": True, "compress": "deflate", "zlevel": 1}
    wide = np.moveaxis(photo.clip(1), 2, 0).take(np.arange(width), axis=2, mode="wrap")
    with rasterio.open(path, "w", "GTiff", width, height, nodata=0, **place, **form) as file:
        for window in windows(height, width):
            rows = wide.take(np.arange(*window[0]), axis=1, mode="wrap")
            file.write(rows * ~void_in(window, width), window=window)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--size", default="20000x20000")
    parser.add_argument("--tile", type=int, default=1408)
    arguments, in_engine, start = parser.parse_args(), [], Engine.start
    size = Size(*map(int, arguments.size.split("x")))

    def timed_start(*given, **named):
        before = time.process_time()
        run = start(*given, **named)
        in_engine.append(time.process_time() - before)
        return run

    with tempfile.TemporaryDirectory() as folder, rasterio.Env(GDAL_CACHEMAX=64 << 20):
        scene, out = Path(folder, "scene.tif"), Path(folder, "out")
        write_scene(scene, read_image(arguments.photo), *size)
        began = time.process_time()
        with patch.object(Engine, "start", timed_start):
            options = EngineOptions(threads=1)
            predict(arguments.model, [scene], out, "cpu", options, tile=arguments.tile)
        total = time.process_time() - began
        with rasterio.open(scene) as theirs, rasterio.open(out / scene.name) as ours:
            assert (ours.crs, ours.transform, ours.shape) == (theirs.crs, theirs.transform, size)
            for window in windows(*size):
                is_void = ours.read(1, window=window) == ours.nodata
                assert np.array_equal(is_void, void_in(window, size.width))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(
        f"{size}: {total:.1f} s, {sum(in_engine):.1f} s of it in the engine "
        f"({sum(in_engine) / total:.0%} of its rate); peak {peak:.0f} MB; it lies on the scene"
    )
