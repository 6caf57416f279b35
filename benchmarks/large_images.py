"""Tiles against the whole image on real photos, and the memory that 100 megapixels take."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import TRAINED
from fcnkit import Segmenter
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.images.files import find_images, read_image
from fcnkit.core.sizes import Size
from fcnkit.core.tiling import spans

MODEL, TILE, NEAR = TRAINED / "fcn8s.onnx", 768, 16
SEGMENT_AND_PEAK = """
import sys
from fcnkit import Segmenter
from fcnkit.measure.machine import peak_memory_mb
print(Segmenter(sys.argv[1], "cpu")(sys.argv[2]).mask.shape, f"peak {peak_memory_mb():.0f} MB")
"""


def collage(photos: list[Path], rows: int) -> np.ndarray:
    """So that the seams cross objects of the size that the model knows."""
    cells = np.array([resize_image(read_image(path), Size(375, 500)) for path in photos])
    return np.concatenate([np.concatenate(row, axis=1) for row in np.split(cells, rows)])


def seams(photos: list[Path]) -> None:
    whole, tiled, agreeing = Segmenter(MODEL, "cpu"), Segmenter(MODEL, "cpu", tile=TILE), []
    for first in range(0, 36, 9):
        image = collage(photos[first : first + 9], 3)
        near = np.zeros(image.shape[:2], bool)
        for view in (near, near.T):
            for span in spans(len(view), TILE, whole.spec.margin)[1:]:
                view[span.kept.start - NEAR : span.kept.start + NEAR] = True
        agreeing.append(np.mean((whole(image).mask == tiled(image).mask)[near]))
    print(
        f"margin {whole.spec.margin}: near seams {np.mean(agreeing):.3%} agree, at worst "
        f"{min(agreeing):.3%}"
    )


def hundred_megapixels(photos: list[Path]) -> None:
    exif = Image.Exif()
    exif[0x0112] = 6
    with tempfile.TemporaryDirectory() as folder:
        large = np.tile(collage(photos[:36], 6), (4, 4, 1))[:8660, :11550]
        Image.fromarray(large).save(path := Path(folder, "large.jpg"), exif=exif)
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-Wignore", "-c", SEGMENT_AND_PEAK, MODEL, path], check=True
        )
    print(f"{large[..., 0].size / 1e6:.0f} megapixels in {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of 36 photographs or more")
    found = find_images(parser.parse_args().photos)
    seams(found)
    hundred_megapixels(found)
