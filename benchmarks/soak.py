"""The runtime under months of use, in small: many frames, many threads, bad inputs among them."""

import argparse
import gc
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks import TRAINED
from fcnkit import InputError, Segmenter
from fcnkit.measure.machine import peak_memory_mb
from fcnkit.measure.verification import answer_from
from fcnkit.runtime.parity import Parity
from fcnkit.workflows.tiny_model import noise, tiny_model, tiny_scores

THREADS, ROUNDS, IMAGES = 8, 10, 400
BAD = (None, b"no image", np.zeros((3, 9, 9), np.float32), "absent.jpg")


def use(segment: Segmenter, cases: list, count: int, seed: int) -> int:
    """Returns how many masks were wrong. Odd seeds stream, and even ones call."""
    random, wrong = np.random.default_rng(seed), 0
    for _ in range(count // 25):
        chosen = [cases[place] for place in random.integers(len(cases), size=25)]
        frames = [*(image for image, _ in chosen), BAD[random.integers(len(BAD))]]
        results = segment.stream(frames) if seed % 2 else map(segment, frames)
        for (_, expected), result in zip(chosen, results, strict=False):
            wrong += not np.array_equal(result.mask, expected)
        try:
            wrong += bool(next(results))
        except InputError:
            continue
    return wrong


def held() -> tuple[int, int]:
    gc.collect()
    return psutil.Process().num_threads(), len(psutil.Process().open_files())


def soak(path: Path, frames: int) -> bool:
    sizes = np.random.default_rng(0).integers(1, 200, (IMAGES, 2))
    with Segmenter(path, "cpu") as segment:  # also starts what the libraries start once
        cases = [
            (image := noise(size, seed), segment(image).mask) for seed, size in enumerate(sizes)
        ]
        parity = Parity(segment.spec)
    for image, mask in cases:
        parity.add(answer_from(tiny_scores(image[None])), mask[None])
    before, wrong, memory = held(), 0, []
    with Segmenter(path, "cpu") as segment, ThreadPoolExecutor(THREADS) as pool:
        for first in range(0, ROUNDS * THREADS, THREADS):
            job = partial(use, segment, cases, frames // ROUNDS // THREADS)
            wrong += sum(pool.map(job, range(first, first + THREADS)))
            memory.append(psutil.Process().memory_info().rss / 1e6)
    growth = max(memory) / memory[0] - 1
    print(f"{frames} frames: {wrong} wrong; memory {memory[0]:.0f} MB after warm-up, +{growth:.1%}")
    print("after each tenth:", *(f"{each:.0f}" for each in memory))
    print(f"threads and files: {before} before, {held()} after close()")
    return not parity.faults and not wrong and growth <= 0.05 and held() == before


def peak_with(threads: int) -> None:
    with Segmenter(TRAINED / "fcn8s.onnx", "cpu") as segment, ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda seed: segment(noise((720, 1280), seed)).index, range(2 * threads)))
    print(peak_memory_mb())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=50_000)
    parser.add_argument("--peak-with", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peak_with:
        sys.exit(peak_with(arguments.peak_with))
    with tempfile.TemporaryDirectory() as folder:
        tiny_model().save(Path(folder, "tiny.onnx"))
        passed = soak(Path(folder, "tiny.onnx"), arguments.frames)
    command = [sys.executable, "-m", "benchmarks.soak", "--peak-with"]
    one, many = (float(subprocess.check_output([*command, str(count)])) for count in (1, THREADS))
    print(f"ResNet-18 at 720p: peak {one:.0f} MB from one thread, {many:.0f} from {THREADS}")
    sys.exit(0 if passed and many <= 2.5 * one else 1)
