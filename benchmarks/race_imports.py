"""Models of smp and transformers through fcnkit, against their own libraries: image in, mask out.

Each is trained for a few seconds on DATA. The folders and the exports are kept, so only the first
run is slow; delete the .onnx files to export again.
"""

import argparse
import itertools
import shutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

from benchmarks import TRAINED
from benchmarks.their_models import (
    SMP,
    TRANSFORMERS,
    TheirPipeline,
    prepared,
    train_and_save,
    untrained,
)
from fcnkit import Segmenter
from fcnkit.core.cpu_count import usable_cores
from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions
from fcnkit.export import export
from fcnkit.measure.latency import race

SIDE = 256
STEPS = 60
PHOTOS = 8
CALIBRATION_IMAGES = 32
ROUNDS = 5

Script = Callable[[np.ndarray], np.ndarray]


def onnxruntime_script(theirs: TheirPipeline, photo: np.ndarray, path: Path) -> Script:
    """The library's own steps around a plain export."""
    if not path.exists():
        example = (prepared(theirs.processor, photo),)
        torch.onnx.export(
            theirs.network, example, path, input_names=["x"], external_data=False, verbose=False
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(path, options)
    return lambda image: theirs(
        image, lambda inputs: torch.from_numpy(session.run(None, {"x": inputs.numpy()})[0])
    )


def scripts_for(
    folder: Path, data: Path, photo: np.ndarray, engines: list[str], precisions: list[str]
) -> dict[str, Script]:
    theirs = TheirPipeline(folder)
    stock = onnxruntime_script(theirs, photo, folder.with_suffix(".stock.onnx"))
    scripts = {"its library": theirs, "ONNX Runtime stock": stock}
    fp32 = folder.with_suffix(".fp32.onnx")
    if not fp32.exists():
        export(folder, output=fp32)
    for precision, engine in itertools.product(precisions, engines):
        if not (path := folder.with_suffix(f".{precision}.onnx")).exists():
            export(fp32, output=path, precision=precision, calibrate=data)
        segment = Segmenter(path, engine)
        segment.warm_up(photo.shape[:2])
        scripts[f"{precision} on {segment.engine}"] = lambda image, run=segment: run(image).mask
    return scripts


def milliseconds(scripts: dict[str, Script], photos: list[np.ndarray]) -> dict[str, float]:
    """The median. On one core it is CPU time, which other programs do not add to."""
    feed = itertools.cycle(photos)
    calls = {title: lambda run=run: run(next(feed)) for title, run in scripts.items()}
    if usable_cores() > 1:
        return {title: each.p50_ms for title, each in race(calls, ROUNDS, 0.2, warm_up=1).items()}
    times: dict[str, list[float]] = {title: [] for title in calls}
    for _, (title, call), _ in itertools.product(range(ROUNDS), calls.items(), range(2)):
        began = time.process_time()
        call()
        times[title].append(1000 * (time.process_time() - began))
    return {title: float(np.median(each)) for title, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="labelled images, with train and val")
    parser.add_argument("--only", nargs="+", default=SMP + TRANSFORMERS, help="networks")
    parser.add_argument("--engines", nargs="+", default=["cpu", "openvino"])
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--keep", type=Path, default=TRAINED / "imports", help="for the models")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # the libraries' own, which would break up the table
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(usable_cores())
    splits = read_dataset(DataOptions(arguments.data), ("train", "val")).splits
    train, val = splits["train"], splits["val"]
    photos = [image for image, _ in val.part(slice(None, None, -(-len(val) // PHOTOS)))]
    images = arguments.keep / "calibration"
    images.mkdir(parents=True, exist_ok=True)
    for pair in train.pairs[:: -(-len(train) // CALIBRATION_IMAGES)]:
        shutil.copyfile(pair.image, images / pair.image.name)
    print("| network | run by | time | against its library | pixels as its library's |")
    for name in arguments.only:
        folder = arguments.keep / name
        if not folder.exists():
            some = train.part(slice(None, None, -(-len(train) // 64)))
            train_and_save(*untrained(name, train.spec.classes, SIDE), some, folder, STEPS)
        scripts = scripts_for(folder, images, photos[0], arguments.engines, arguments.precisions)
        masks = {title: np.array([run(each) for each in photos]) for title, run in scripts.items()}
        times, seen = milliseconds(scripts, photos), len(np.unique(masks["its library"]))
        for title, taken in times.items():
            print(
                f"| {name}, finding {seen} classes | {title} | {taken:.1f} ms | "
                f"{times['its library'] / taken:.2f}x | "
                f"{np.mean(masks[title] == masks['its library']):.2%} |"
            )


if __name__ == "__main__":
    main()
