"""Loading a state dict into a module, and ImageNet weights for the backbones."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fcnkit.core.errors import ModelError
from fcnkit.models.backbones import BACKBONES, Backbone
from fcnkit.models.hub import download_file
from fcnkit.models.tensor_file import read_tensors


def load_weights(
    module: nn.Module,
    tensors: Any,
    source: object,
    remedy: str,
    file_names: Mapping[str, str] | None = None,
) -> None:
    """Load a state dict, accounting for every tensor on both sides.

    `file_names` gives the file's name for each layer, so that an error names what the user sees.
    """

    def renamed(names: Sequence[str]) -> Sequence[str]:
        for ours, its in (file_names or {}).items():
            names = [
                its + name[len(ours) :] if name.startswith(f"{ours}.") else name for name in names
            ]
        return names

    try:
        # Without its metadata, a BatchNorm may lack its step count, which inference does not use.
        missing, left_over = module.load_state_dict(dict(tensors), strict=False)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        cause = " ".join(str(error).split()).partition(": ")[2][:300] or error
        raise ModelError(f"{source} does not fit the network ({cause}); {remedy}") from error
    if missing or left_over:
        faults = {"lacks": renamed(missing), "has the left-over": renamed(left_over)}
        raise misfit(source, faults, remedy)


def misfit(source: object, faults: Mapping[str, Sequence[str]], remedy: str) -> ModelError:
    """`faults` has the tensors' names under what is wrong with them."""

    def shown(names: Sequence[str]) -> str:
        first = ", ".join(names[:4])
        return f"{first} and {len(names) - 4} more" if len(names) > 4 else first

    causes = "; ".join(f"it {fault} {shown(names)}" for fault, names in faults.items() if names)
    return ModelError(f"{source} does not fit the network ({causes}); {remedy}")


def load_imagenet_weights(
    backbone: Backbone, name: str, file: Path | None, *, as_student: bool = False
) -> None:
    """From `file`, a classifier with torchvision's key names, or else from the hub."""
    kind = BACKBONES[name]
    file = file or download((as_student and kind.student_weights) or kind.hub_weights)
    stored = read_tensors(file)
    classifier = ("fc.", "classifier.", "pre_logits.", "head.", "conv_head.")
    if isinstance(stored, dict):
        kept = {str(key): val for key, val in stored.items() if not str(key).startswith(classifier)}
        stored = backbone.renamed(kept)
    load_weights(backbone, stored, file, f"use the state dict of torchvision's {name}")


def weights_hash(module: nn.Module) -> str:
    digest = hashlib.sha256()
    tensors = {name: each for name, each in module.state_dict().items() if isinstance(each, Tensor)}
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def download(repository: str) -> Path:
    remedy = "name a local file with --weights, or start from scratch with --no-pretrained"
    return download_file(repository, "model.safetensors", remedy)
