"""The models that the races run."""

from dataclasses import replace

import torch

from benchmarks import TRAINED
from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import VOC_CLASSES
from fcnkit.models import FCN, Architecture, Checkpoint


def trained(model: str) -> Checkpoint:
    """From `make models`. The races time large images at their full size."""
    checkpoint = Checkpoint.load(TRAINED / f"{model}.pt")
    return replace(checkpoint, spec=replace(checkpoint.spec, scale="pixel"))


def checkpoint_for(architecture: Architecture) -> tuple[Checkpoint, str]:
    """From `make models` if that trains this network, else untrained; and which it is."""
    if (TRAINED / f"{architecture.model}.pt").exists():
        checkpoint = trained(architecture.model)
        if checkpoint.model.architecture == architecture:
            return checkpoint, "trained"
    torch.manual_seed(0)
    untrained = FCN(architecture, len(VOC_CLASSES)).eval()
    return Checkpoint(untrained, ModelSpec(VOC_CLASSES)), "untrained"
