"""The CPU race: fcnkit against PyTorch, ONNX Runtime and OpenVINO, interleaved, on real photos."""

import argparse
import itertools
import re
import subprocess
import sys
import time
from collections import deque
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import TRAINED
from benchmarks.cpu_peers import Entrant, script_of, stream_of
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
from fcnkit.runtime.engines.cpu.openvino.library import has_bf16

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


# `fcn8s` and `fcn32s` are on ResNet-18. The default network runs 1080p in tiles, as no peer does.
CASES = (
    Case("dinov2", memory=True),
    Case("dinov2", Size(96, 128)),
    Case("dinov2", Size(375, 500)),
    Case("dinov2", batch=4),
    Case("dinov2", stream=True),
    Case("mobilenetv3"),
    Case("mobilenetv3", stream=True),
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


def precisions() -> list[str]:
    return ["fp32", "bf16", "int8", "int8+bf16"] if has_bf16() else ["fp32", "int8"]


def entrants(quick: bool) -> list[Entrant]:
    """`quick` leaves out the stock scripts, which are never the fastest."""
    every = [
        Entrant(library, precision, form)
        for precision in precisions()
        for library, forms in (
            ("pytorch", ["stock"]),
            ("onnxruntime", ["stock", "argmax"]),
            ("openvino", ["stock", "argmax"]),
            ("fcnkit", ["cpu", "auto", "trunk"]),
        )
        for form in forms
    ]
    return [
        each
        for each in every
        if not (each.in_bf16 and (each.library == "onnxruntime" or each.form == "cpu"))
        if not (each.library == "pytorch" and each.stored == "int8")
        if not (quick and each.form == "stock")
    ]


def time_case(
    folder: Path, case: Case, photos: list[np.ndarray], quick: bool
) -> dict[Entrant, float]:
    """Milliseconds an image. In each turn, every entrant gets the same photos."""
    sized = [resize_image(photo, case.size) for photo in photos]
    batches = [np.stack([photo] * case.batch) for photo in sized]
    calls = {}
    for entrant in entrants(quick):
        if case.stream and entrant.form == "trunk":
            continue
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
    calls_a_turn = 1 if slow else 2 if "vgg" in case.model else PHOTOS
    rounds = (3 if slow else 4) * (1 if quick else 3)
    times = race(calls, rounds, turn_seconds=0, turn_calls=calls_a_turn, warm_up=1)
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
    for precision in precisions():
        ours, cells = ms[Entrant("fcnkit", precision, "auto")], []
        for form in ("stock", "argmax"):
            rivals = [peer for peer in ms if peer[1:] == (precision, form)]
            best = min(rivals, key=ms.__getitem__, default=None)
            cells.append(f"{ms[best] / ours:.2f}x {best.library}" if best else "")
        for form in ("cpu", "trunk"):
            other = ms.get(Entrant("fcnkit", precision, form))
            cells.append(f"{ours / other:.2f}" if other else "")
        rows.append(f"| {name} | {precision} | {ours:.1f} | {' | '.join(cells)} |")
    return rows


def race_on_val(folder: Path, split: Split, quick: bool) -> list[str]:
    """Every image at its own size."""
    runners = [each for each in entrants(quick) if each.form != "trunk"]
    examples = sorted(split, key=lambda example: Size(*example[1].shape).padded())
    seconds, scores = dict.fromkeys(runners, 0.0), {each: Confusion(21) for each in runners}
    for _, alike in itertools.groupby(examples, lambda example: Size(*example[1].shape).padded()):
        group = list(alike)
        scripts = {entrant: script_of(folder, entrant) for entrant in runners}
        for first, entrant in itertools.product(range(0, len(group), VAL_BLOCK), runners):
            time.sleep(PAUSE_SECONDS)
            scripts[entrant](group[first][0][None])  # compiling for a shape is not timed
            for image, truth in group[first : first + VAL_BLOCK]:
                began = time.perf_counter()
                mask = scripts[entrant](image[None])[0]
                seconds[entrant] += time.perf_counter() - began
                scores[entrant].add(truth, mask.astype(np.uint8))
    ms = {entrant: 1000 * total / len(examples) for entrant, total in seconds.items()}
    fastest = min(ms[peer] for peer in runners if peer.library != "fcnkit")
    print("\ndinov2 on val\n\n| entrant | mean ms | mIoU | speed of the fastest peer |")
    for entrant, each in ms.items():
        print(f"| {entrant} | {each:.1f} | {scores[entrant].miou:.2%} | {fastest / each:.2f}x |")
    return summary("dinov2, val", ms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the VOC folder that `make models` trained on")
    parser.add_argument(
        "--only", default="", help="a regular expression for cases, `val` among them"
    )
    parser.add_argument(
        "--quick", action="store_true", help="fewer turns; no stock scripts or memory"
    )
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
    for case in (case for case in CASES if re.search(arguments.only, str(case))):
        folder = folder_of(case.model)
        ms, photo = (
            time_case(folder, case, photos, arguments.quick),
            resize_image(photos[0], case.size),
        )
        print(f"\n{case}\n\n| entrant | ms | peak MB |")
        for entrant, each in ms.items():
            with_memory = case.memory and not arguments.quick
            memory = peak_memory(folder, entrant, photo) if with_memory else ""
            print(f"| {entrant} | {each:.1f} | {memory} |", flush=True)
        rows += summary(case, ms)
    if re.search(arguments.only, "val"):
        rows += race_on_val(folder_of("dinov2"), validation, arguments.quick)
    print("\n| case | precision | ms | best stock | best with argmax | of `cpu` | of our trunk |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
