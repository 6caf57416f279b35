"""fcnkit's cpu engine against the stock ONNX Runtime script: same weights, same photos, fp32."""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.weights import as_onnx, checkpoint_for
from fcnkit import Segmenter
from fcnkit.export.plain import plain_graph
from fcnkit.measure.latency import race
from fcnkit.measure.machine import describe_machine
from fcnkit.models import Architecture, Checkpoint
from fcnkit.models.fcn import ARCHITECTURES
from fcnkit.runtime.engines.cpu import CpuEngine
from fcnkit.runtime.images import Pixels, find_images, read_image, resize_image
from fcnkit.runtime.sizes import Size

PHOTO_COUNT = 12


def stock_script(checkpoint: Checkpoint) -> Callable[[Pixels], np.ndarray]:
    """NumPy normalisation, the plain export with every graph optimisation, NumPy argmax."""
    graph = plain_graph(checkpoint.model, len(checkpoint.spec.classes))
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    mean, std = np.float32(checkpoint.spec.mean), np.float32(checkpoint.spec.std)

    def segment(image: Pixels) -> np.ndarray:
        height, width, _ = image.shape
        if height % 32 or width % 32:
            image = np.pad(image, ((0, -height % 32), (0, -width % 32), (0, 0)), "edge")
        batch = ((image.astype(np.float32) / 255 - mean) / std).transpose(2, 0, 1)[None]
        return session.run(None, {"image": batch})[0].argmax(1)[0, :height, :width]

    return segment


def race_model(architecture: Architecture, photos: list[Pixels], rounds: int) -> str:
    checkpoint, weights = checkpoint_for(architecture)
    stock, ours = stock_script(checkpoint), Segmenter(CpuEngine(as_onnx(checkpoint, raw=False)))
    agreement = np.mean([stock(photo) == ours(photo).mask for photo in photos[:2]])
    if agreement < 0.9999:
        raise SystemExit(f"{architecture}: only {agreement:.3%} of pixels agree; the race is void")
    theirs, mine = itertools.cycle(photos), itertools.cycle(photos)
    calls = {"stock": lambda: stock(next(theirs)), "fcnkit": lambda: ours(next(mine)).mask}
    times = race(calls, rounds, turn_seconds=0, turn_calls=4)
    slow, fast = times["stock"].p50_ms, times["fcnkit"].p50_ms
    return f"| {architecture} | {weights} | {slow:.1f} | {fast:.1f} | {slow / fast:.2f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of photographs")
    parser.add_argument("--size", type=Size.parse, default=Size(320, 480))
    parser.add_argument("--only", default="", help="part of a model's name")
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    paths = find_images(arguments.photos)[:PHOTO_COUNT]
    if not paths:
        parser.error(f"{arguments.photos} holds no images")
    photos = [resize_image(read_image(path), arguments.size) for path in paths]

    print(describe_machine(), f"ONNX Runtime {onnxruntime.__version__}, {arguments.size}\n")
    print("| model | weights | stock ms | fcnkit ms | ratio |\n| --- | --- | --: | --: | --: |")
    for architecture in ARCHITECTURES:
        if arguments.only in str(architecture):
            print(race_model(architecture, photos, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
