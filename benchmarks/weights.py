"""The models that the races run."""

from dataclasses import replace

import torch

from benchmarks import TRAINED
from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import VOC_CLASSES
from fcnkit.models import Architecture, Checkpoint
from fcnkit.models.catalogue import new_network

# What `make models` trains, by file name.
MODELS = {
    "dinov2": Architecture(backbone="dinov2"),
    "mobilenetv3": Architecture(backbone="mobilenetv3"),
    "fcn8s": Architecture(),
    "fcn32s": Architecture(model="fcn32s", upsample="learned"),
}


def trained(model: str) -> Checkpoint:
    """From `make models`. The races time large images at their full size."""
    checkpoint = Checkpoint.load(TRAINED / f"{model}.pt")
    return replace(checkpoint, spec=replace(checkpoint.spec, scale="pixel"))


def checkpoint_for(architecture: Architecture) -> tuple[Checkpoint, str]:
    """From `make models` if that trains this network, else untrained; and which it is."""
    for name, kind in MODELS.items():
        if kind == architecture and (TRAINED / f"{name}.pt").exists():
            return trained(name), "trained"
    torch.manual_seed(0)
    untrained = new_network(architecture, len(VOC_CLASSES)).eval()
    for layer in untrained.modules():
        if isinstance(layer, torch.nn.Conv2d) and not layer.weight.any():
            layer.reset_parameters()  # or all of its scores might be zero
    return Checkpoint(untrained, ModelSpec(VOC_CLASSES)), "untrained"
