"""The models that the races run."""

import torch

from benchmarks import TRAINED
from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import VOC_CLASSES
from fcnkit.models import FCN, Architecture, Checkpoint


def checkpoint_for(architecture: Architecture) -> tuple[Checkpoint, str]:
    """From `make models` if that trains this network, else untrained; and which it is."""
    for path in TRAINED.glob(f"{architecture.model}.pt"):
        checkpoint = Checkpoint.load(path)
        if checkpoint.model.architecture == architecture:
            return checkpoint, "trained"
    torch.manual_seed(0)
    untrained = FCN(architecture, len(VOC_CLASSES)).eval()
    return Checkpoint(untrained, ModelSpec(VOC_CLASSES)), "untrained"
