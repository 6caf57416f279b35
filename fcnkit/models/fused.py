"""An FCN whose skips fuse features, not scores, as real-time networks do.

A light backbone's early features are too few and too local to be scored by one layer. Here they
join the coarser ones in a thin feature pyramid, whose scores are added to the coarse scores.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fcnkit.models.backbones import Features
from fcnkit.models.fcn import FCN, enlarged, zero_layer
from fcnkit.models.network import Architecture, ParameterGroups

_WIDTH = 64


class FusedFCN(FCN):
    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__(architecture, class_count, score_skips=False)
        self._strides = [stride for stride in (32, 16, 8) if stride >= architecture.stride]
        self.laterals = nn.ModuleList(
            _layer(self.backbone.channels[stride], 1) for stride in self._strides
        )
        self.blends = nn.ModuleList(_layer(_WIDTH, 3) for _ in self._strides)
        self.residual = zero_layer(_WIDTH, class_count)

    def head(self, image: Tensor, features: Features) -> Tensor:
        hidden = None
        for stride, lateral, blend in zip(self._strides, self.laterals, self.blends, strict=True):
            seen = lateral(features[stride])
            hidden = blend(seen if hidden is None else seen + enlarged(hidden, 2))
        coarse = enlarged(self.score(features[32]), 32 // self.architecture.stride)
        return self.residual(hidden) + coarse

    @torch.no_grad()
    def take_over(self, earlier: FCN, labels: Mapping[int, int]) -> None:
        super().take_over(earlier, labels)
        if isinstance(earlier, FusedFCN) and earlier._strides == self._strides:
            self.laterals, self.blends = earlier.laterals, earlier.blends
            pairs = zip(self.residual.parameters(), earlier.residual.parameters(), strict=True)
            for ours, theirs in pairs:
                ours[list(labels)] = theirs[list(labels.values())]

    def parameter_groups(self, *, pretrained: bool, half_rate_stride: int) -> ParameterGroups:
        pyramid = nn.ModuleList([self.laterals, self.blends, self.residual])
        groups = super().parameter_groups(pretrained=pretrained, half_rate_stride=half_rate_stride)
        return [*groups, (list(pyramid.parameters()), 1)]


def _layer(channels: int, kernel: int) -> nn.Sequential:
    convolution = nn.Conv2d(channels, _WIDTH, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(_WIDTH), nn.ReLU(inplace=True))
