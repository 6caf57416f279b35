"""PyTorch's answer for an image. It shares no preprocessing with the runtime, on purpose."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.spec import ModelSpec


def standardise(images: Tensor, spec: ModelSpec) -> Tensor:
    """NCHW RGB values from 0 to 255, to what the network takes."""
    mean = torch.tensor(spec.mean, device=images.device).view(1, 3, 1, 1)
    std = torch.tensor(spec.std, device=images.device).view(1, 3, 1, 1)
    images = images.flip(1) if spec.channels == "bgr" else images
    return (images / 255 - mean) / std


@torch.inference_mode()
def full_size_scores(module: nn.Module, spec: ModelSpec, images: Pixels) -> Tensor:
    """NxHxWx3 RGB bytes to NxCxHxW scores, on the module's device."""
    height, width = images.shape[1:3]
    device = next(module.parameters(), torch.empty(0)).device
    batch = torch.from_numpy(images.copy()).to(device).permute(0, 3, 1, 2).float()
    padding = (0, -width % spec.size_multiple, 0, -height % spec.size_multiple)
    colour = torch.tensor(spec.padding, device=device).view(1, 3, 1, 1)
    batch = functional.pad(batch - colour, padding) + colour
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return module(standardise(batch, spec))[:, :, :height, :width]


def best_classes(scores: Tensor) -> Pixels:
    # On a CPU, `max` over channels is several times faster than `argmax`.
    return scores.max(dim=1).indices.to(torch.uint8).cpu().numpy()


def numpy_scores(module: nn.Module, spec: ModelSpec, images: Pixels) -> Floats:
    return full_size_scores(module, spec, images).cpu().numpy()
