"""The fully convolutional network of Long, Shelhamer and Darrell (2015)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fcnkit.core.errors import check_choice
from fcnkit.models.backbones import BACKBONES, Features

SKIP_STRIDES = {"fcn32s": (), "fcn16s": (16,), "fcn8s": (16, 8)}
# Other people's networks, which `foreign.py` builds. The paper's have so many skips.
TORCHVISION_MODEL = "torchvision-fcn"
PAPER_MODELS = {"paper-fcn32s": 0, "paper-fcn16s": 1, "paper-fcn8s": 2, "paper-fcn8s-at-once": 2}
UPSAMPLINGS = ("bilinear", "learned")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model: str = "fcn8s"
    backbone: str = "resnet18"
    upsample: str = "bilinear"
    upsample_bias: bool = False  # on a learned last upsampling, as the d2l tutorial has it
    pruned: bool = False  # layers are then as wide as the checkpoint's tensors say

    def __post_init__(self) -> None:
        if self.model not in (TORCHVISION_MODEL, *PAPER_MODELS):
            check_choice("the model", self.model, SKIP_STRIDES)
        check_choice("the backbone", self.backbone, BACKBONES)
        check_choice("the upsampling", self.upsample, UPSAMPLINGS)

    @property
    def stride(self) -> int:
        """Of the finest scores, in a network that fcnkit trains."""
        check_choice("the model", self.model, SKIP_STRIDES)
        return min(SKIP_STRIDES[self.model], default=32)

    def __str__(self) -> str:
        return f"{self.model}-{self.backbone}-{self.upsample}"


# Every head on the two classic backbones, and the default one on the rest.
ARCHITECTURES = [
    Architecture(model=model, backbone=backbone, upsample=upsample)
    for backbone in BACKBONES
    for model in SKIP_STRIDES
    for upsample in UPSAMPLINGS
    if backbone in ("resnet18", "vgg16")
    or ((model, upsample) == ("fcn8s", "bilinear") and backbone != "resnet101")
]


class Network(nn.Module):
    """Normalised NCHW images, sides a multiple of 32, to class scores of the same size."""

    upsample: nn.Module

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    @property
    def score_layers(self) -> list[nn.Conv2d]:
        raise NotImplementedError

    def forward(self, image: Tensor) -> Tensor:
        return self.upsampled(self.backbone_and_scores(image)[1], image)

    def upsampled(self, scores: Tensor, image: Tensor) -> Tensor:
        return self.upsample(scores)

    def backbone_and_scores(self, image: Tensor) -> tuple[Features, Tensor]:
        """The backbone's features, and the scores before their last upsampling."""
        raise NotImplementedError


class FCN(Network):
    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__(architecture)
        self.skip_strides = SKIP_STRIDES[architecture.model]
        self.backbone = BACKBONES[architecture.backbone].build()
        channels, hidden = self.backbone.channels, self.backbone.hidden_width
        learned = architecture.upsample == "learned"

        widen = [nn.Conv2d(channels[32], hidden, 1), nn.ReLU(inplace=True)] if hidden else []
        self.score = nn.Sequential(*widen, nn.Conv2d(hidden or channels[32], class_count, 1))
        self.skips = nn.ModuleList(
            _silent_score_layer(channels[stride], class_count) for stride in self.skip_strides
        )
        self.doublings = nn.ModuleList(
            _upsampling(class_count, 2, learned) for _ in self.skip_strides
        )
        self.upsample = _upsampling(class_count, architecture.stride, learned)
        if learned and architecture.upsample_bias:
            self.upsample.bias = nn.Parameter(torch.zeros(class_count))

    @property
    def score_layers(self) -> list[nn.Conv2d]:
        return [layer for layer in (self.score[-1], *self.skips) if isinstance(layer, nn.Conv2d)]

    def backbone_and_scores(self, image: Tensor) -> tuple[Features, Tensor]:
        features = self.backbone(image)
        scores = self.score(features[32])
        for stride, skip, double in zip(self.skip_strides, self.skips, self.doublings, strict=True):
            scores = double(scores) + skip(features[stride])
        return features, scores


def _silent_score_layer(channels: int, class_count: int) -> nn.Conv2d:
    """Starts at zero, so that a skip adds detail as it learns and no noise before."""
    layer = nn.Conv2d(channels, class_count, 1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _upsampling(class_count: int, factor: int, learned: bool) -> nn.Module:
    if not learned:
        return nn.Upsample(scale_factor=factor, mode="bilinear", align_corners=False)
    layer = nn.ConvTranspose2d(
        class_count, class_count, 2 * factor, stride=factor, padding=factor // 2, bias=False
    )
    tent = 1 - (torch.arange(2 * factor) + 0.5 - factor).abs() / factor
    with torch.no_grad():
        layer.weight.zero_()
        layer.weight[range(class_count), range(class_count)] = torch.outer(tent, tent)
    return layer
