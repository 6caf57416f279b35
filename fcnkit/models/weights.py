"""Reading weight files without running their code, and ImageNet weights for the backbones."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fcnkit.models.backbones import BACKBONES, Backbone
from fcnkit.runtime.errors import ModelError, SetupError, require
from fcnkit.runtime.files import PathLike, write_bytes


def read_tensors(path: Path) -> Any:
    """The tensors and plain data in a `.safetensors` or `torch.save` file."""
    if not path.is_file():
        raise ModelError(f"{path} does not exist or is not a file; check the path")
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling damaged bytes can raise nearly anything
        raise ModelError(
            f"cannot read {path} ({type(error).__name__}): it is cut short, is no PyTorch file, "
            "or holds code as well as tensors; copy or save it again"
        ) from error


def write_tensors(stored: dict[str, Any], path: PathLike) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as an obscure RuntimeError
    torch.save(stored, buffer)
    write_bytes(path, buffer.getvalue())


def fill(module: nn.Module, tensors: Mapping[str, Tensor], source: object, remedy: str) -> None:
    """Load a state dict, accounting for every tensor on both sides."""
    try:
        module.load_state_dict(tensors)
    except (RuntimeError, TypeError, AttributeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ModelError(f"{source} does not fit the network ({cause}); {remedy}") from error


def load_imagenet_weights(backbone: Backbone, name: str, file: Path | None) -> None:
    """From `file`, a classifier with torchvision's key names, or else from the hub."""
    file = file or _download(BACKBONES[name].hub_weights)
    stored = read_tensors(file)
    classifier = ("fc.", "classifier.", "pre_logits.", "head.", "conv_head.")
    if isinstance(stored, dict):
        kept = {str(key): val for key, val in stored.items() if not str(key).startswith(classifier)}
        stored = backbone.renamed(kept)
    fill(backbone, stored, file, f"use the state dict of torchvision's {name}")


def weights_hash(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _download(repository: str) -> Path:
    hub = require("huggingface_hub", extra="train", purpose="Downloading ImageNet weights")
    try:
        return Path(hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub passes on its HTTP client's own errors
        raise SetupError(
            f"cannot download {repository} from huggingface.co ({type(error).__name__}); "
            "name a local file with --weights, or start from scratch with --no-pretrained"
        ) from error
