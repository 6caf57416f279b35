"""The fully convolutional network of Long, Shelhamer and Darrell (2015)."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.models.backbones import BACKBONES, Features
from fcnkit.models.network import Architecture, ParameterGroups, TrainableNetwork
from fcnkit.models.timm_backbone import TimmBackbone
from fcnkit.models.weights import load_imagenet_weights

FINE_TUNING_RATE = 1 / 30  # of the learning rate, for layers that start out useful


class FCN(TrainableNetwork):
    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__(architecture)
        self.skip_strides = [stride for stride in (16, 8) if stride >= architecture.stride]
        name = architecture.backbone
        self.backbone = BACKBONES[name].build() if name in BACKBONES else TimmBackbone(name)
        channels, hidden = self.backbone.channels, self.backbone.hidden_width
        learned = architecture.upsample == "learned"

        widen = [nn.Conv2d(channels[32], hidden, 1), nn.ReLU(inplace=True)] if hidden else []
        self.score = nn.Sequential(*widen, nn.Conv2d(hidden or channels[32], class_count, 1))
        self.skips = nn.ModuleList(
            zero_layer(channels[stride], class_count) for stride in self.skip_strides
        )
        self.doublings = nn.ModuleList(
            upsampling(class_count, 2, learned) for _ in self.skip_strides
        )
        self.upsample = upsampling(class_count, architecture.stride, learned)
        if learned and architecture.upsample_bias:
            self.upsample.bias = nn.Parameter(torch.zeros(class_count))

    @property
    def score_layers(self) -> list[nn.Conv2d]:
        return [layer for layer in (self.score[-1], *self.skips) if isinstance(layer, nn.Conv2d)]

    def head(self, image: Tensor, features: Features) -> Tensor:
        scores = self.score(features[32])
        for stride, skip, double in zip(self.skip_strides, self.skips, self.doublings, strict=True):
            scores = double(scores) + skip(features[stride])
        return scores

    def load_pretrained(self, file: Path | None, *, as_student: bool) -> None:
        if isinstance(self.backbone, TimmBackbone):
            self.backbone.load_pretrained(file)
        else:
            name = self.architecture.backbone
            load_imagenet_weights(self.backbone, name, file, as_student=as_student)

    @torch.no_grad()
    def take_over(self, earlier: "FCN", labels: Mapping[int, int]) -> None:
        new, old = (torch.tensor(list(ids), dtype=torch.long) for ids in (labels, labels.values()))
        self.backbone = earlier.backbone
        self.score = nn.Sequential(*list(earlier.score)[:-1], self.score[-1])
        # Pruning may have narrowed what the score layers read.
        widths = [earlier.score_layers[0].in_channels]
        widths += [self.backbone.channels[stride] for stride in self.skip_strides]
        for layer, width in zip(self.score_layers, widths, strict=True):
            layer.in_channels = width
            layer.weight = nn.Parameter(torch.zeros(layer.out_channels, width, 1, 1))
        for ours, theirs in zip(self.score_layers, earlier.score_layers, strict=False):
            for weight, its in zip(ours.parameters(), theirs.parameters(), strict=True):
                weight[new] = its[old]
        upsamplers = ([each.upsample, *each.doublings] for each in (self, earlier))
        for one, other in zip(*upsamplers, strict=False):
            take_over_upsampling(one, other, new, old)

    def parameter_groups(self, *, pretrained: bool, half_rate_stride: int) -> ParameterGroups:
        """AdamW moves every weight by about the rate, so a layer with thousands of inputs, or one
        that starts as ImageNet's or as the bilinear kernel, needs a lower one."""
        has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in self.modules())
        slow = []
        if pretrained and half_rate_stride:
            slow = list(self.backbone.up_to(half_rate_stride).parameters())
        others = [each for each in self.backbone.parameters() if each not in set(slow)]
        rate = FINE_TUNING_RATE * self.backbone.rate_factor()
        score_rate = min(512 / self.backbone.channels[32], 1 if has_batch_norm else 0.1)
        return [
            (slow, rate / 2),
            (others, 1 / 3 if has_batch_norm and not pretrained else rate),
            ([*self.doublings.parameters(), *self.upsample.parameters()], FINE_TUNING_RATE),
            ([*self.score.parameters(), *self.skips.parameters()], score_rate),
        ]


def zero_layer(channels: int, outputs: int) -> nn.Conv2d:
    """Starts at zero, so that a skip adds detail as it learns and no noise before."""
    layer = nn.Conv2d(channels, outputs, 1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def enlarged(planes: Tensor, factor: int) -> Tensor:
    return functional.interpolate(planes, scale_factor=factor, mode="bilinear")


def upsampling(class_count: int, factor: int, learned: bool) -> nn.Module:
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


def take_over_upsampling(one: nn.Module, other: nn.Module, new: Tensor, old: Tensor) -> None:
    """Classes `new` of one layer take the weights of classes `old` of the other."""
    learned = nn.ConvTranspose2d
    if isinstance(one, learned) and isinstance(other, learned) and one.stride == other.stride:
        one.weight[new[:, None], new] = other.weight[old[:, None], old]
        if one.bias is not None and other.bias is not None:
            one.bias[new] = other.bias[old]
