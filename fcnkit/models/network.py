"""What names a network, and what running and training one need of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.core.errors import InputError, check_choice
from fcnkit.models.backbones import Backbone, Features
from fcnkit.models.dinov2 import DEPTH

STRIDES = {"fcn32s": 32, "fcn16s": 16, "fcn8s": 8, "fcn4s": 4, "fcn2s": 2}  # of the finest scores
# Other people's networks. The paper's have so many skips.
TORCHVISION_MODEL = "torchvision-fcn"
PAPER_MODELS = {"paper-fcn32s": 0, "paper-fcn16s": 1, "paper-fcn8s": 2, "paper-fcn8s-at-once": 2}
UPSAMPLINGS = ("bilinear", "learned")

ParameterGroups = list[tuple[list[nn.Parameter], float]]  # each with its share of the learning rate


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model: str = "fcn8s"
    backbone: str = "resnet18"
    upsample: str = "bilinear"
    upsample_bias: bool = False  # on a learned last upsampling, as the d2l tutorial has it
    pruned: bool = False  # layers are then as wide as the checkpoint's tensors say
    depth: int | None = None  # of a transformer that has lost its last blocks

    def __post_init__(self) -> None:
        if self.model not in (TORCHVISION_MODEL, *PAPER_MODELS):
            check_choice("the model", self.model, STRIDES)
        check_choice("the upsampling", self.upsample, UPSAMPLINGS)
        if self.depth not in (None, *range(1, DEPTH + 1)):
            raise InputError(f"the depth is {self.depth!r}; it must be 1 to {DEPTH}")

    @property
    def stride(self) -> int:
        """Of the finest scores, in a network that fcnkit trains."""
        check_choice("the model", self.model, STRIDES)
        return STRIDES[self.model]

    def __str__(self) -> str:
        blocks = f" of {self.depth} blocks" if self.depth else ""
        return f"{self.model}-{self.backbone}-{self.upsample}{blocks}"


class Network(nn.Module):
    """Normalised NCHW images, sides a multiple of 32, to class scores of the same size."""

    upsample: nn.Module

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    @property
    def score_layers(self) -> list[nn.Conv2d]:
        """Those that have an output for each class, even in a pruned network."""
        raise NotImplementedError

    def backbone_and_scores(self, image: Tensor) -> tuple[Features, Tensor]:
        """The backbone's features, and the scores before their last upsampling."""
        raise NotImplementedError

    def forward(self, image: Tensor) -> Tensor:
        return self.upsampled(self.backbone_and_scores(image)[1], image)

    def upsampled(self, scores: Tensor, image: Tensor) -> Tensor:
        return self.upsample(scores)

    def upsampled_at(self, scores: Tensor, image: Tensor, rows: slice, columns: slice) -> Tensor:
        """The full-size scores at those rows and columns, with the classes last."""
        upsample = getattr(self, "upsample", None)
        if not isinstance(upsample, nn.Upsample):
            return self.upsampled(scores, image)[:, :, rows, columns].permute(0, 2, 3, 1)
        down, across = (
            functional.interpolate(
                torch.eye(side, device=scores.device)[None], None, upsample.scale_factor, "linear"
            )[0]
            for side in scores.shape[2:]
        )
        wide = torch.einsum("nchw,wx->nhxc", scores, across[:, columns])
        return torch.einsum("nhxc,hy->nyxc", wide, down[:, rows])


class TrainableNetwork(Network):
    """One of fcnkit's own, built from an `Architecture` and a class count."""

    backbone: Backbone
    tiling: tuple[int, int] | None = None  # the tile and margin that large images need, if any

    @property
    def linear_scores(self) -> nn.Conv2d | None:
        """The layer that scores the stride-32 features, if pretrained ones need no fine-tuning."""
        return None

    def head(self, image: Tensor, features: Features) -> Tensor:
        """The scores before their last upsampling."""
        raise NotImplementedError

    def backbone_and_scores(self, image: Tensor) -> tuple[Features, Tensor]:
        features = self.backbone(image)
        return features, self.head(image, features)

    def load_pretrained(self, file: Path | None, *, as_student: bool) -> None:
        """The backbone's weights, from that file or else from the hub."""
        raise NotImplementedError

    def take_over(self, earlier: Any, labels: Mapping[int, int]) -> None:
        """The weights of a network with the same backbone. `labels` maps our classes to its."""
        raise NotImplementedError

    def freeze_up_to(self, stride: int) -> None:
        self.backbone.up_to(stride).requires_grad_(False)

    def freeze_statistics(self) -> None:
        """Of the pretrained BatchNorm layers, until the next call of `train`."""
        self.backbone.eval()

    def parameter_groups(self, *, pretrained: bool, half_rate_stride: int) -> ParameterGroups:
        """For AdamW. The backbone's layers up to `half_rate_stride` learn at half its rate."""
        raise NotImplementedError
