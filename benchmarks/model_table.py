"""The table of networks in docs/training.md: each at its default schedule, then timed in turns."""

import argparse
import json
import time
from functools import partial
from pathlib import Path

from benchmarks import TRAINED
from fcnkit import Segmenter
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import Size
from fcnkit.data.finding import photographs
from fcnkit.data.options import DataOptions
from fcnkit.export import export
from fcnkit.measure.latency import race
from fcnkit.train.distillation.pseudo_labels import Distillation
from fcnkit.train.recipe import Recipe
from fcnkit.train.run import train
from fcnkit.train.start import Start


def trained(data: Path, backbone: str, seed: int, unlabelled: Path | None = None) -> Path:
    """The checkpoint, beside its log and the minutes that it took. It is made only once."""
    path = TRAINED / f"table/{data.name}-{backbone}-{seed}{'-taught' if unlabelled else ''}.pt"
    if not path.exists():
        began, start = time.perf_counter(), Start(choices={"backbone": backbone})
        taught = Distillation(unlabelled) if unlabelled else None
        train(DataOptions(data), path, start, Recipe(seed=seed), resume=True, distillation=taught)
        path.with_suffix(".minutes").write_text(f"{(time.perf_counter() - began) / 60:.0f}")
    return path


def miou(path: Path) -> float:
    return json.loads(path.with_suffix(".jsonl").read_text().splitlines()[-1])["val_miou"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="the first set's models are timed")
    parser.add_argument("--backbones", nargs="+", default=["dinov2", "resnet18", "mobilenetv3"])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--unlabelled", type=Path)
    given = parser.parse_args()
    photo = resize_image(read_image(photographs(given.data[0])[0]), Size(320, 480))
    rows, calls = {}, {}
    for backbone in given.backbones:
        runs = [
            [trained(data, backbone, seed, given.unlabelled) for seed in range(given.seeds)]
            for data in given.data
        ]
        model = export(runs[0][0]).path
        rows[backbone] = [f"{sum(map(miou, paths)) / len(paths):.1%}" for paths in runs]
        rows[backbone] += [f"{model.stat().st_size / 1e6:.0f} MB"]
        rows[backbone] += [f"{model.with_suffix('.minutes').read_text()} min"]
        calls[backbone] = partial(Segmenter(model, "cpu"), photo)
    for backbone, latency in race(calls, rounds=3, turn_seconds=0, turn_calls=2, warm_up=1).items():
        print(f"| {backbone} | {' | '.join(rows[backbone])} | {latency.p50_ms:.1f} ms |")
