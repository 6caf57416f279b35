"""What an image shows, as one vector: DINOv2's class token.

The mean of the other tokens is mostly of the background, and chose worse images.
"""

import math
from pathlib import Path

import torch

from fcnkit.core.errors import SetupError
from fcnkit.core.images.arrays import Floats, Pixels, normalise, resize_image
from fcnkit.core.sizes import GRID, Size
from fcnkit.core.spec import ModelSpec
from fcnkit.models.backbones import Backbone
from fcnkit.models.engine import best_device
from fcnkit.models.hybrid import Hybrid
from fcnkit.models.network import Architecture

TOKENS = 150  # as for an image of 320x480
IMAGENET_SPEC = ModelSpec(("a", "b"))  # for its normalisation


def feature_size(size: Size) -> Size:
    """About the same shape, with about `TOKENS` tokens."""
    rows = min(max(round(math.sqrt(TOKENS * size.height / size.width)), 1), TOKENS)
    return Size(GRID * rows, GRID * round(TOKENS / rows))


def pretrained_backbone(weights: Path | None) -> Backbone:
    network = Hybrid(Architecture(model="fcn32s", backbone="dinov2"), 2)
    try:
        network.load_pretrained(weights, as_student=False)
    except SetupError as error:  # whose own remedies are those of `train`
        cause = str(error).partition("; ")[0]
        raise SetupError(f"{cause}; name its model.safetensors with --weights") from error
    return network.backbone.eval()


class Describer:
    def __init__(self, weights: Path | None, device: int) -> None:
        self._device = best_device(device)
        self._backbone = pretrained_backbone(weights).to(self._device)
        self._class_tokens: list[torch.Tensor] = []  # which the backbone itself does not return
        self._backbone.get_submodule("norm").register_forward_hook(
            lambda _layer, _inputs, tokens: self._class_tokens.append(tokens[0, 0])
        )

    @torch.inference_mode()
    def __call__(self, image: Pixels) -> tuple[Floats, Pixels]:
        """The vector, and the image at the size that it came from."""
        small = resize_image(image, feature_size(Size(*image.shape[:2])))
        tensor = torch.from_numpy(normalise(small[None], IMAGENET_SPEC)).to(self._device)
        self._backbone(tensor)
        return self._class_tokens.pop().cpu().numpy().copy(), small
