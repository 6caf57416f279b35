"""Loading a state dict into a module, and ImageNet weights for the backbones."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fcnkit.core.errors import ModelError, SetupError, require
from fcnkit.models.backbones import BACKBONES, Backbone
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

    def shown(names: Sequence[str]) -> str:
        for ours, its in (file_names or {}).items():
            names = [
                its + name[len(ours) :] if name.startswith(f"{ours}.") else name for name in names
            ]
        first = ", ".join(names[:4])
        return f"{first} and {len(names) - 4} more" if len(names) > 4 else first

    try:
        # Without its metadata, a BatchNorm may lack its step count, which inference does not use.
        missing, left_over = module.load_state_dict(dict(tensors), strict=False)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        cause = " ".join(str(error).split()).partition(": ")[2][:300] or error
        raise ModelError(f"{source} does not fit the network ({cause}); {remedy}") from error
    faults = [
        f"it {fault} {shown(names)}"
        for fault, names in (("lacks", missing), ("has the left-over", left_over))
        if names
    ]
    if faults:
        raise ModelError(f"{source} does not fit the network ({'; '.join(faults)}); {remedy}")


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
    hub = require("huggingface_hub", extra="train", purpose="Downloading pretrained weights")
    try:
        return Path(hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub passes on its HTTP client's own errors
        raise SetupError(
            f"cannot download {repository} from huggingface.co ({type(error).__name__}); "
            "name a local file with --weights, or start from scratch with --no-pretrained"
        ) from error
