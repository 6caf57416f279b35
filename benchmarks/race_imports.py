"""torchvision's networks through fcnkit, against their own pipelines: same weights, fp32.

Their published weights are not on the hub, so the backbone is ImageNet's and the head is untrained.
"""

import argparse
import itertools
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torchvision.models import segmentation

from benchmarks.cpu_peers import normalised, onnxruntime_script
from fcnkit import ModelSpec, Segmenter
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.images.files import find_images, read_image
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOC_CLASSES
from fcnkit.export.convert import Converter
from fcnkit.importers.module import ModuleSource
from fcnkit.measure.latency import race
from fcnkit.models.backbones import BACKBONES
from fcnkit.models.weights import load_imagenet_weights
from fcnkit.runtime.engines.cpu.engine import CpuEngine

NETWORKS = {"lraspp_mobilenet_v3_large": "mobilenetv3", "fcn_resnet50": "resnet50"}


def network(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    model, imagenet = (
        getattr(segmentation, name)(weights_backbone=None),
        BACKBONES[NETWORKS[name]].build(),
    )
    load_imagenet_weights(imagenet, NETWORKS[name], None)
    model.backbone.load_state_dict(getattr(imagenet, "features", imagenet).state_dict())
    return model.eval()


@torch.inference_mode()
def eager(model: torch.nn.Module, images: np.ndarray) -> np.ndarray:
    return model(torch.from_numpy(normalised(images)))["out"].argmax(1).numpy()


def race_network(name: str, photos: list[np.ndarray]) -> None:
    model = network(name)
    converter = Converter(ModuleSource.from_module(model, ModelSpec(VOC_CLASSES)))
    ours = Segmenter(CpuEngine(converter.in_float()))
    scripts = {
        "fcnkit": lambda images: ours(images[0]).mask,
        "PyTorch eager": partial(eager, model.to(memory_format=torch.channels_last)),
        "ONNX Runtime stock": onnxruntime_script(
            converter.in_float(raw=True).onnx.SerializeToString(), "stock"
        ),
    }
    masks = [script(photos[0][None]) for script in scripts.values()]
    if (agreement := min(np.mean(masks[0] == each) for each in masks)) < 0.999:
        raise SystemExit(f"{name}: only {agreement:.3%} of pixels agree; the race is void")
    calls = {
        title: partial(lambda run, feed: run(next(feed)[None]), script, itertools.cycle(photos))
        for title, script in scripts.items()
    }
    times = race(calls, rounds=3, turn_seconds=0.3, warm_up=1)
    for title, each in times.items():
        print(
            f"| {name} | {title} | {each.p50_ms:.1f} ms | "
            f"{each.p50_ms / times['fcnkit'].p50_ms:.2f}x |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photographs")
    parser.add_argument("--only", default="", help="part of a network's name")
    arguments = parser.parse_args()
    some = [
        resize_image(read_image(path), Size(320, 480)) for path in find_images(arguments.photos)[:4]
    ]
    for each in (each for each in NETWORKS if arguments.only in each):
        race_network(each, some)
