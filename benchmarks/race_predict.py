"""`fcnkit predict` as a whole command: from a cold start, and on a folder of JPEGs."""

import argparse
import compileall
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import fcnkit
from benchmarks import TRAINED
from fcnkit.core.images.files import find_images
from fcnkit.measure.latency import race

FOLDER_IMAGES = 100
STOCK = """
import sys, numpy as np, onnxruntime
from PIL import Image
image = np.asarray(Image.open(sys.argv[2]).convert("RGB"))
height, width, _ = image.shape
batch = ((image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype("float32")
batch = np.pad(batch, ((0, -height % 32), (0, -width % 32), (0, 0)))
session = onnxruntime.InferenceSession(sys.argv[1])
scores = session.run(None, {"image": batch.transpose(2, 0, 1)[None]})
Image.fromarray(scores[0][0].argmax(0)[:height, :width].astype("uint8")).save(sys.argv[3])
"""
STREAM = """
import sys, pathlib
from fcnkit import Segmenter
for result in Segmenter(sys.argv[1], "cpu").stream(sorted(pathlib.Path(sys.argv[2]).iterdir())):
    result.mask
"""


def python(*arguments: object) -> partial[object]:
    command = [sys.executable, *map(str, arguments)]
    return partial(subprocess.run, command, check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs")
    photos = find_images(parser.parse_args().photos)[:FOLDER_IMAGES]
    compileall.compile_dir(Path(fcnkit.__file__).parent, quiet=1)  # as pip does on installing
    with tempfile.TemporaryDirectory() as scratch:
        folder, out = Path(scratch, "photos"), Path(scratch, "masks")
        folder.mkdir()
        for photo in photos:
            shutil.copy(photo, folder)
        for precision in ("fp32", "int8"):
            files = TRAINED / "race/fcn8s"  # made by race_cpu
            ours, stock = files / f"fcnkit-{precision}.onnx", files / f"{precision}-stock.onnx"
            predict = partial(python, "-m", "fcnkit", "predict", ours, "-o", out)
            cold = {
                "stock": python("-c", STOCK, stock, photos[0], Path(scratch, "a.png")),
                "predict": predict(photos[0]),
            }
            many = {"stream": python("-c", STREAM, ours, folder), "predict": predict(folder)}
            for title, calls, rounds in (
                ("one image", cold, 7),
                (f"{len(photos)} images", many, 2),
            ):
                rival, mine = race(calls, rounds, turn_seconds=0, warm_up=0).items()
                print(
                    f"{precision}, {title}: {rival[0]} {rival[1].p50_ms:.0f} ms, predict "
                    f"{mine[1].p50_ms:.0f} ms, {mine[1].p50_ms / rival[1].p50_ms:.2f} times as long"
                )


if __name__ == "__main__":
    main()
