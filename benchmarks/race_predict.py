"""`fcnkit predict` as a whole command: from a cold start, and on a folder of JPEGs."""

import argparse
import compileall
import itertools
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

FOLDER_IMAGES = 150  # so many that `predict` takes the engine that `Segmenter` does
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
for result in Segmenter(sys.argv[1]).stream(sorted(pathlib.Path(sys.argv[2]).iterdir())):
    result.mask
"""


def python(*arguments: object) -> partial[object]:
    command = [sys.executable, *map(str, arguments)]
    return partial(subprocess.run, command, check=True, capture_output=True)


def report(title: str, calls: dict[str, partial[object]], rounds: int) -> None:
    """Each call's time, and how many times as long as the first's it is."""
    times = race(calls, rounds, turn_seconds=0, warm_up=0)
    first = next(iter(times.values())).p50_ms
    cells = (f"{name} {it.p50_ms:.0f} ms ({it.p50_ms / first:.2f})" for name, it in times.items())
    print(f"{title}: {', '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs")
    parser.add_argument("--models", nargs="+", default=["dinov2", "mobilenetv3", "fcn8s"])
    parser.add_argument("--images", type=int, default=FOLDER_IMAGES, help="in the folder, or 0")
    parser.add_argument("--rounds", type=int, default=7, help="of cold starts")
    given = parser.parse_args()
    photos = find_images(given.photos)
    compileall.compile_dir(Path(fcnkit.__file__).parent, quiet=1)  # as pip does on installing
    with tempfile.TemporaryDirectory() as scratch:
        folder, out = Path(scratch, "photos"), Path(scratch, "masks")
        folder.mkdir()
        for photo in photos[: given.images]:
            shutil.copy(photo, folder)
        for model, precision in itertools.product(given.models, ("fp32", "int8")):
            files = TRAINED / "race" / model  # made by race_cpu
            ours, stock = files / f"fcnkit-{precision}.onnx", files / f"{precision}-stock.onnx"
            predict = partial(python, "-m", "fcnkit", "predict", ours, "-o", out)
            cold = {
                "stock": python("-c", STOCK, stock, photos[0], Path(scratch, "a.png")),
                "predict": predict(photos[0]),
                "on openvino, cached": predict(photos[0], "--engine", "openvino"),
            }
            report(f"{model} {precision}, one image", cold, given.rounds)
            if given.images:
                many = {"stream": python("-c", STREAM, ours, folder), "predict": predict(folder)}
                report(f"{model} {precision}, {given.images} images", many, rounds=2)


if __name__ == "__main__":
    main()
