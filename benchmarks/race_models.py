"""Every kind of model against the stock ONNX Runtime script: same weights, same photos, fp32."""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.cpu_peers import onnxruntime_script
from benchmarks.weights import checkpoint_for
from fcnkit import Segmenter
from fcnkit.core.images.arrays import Pixels, resize_image
from fcnkit.core.images.files import find_images, read_image
from fcnkit.core.sizes import Size
from fcnkit.export.convert import Converter
from fcnkit.importers.module import ModuleSource
from fcnkit.measure.latency import race
from fcnkit.measure.machine import describe_machine
from fcnkit.models import Architecture
from fcnkit.models.catalogue import ARCHITECTURES
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.engines.cpu.mnn.engine import MnnEngine
from fcnkit.runtime.engines.cpu.openvino.engine import OpenVinoEngine

PHOTO_COUNT = 12
ENGINES = (CpuEngine, OpenVinoEngine, MnnEngine)


def race_model(architecture: Architecture, photos: list[Pixels], rounds: int) -> str:
    checkpoint, weights = checkpoint_for(architecture)
    converter = Converter(ModuleSource(checkpoint.model, checkpoint.spec))
    script = onnxruntime_script(converter.in_float(raw=True).onnx.SerializeToString(), "stock")
    model, feed = converter.in_float(), itertools.cycle(photos)
    calls = {"stock": lambda: script(next(feed)[None])}
    doubts = {}
    for kind in ENGINES:
        segment = Segmenter(kind(model))
        segment.warm_up(photos[0].shape[:2])
        agreement = np.mean(script(photos[0][None]) == segment(photos[0]).mask)
        doubts[kind.name] = "" if agreement >= 0.9999 else f" (void: {agreement:.2%} agree)"
        calls[kind.name] = partial(_next_mask, segment, itertools.cycle(photos))
    times = race(calls, rounds, turn_seconds=0, turn_calls=3, warm_up=1)
    stock = times.pop("stock").p50_ms
    ratios = " | ".join(f"{stock / it.p50_ms:.2f}x{doubts[name]}" for name, it in times.items())
    return f"| {architecture} | {weights} | {stock:.1f} | {ratios} |"


def _next_mask(segment: Segmenter, photos: Iterator[Pixels]) -> Pixels:
    return segment(next(photos)).mask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photographs")
    parser.add_argument("--size", type=Size.parse, default=Size(320, 480))
    parser.add_argument("--only", default="", help="part of a model's name")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    paths = find_images(arguments.photos)[:PHOTO_COUNT]
    if not paths:
        parser.error(f"{arguments.photos} holds no images")
    photos = [resize_image(read_image(path), arguments.size) for path in paths]

    print(describe_machine(), f"ONNX Runtime {onnxruntime.__version__}, {arguments.size}\n")
    print("| model | weights | stock ms | `cpu` | `openvino` | `mnn` |")
    print("| --- | --- | --: | --: | --: | --: |")
    for architecture in ARCHITECTURES:
        if arguments.only in str(architecture):
            print(race_model(architecture, photos, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
