"""The CPU race: fcnkit against PyTorch, ONNX Runtime and OpenVINO, interleaved, on real photos."""

import argparse
import itertools
import subprocess
import sys
import time
from collections import deque
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import TRAINED
from benchmarks.cpu_peers import Entrant, file_of, script_of, stream_of
from benchmarks.race_files import prepare, with_classes
from benchmarks.weights import checkpoint_for, trained
from fcnkit.core.confusion import Confusion
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.sizes import Size
from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions
from fcnkit.data.split import Split
from fcnkit.measure.latency import PAUSE_SECONDS, race
from fcnkit.measure.machine import describe_machine
from fcnkit.models import Architecture, Checkpoint
from fcnkit.train.step import fastest_dtype

USUAL, HD = Size(320, 480), Size(1080, 1920)
CALIBRATION_IMAGES, PHOTOS, STREAM_FRAMES, VAL_BLOCK = 32, 4, 8, 16


class Case(NamedTuple):
    model: str
    size: Size = USUAL
    batch: int = 1
    stream: bool = False
    memory: bool = False

    def __str__(self) -> str:
        how = ", stream" if self.stream else f", batch {self.batch}" if self.batch > 1 else ""
        return f"{self.model}, {self.size}{how}"


CASES = (
    Case("fcn8s", memory=True),
    Case("fcn32s learned"),
    Case("fcn8s", Size(96, 128)),
    Case("fcn8s", Size(375, 500)),
    Case("fcn8s", HD, memory=True),
    Case("fcn8s", batch=4),
    Case("fcn8s", stream=True),
    Case("fcn8s 2 classes"),
    Case("fcn8s 150 classes"),
    Case("fcn8s vgg16"),
)


def checkpoint_of(model: str) -> Checkpoint:
    if model == "fcn8s vgg16":
        return checkpoint_for(Architecture(backbone="vgg16"))[0]
    checkpoint = trained(model.split()[0])
    return with_classes(checkpoint, int(model.split()[1])) if "classes" in model else checkpoint


def peers() -> list[Entrant]:
    floats = ["fp32", "bf16"] if fastest_dtype(torch.device("cpu")) == torch.bfloat16 else ["fp32"]
    kinds = {"onnxruntime": ["fp32", "int8"], "openvino": [*floats, "int8"]}
    return [Entrant("pytorch", precision, "stock") for precision in floats] + [
        Entrant(library, precision, form)
        for library, precisions in kinds.items()
        for precision in precisions
        for form in ("stock", "argmax")
    ]


def time_case(folder: Path, case: Case, photos: list[np.ndarray]) -> dict[Entrant, float]:
    """Milliseconds an image. In each turn, every entrant gets the same photos."""
    sized = [resize_image(photo, case.size) for photo in photos]
    batches = [np.stack([photo] * case.batch) for photo in sized]
    forms = [""] if case.stream else ["", "trunk"]
    ours = [Entrant("fcnkit", precision, form) for precision in ("fp32", "int8") for form in forms]
    calls = {}
    for entrant in (*peers(), *ours):
        if case.stream:
            frames = list(itertools.islice(itertools.cycle(batches), STREAM_FRAMES))
            calls[entrant] = partial(
                lambda run, frames: deque(run(frames), 0), stream_of(folder, entrant), frames
            )
        else:
            calls[entrant] = partial(
                lambda run, feed: run(next(feed)),
                script_of(folder, entrant),
                itertools.cycle(batches),
            )
    slow = case.stream or case.batch > 1 or case.size == HD
    calls_a_turn = 1 if slow else 2 if "vgg" in case.model else 2 * PHOTOS
    times = race(calls, 3 if slow else 8, turn_seconds=0, turn_calls=calls_a_turn, warm_up=1)
    images = STREAM_FRAMES if case.stream else case.batch
    return {entrant: latency.p50_ms / images for entrant, latency in times.items()}


def peak_memory(folder: Path, entrant: Entrant, photo: np.ndarray) -> str:
    np.save(folder / "photo.npy", photo[None])
    command = [sys.executable, "-m", "benchmarks.cpu_peers", folder, folder / "photo.npy", *entrant]
    peak = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return f"{float(peak):.0f}"


