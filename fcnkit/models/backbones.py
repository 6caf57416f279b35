"""ImageNet classifiers cut down to their features at strides 8, 16 and 32.

Parameters keep torchvision's names, so its weight files and timm's copies of them load as they are.
"""

from typing import ClassVar

import torchvision
from torch import Tensor, nn

Features = dict[int, Tensor]


class Backbone(nn.Module):
    hub_weights: ClassVar[str]
    channels: ClassVar[dict[int, int]]  # by stride
    hidden_width: ClassVar[int | None] = None  # of a 1x1 layer before the stride-32 scores


class ResNet18(Backbone):
    hub_weights = "timm/resnet18.tv_in1k"
    channels: ClassVar = {8: 128, 16: 256, 32: 512}

    def __init__(self) -> None:
        super().__init__()
        net = torchvision.models.resnet18()
        self.conv1, self.bn1, self.relu, self.maxpool = net.conv1, net.bn1, net.relu, net.maxpool
        self.layer1, self.layer2 = net.layer1, net.layer2
        self.layer3, self.layer4 = net.layer3, net.layer4

    def forward(self, image: Tensor) -> Features:
        stem = self.maxpool(self.relu(self.bn1(self.conv1(image))))
        at8 = self.layer2(self.layer1(stem))
        at16 = self.layer3(at8)
        return {8: at8, 16: at16, 32: self.layer4(at16)}


class VGG16(Backbone):
    hub_weights = "timm/vgg16.tv_in1k"
    channels: ClassVar = {8: 256, 16: 512, 32: 512}
    hidden_width = 4096

    def __init__(self) -> None:
        super().__init__()
        self.features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
        for layer in self.features:
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                # With no BatchNorm, PyTorch's default start fades to nothing over 13 layers.
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)

    def forward(self, image: Tensor) -> Features:
        pool3 = self.features[:17](image)
        pool4 = self.features[17:24](pool3)
        return {8: pool3, 16: pool4, 32: self.features[24:](pool4)}


BACKBONES: dict[str, type[Backbone]] = {"resnet18": ResNet18, "vgg16": VGG16}
