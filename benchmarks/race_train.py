"""Training against a plain PyTorch loop, at the same model, crop and precision; and its memory."""

import argparse
import copy
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from fcnkit.core.sizes import Size
from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions
from fcnkit.data.shapes import draw_shapes
from fcnkit.data.split import Split
from fcnkit.measure.latency import race
from fcnkit.models import FCN, Architecture, Checkpoint
from fcnkit.train.distributed import World
from fcnkit.train.examples import TrainingSet
from fcnkit.train.loop import Trainer
from fcnkit.train.recipe import Preset, Recipe
from fcnkit.train.step import fastest_dtype

CROP = (Preset().crop_side,) * 2
IMAGES, CPU = 24, torch.device("cpu")
TRAIN_AND_PEAK = """
import atexit, sys
from fcnkit.cli import main
from fcnkit.measure.machine import peak_memory_mb
atexit.register(lambda: print(round(peak_memory_mb())))
main(sys.argv[1:])
"""


class PlainCrops(torch.utils.data.Dataset):
    def __init__(self, split: Split) -> None:
        self.pairs, fill = split.pairs, {tv_tensors.Image: 0, tv_tensors.Mask: 255}
        self.steps = v2.Compose(
            [
                v2.RandomResize(225, 560),
                v2.RandomCrop(CROP, pad_if_needed=True, fill=fill),
                v2.RandomHorizontalFlip(),
                v2.ColorJitter(0.3, 0.3, 0.3),
                v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
                v2.Normalize(split.spec.mean, split.spec.std),
            ]
        )

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int):
        image, mask = map(Image.open, self.pairs[index].files)
        return self.steps(tv_tensors.Image(image.convert("RGB")), tv_tensors.Mask(mask))


def plain_epoch(model: FCN, optimiser, loader: DataLoader, layout: torch.memory_format) -> None:
    for images, masks in loader:
        optimiser.zero_grad()
        with torch.autocast("cpu", enabled=fastest_dtype(CPU) == torch.bfloat16):
            scores = model(images.contiguous(memory_format=layout))
            loss = functional.cross_entropy(scores, masks[:, 0].long(), ignore_index=255)
        loss.backward()
        optimiser.step()


def race_loops(split: Split) -> None:
    model, calls = FCN(Architecture(), len(split.spec.classes)), {}
    for name, layout in (("", torch.contiguous_format), (", channels last", torch.channels_last)):
        own = copy.deepcopy(model).to(memory_format=layout)
        optimiser = torch.optim.AdamW(own.parameters(), 1e-4, fused=True)
        loader = DataLoader(PlainCrops(split), Recipe().crops_a_step, shuffle=True)
        calls[f"plain loop{name}"] = partial(plain_epoch, own, optimiser, loader, layout)
    for name, pretrained in (("fcnkit", True), ("fcnkit, every layer learning", False)):
        checkpoint = Checkpoint(copy.deepcopy(model), split.spec)
        trainer = Trainer(checkpoint, TrainingSet(split), Recipe(pretrained=pretrained), World(CPU))
        calls[name] = partial(trainer.run_epoch, 1)
    times = race(calls, rounds=2, turn_seconds=0, warm_up=0)
    fastest = min(each.p50_ms for name, each in times.items() if "plain" in name)
    for name, each in times.items():
        print(
            f"| {name} | {1000 * len(split) / each.p50_ms:.1f} images/s | "
            f"{fastest / each.p50_ms:.2f}x |"
        )


def memory() -> None:
    for count in (40, 400):
        with tempfile.TemporaryDirectory() as folder:
            draw_shapes(Path(folder, "one"), {"train": 40}, Size(480, 640))
            shutil.rmtree(Path(folder, "one/ImageSets"))
            for place in range(count // 40):
                for theirs, ours in (("JPEGImages", "images"), ("SegmentationClass", "masks")):
                    shutil.copytree(
                        Path(folder, "one", theirs), Path(folder, "data/train", ours, str(place))
                    )
            draw_shapes(Path(folder, "other"), {"val": 2}, Size(480, 640), seed=1)
            for theirs, ours in (("JPEGImages", "images"), ("SegmentationClass", "masks")):
                shutil.copytree(Path(folder, "other", theirs), Path(folder, "data/val", ours))
            options = [
                "--no-pretrained",
                "--epochs",
                "1",
                "--crop",
                "64x64",
                "-o",
                f"{folder}/m.pt",
            ]
            command = [sys.executable, "-c", TRAIN_AND_PEAK, "train", f"{folder}/data", *options]
            peak = subprocess.run(command, capture_output=True, text=True).stdout.split()[-1]
            print(f"{count} images: peak {peak} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the VOC folder")
    dataset = read_dataset(DataOptions(parser.parse_args().data), ["train"])
    race_loops(dataset.splits["train"].part(slice(IMAGES)))
    memory()
