"""ImageNet classifiers cut down to their features at strides 8, 16 and 32.

Parameters keep torchvision's names, so that its weight files load as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import torch
import torchvision
from torch import Tensor, nn

from fcnkit.core.spec import IMAGENET

Features = dict[int, Tensor]
_USUAL_SPREAD = 0.04  # torchvision's first ResNet weights lie within it


class Backbone(nn.Module):
    channels: dict[int, int]  # by stride
    hidden_width: int | None = None  # of a 1x1 layer before the stride-32 scores
    normalisation = IMAGENET  # that its pretrained weights expect

    def up_to(self, stride: int) -> nn.ModuleList:
        """The layers that make the features at stride 4, 8 or 16."""
        raise NotImplementedError

    def renamed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A classifier's tensors, as this backbone names them."""
        return tensors

    def rate_factor(self) -> float:
        """How much faster than usual AdamW must move these weights, to change them as much."""
        return 1


def _kernel_spread(layers: nn.Module) -> float:
    """Newer ImageNet recipes leave kernels up to ten times as large, which BatchNorm hides."""
    kernels = [each.detach().flatten() for each in layers.parameters() if each.ndim == 4]
    return max(torch.cat(kernels).std().item() / _USUAL_SPREAD, 1)


class ResNet(Backbone):
    def __init__(self, name: str, *, dilated: bool = False) -> None:
        super().__init__()
        net = torchvision.models.get_model(
            name, replace_stride_with_dilation=[False, dilated, dilated]
        )
        self.conv1, self.bn1, self.relu, self.maxpool = net.conv1, net.bn1, net.relu, net.maxpool
        self.layer1, self.layer2 = net.layer1, net.layer2
        self.layer3, self.layer4 = net.layer3, net.layer4
        self.channels = {stride: net.fc.in_features * stride // 32 for stride in (8, 16, 32)}

    def up_to(self, stride: int) -> nn.ModuleList:
        stages = {4: self.layer1, 8: self.layer2, 16: self.layer3}
        return nn.ModuleList([self.conv1, self.bn1, *(stages[s] for s in stages if s <= stride)])

    def rate_factor(self) -> float:
        return _kernel_spread(self.layer4)

    def forward(self, image: Tensor) -> Features:
        stem = self.maxpool(self.relu(self.bn1(self.conv1(image))))
        at8 = self.layer2(self.layer1(stem))
        at16 = self.layer3(at8)
        return {8: at8, 16: at16, 32: self.layer4(at16)}


class _Chain(Backbone):
    features: nn.Sequential
    ends: ClassVar[dict[int, int]]  # how many of the layers lie at or before each stride

    def up_to(self, stride: int) -> nn.ModuleList:
        return nn.ModuleList(list(self.features)[: self.ends[stride]])

    def forward(self, image: Tensor) -> Features:
        at8 = self.features[: self.ends[8]](image)
        at16 = self.features[self.ends[8] : self.ends[16]](at8)
        return {8: at8, 16: at16, 32: self.features[self.ends[16] :](at16)}


class VGG16(_Chain):
    hidden_width = 4096
    ends: ClassVar = {4: 10, 8: 17, 16: 24}

    def __init__(self) -> None:
        super().__init__()
        self.channels = {8: 256, 16: 512, 32: 512}
        self.features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
        for layer in self.features:
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                # With no BatchNorm, PyTorch's default start fades to nothing over 13 layers.
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)


class MobileNetV3(_Chain):
    """The large one, with timm's BatchNorm settings, which its hub weights were trained with."""

    ends: ClassVar = {4: 4, 8: 7, 16: 13}
    _TORCHVISION_EPS = 1e-3
    _TIMM_ORDER = ("conv_pw", "conv_dw", "conv", "conv_reduce", "conv_expand", "conv_pwl")

    def __init__(self) -> None:
        super().__init__()
        self.channels = {8: 40, 16: 112, 32: 960}
        self.features = torchvision.models.mobilenet_v3_large(norm_layer=nn.BatchNorm2d).features

    def rate_factor(self) -> float:
        return _kernel_spread(self.features[self.ends[16] :])

    def renamed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if "conv_stem.weight" not in tensors:
            shift = self._TORCHVISION_EPS - nn.BatchNorm2d(1).eps
            return {
                name: tensor + shift if name.endswith("running_var") else tensor
                for name, tensor in tensors.items()
            }

        def place(layer: str) -> tuple[list[int], int]:
            """The block, then the place among its layers of the same kind."""
            *path, kind = layer.split(".")
            block = [int(part) for part in path if part.isdigit()]
            order = self._TIMM_ORDER[1::-1] if block == [0, 0] else self._TIMM_ORDER
            if kind in order:
                return block, order.index(kind)
            return block, {"bn2": 2, "bn3": 3}.get(kind, 0)

        theirs = sorted({name.rpartition(".")[0] for name in tensors}, key=place)
        names: dict[str, str] = {}
        for kind in (nn.Conv2d, nn.BatchNorm2d):
            ours = [name for name, layer in self.named_modules() if isinstance(layer, kind)]
            alike = [name for name in theirs if ("conv" in name) == (kind is nn.Conv2d)]
            names.update(zip(alike, ours, strict=False))
        parts = ((*name.rpartition("."), tensor) for name, tensor in tensors.items())
        return {f"{names.get(layer, layer)}.{end}": tensor for layer, _, end, tensor in parts}


class Kind(NamedTuple):
    build: Callable[[], Backbone]
    hub_weights: str
    student_weights: str | None = None  # where others are known to learn more from a teacher


BACKBONES = {
    "resnet18": Kind(partial(ResNet, "resnet18"), "timm/resnet18.tv_in1k", "timm/resnet18.a1_in1k"),
    "resnet34": Kind(partial(ResNet, "resnet34"), "timm/resnet34.tv_in1k"),
    "resnet50": Kind(partial(ResNet, "resnet50"), "timm/resnet50.tv_in1k"),
    "resnet101": Kind(partial(ResNet, "resnet101"), "timm/resnet101.tv_in1k"),
    "mobilenetv3": Kind(MobileNetV3, "timm/mobilenetv3_large_100.ra_in1k"),
    "vgg16": Kind(VGG16, "timm/vgg16.tv_in1k"),
}