def summary(name: object, ms: dict[Entrant, float]) -> list[str]:
    """A row for each of our precisions: how many times faster we are than each kind of peer."""
    rows = []
    for precision in ("fp32", "int8"):
        ours, cells = ms[Entrant("fcnkit", precision, "")], []
        for form in ("stock", "argmax"):
            rivals = [peer for peer in peers() if peer[1:] == (precision, form)]
            best = min(rivals, key=ms.__getitem__)
            cells.append(f"{ms[best] / ours:.2f}x {best.library}")
        trunk = ms.get(Entrant("fcnkit", precision, "trunk"))
        cells.append(f"{ours / trunk:.2f}" if trunk else "")
        rows.append(f"| {name} | {precision} | {ours:.1f} | {' | '.join(cells)} |")
    return rows


def race_on_val(folder: Path, split: Split) -> list[str]:
    """Every image at its own size; the tuned model, if `make tuned` has made one, runs too."""
    entrants = [*peers(), Entrant("fcnkit", "fp32", ""), Entrant("fcnkit", "int8", "")]
    if (TRAINED / "fcn8s.tuned.onnx").exists():
        entrants.append(Entrant("fcnkit", "", "tuned"))
        file_of(folder, entrants[-1]).write_bytes((TRAINED / "fcn8s.tuned.onnx").read_bytes())
    examples = sorted(split, key=lambda example: Size(*example[1].shape).padded())
    seconds, scores = dict.fromkeys(entrants, 0.0), {each: Confusion(21) for each in entrants}
    for _, alike in itertools.groupby(examples, lambda example: Size(*example[1].shape).padded()):
        group = list(alike)
        scripts = {entrant: script_of(folder, entrant) for entrant in entrants}
        for first, entrant in itertools.product(range(0, len(group), VAL_BLOCK), entrants):
            time.sleep(PAUSE_SECONDS)
            scripts[entrant](group[first][0][None])  # compiling for a shape is not timed
            for image, truth in group[first : first + VAL_BLOCK]:
                began = time.perf_counter()
                mask = scripts[entrant](image[None])[0]
                seconds[entrant] += time.perf_counter() - began
                scores[entrant].add(truth, mask.astype(np.uint8))
    ms = {entrant: 1000 * total / len(examples) for entrant, total in seconds.items()}
    fastest = min(ms[peer] for peer in peers())
    print("\nfcn8s on val\n\n| entrant | mean ms | mIoU | speed of the fastest peer |")
    for entrant, each in ms.items():
        print(f"| {entrant} | {each:.1f} | {scores[entrant].miou:.2%} | {fastest / each:.2f}x |")
    return summary("fcn8s, val", ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the VOC folder that `make models` trained on")
    parser.add_argument("--only", default="", help="part of a case's name; `val` is the last")
    arguments = parser.parse_args()
    splits = read_dataset(DataOptions(arguments.data), ["train", "val"]).splits
    training, validation = splits["train"].pairs, splits["val"]
    calibration = [pair.image for pair in training[:: len(training) // CALIBRATION_IMAGES]]
    photos = [validation[index][0] for index in range(PHOTOS)]

    def folder_of(model: str) -> Path:
        folder = TRAINED / "race" / model.replace(" ", "-")
        step = 6 if "vgg" in model else 1  # it is untrained, so only its speed counts
        prepare(folder, checkpoint_of(model), calibration[::step])
        return folder

    print(
        describe_machine(),
        {name: version(name) for name in ("torch", "onnxruntime", "openvino", "nncf")},
    )
    rows = []
    for case in (case for case in CASES if arguments.only in str(case)):
        folder = folder_of(case.model)
        ms, photo = time_case(folder, case, photos), resize_image(photos[0], case.size)
        print(f"\n{case}\n\n| entrant | ms | peak MB |")
        for entrant, each in ms.items():
            memory = peak_memory(folder, entrant, photo) if case.memory else ""
            print(f"| {entrant} | {each:.1f} | {memory} |", flush=True)
        rows += summary(case, ms)
    if arguments.only in "val":
        rows += race_on_val(folder_of("fcn8s"), validation)
    print("\n| case | precision | ms | fastest stock | fastest with argmax | of our trunk |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
