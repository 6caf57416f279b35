"""The table of networks in docs/training.md: each on one short schedule, then timed in turns."""

import argparse
import itertools
import json
from functools import partial
from pathlib import Path

from benchmarks import TRAINED
from fcnkit import Segmenter
from fcnkit.core.image_files import read_image
from fcnkit.core.images import resize_image
from fcnkit.core.sizes import Size
from fcnkit.data.finding import photographs
from fcnkit.data.options import DataOptions
from fcnkit.export import export
from fcnkit.measure.latency import race
from fcnkit.train.recipe import Recipe
from fcnkit.train.run import train
from fcnkit.train.start import Start

SHORT, MAX_SIDE = Recipe(epochs=3, crop=Size(160, 160)), 256
NETWORKS = [
    ("fcn8s", "mobilenetv3"),
    *itertools.product(("fcn32s", "fcn16s", "fcn8s"), ["resnet18"]),
    *itertools.product(["fcn8s"], ("resnet34", "resnet50", "vgg16")),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the VOC folder")
    data = parser.parse_args().data
    paths = [TRAINED / f"short/{model}-{backbone}.pt" for model, backbone in NETWORKS]
    for (model, backbone), path in zip(NETWORKS, paths, strict=True):
        if not path.exists():
            start = Start(choices={"model": model, "backbone": backbone})
            train(DataOptions(data), path, start, SHORT, max_side=MAX_SIDE, resume=True)
        if not path.with_suffix(".onnx").exists():
            export(path)
    photo = resize_image(read_image(photographs(data)[0]), Size(320, 480))
    calls = {
        path: partial(Segmenter(path.with_suffix(".onnx"), "cpu", max_side=480), photo)
        for path in paths
    }
    for path, latency in race(calls, rounds=3, turn_seconds=0, turn_calls=2, warm_up=1).items():
        last = json.loads(path.with_suffix(".jsonl").read_text().splitlines()[-1])
        print(f"| {path.stem} | {last['val_miou']:.1%} | {latency.p50_ms:.1f} ms |")
