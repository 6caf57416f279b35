"""The convolutional peers and their recipe. One network serves all of a peer's resolutions."""

import math
import time
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import torch
from segmentation_models_pytorch.decoders.fpn.decoder import FPNDecoder
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import mobilenet_v3_large
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

from benchmarks.cpu_peers import normalised_in_place
from benchmarks.frontier.data import LabelledSet
from fcnkit.core.files import SCRATCH, atomic_write
from fcnkit.models.backbones import MobileNetV3
from fcnkit.models.weights import load_imagenet_weights
from fcnkit.train.step import fastest_arithmetic

VOID = 255
BATCH = 8
CROP = 192
SCALES = (0.33, 1.1)
LOSS_SAMPLES = 48  # along each side of a crop, or twice that if there are few classes
FEW_CLASSES = 8


class _FrozenDepthwise(torch.autograd.Function):
    """PyTorch's own backward pass of a dilated depthwise layer is ten times as slow as this."""

    @staticmethod
    def forward(context: Any, features: Tensor, layer: nn.Conv2d) -> Tensor:
        context.layer = layer
        return layer._conv_forward(features, layer.weight, None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        kernel = context.layer.weight.flip(2, 3).to(gradient.dtype)
        return context.layer._conv_forward(gradient, kernel, None), None


class ConvPeer(nn.Module):
    """From a normalised image to its coarse scores, on torchvision's MobileNetV3-Large."""

    epochs: int  # of one crop for each image
    backbone_rate: float
    head_rate: float

    def __init__(self, backbone: IntermediateLayerGetter, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        for layer in backbone.modules():
            if isinstance(layer, nn.BatchNorm2d):  # as timm's weights were trained
                layer.eps, layer.momentum = 1e-5, 0.05

    def freeze(self) -> None:
        """Stop the layers whose share of the time buys more as further steps."""
        # The gradients of the 5x5 depthwise kernels alone would take half of a step.
        wide = [each for each in self.modules() if getattr(each, "kernel_size", None) == (5, 5)]
        for layer in (*list(self.backbone.values())[:4], *wide):
            layer.eval().requires_grad_(False)
        for layer in wide:
            if layer.stride == (1, 1):
                layer.forward = lambda features, own=layer: _FrozenDepthwise.apply(features, own)

    def first_backbone(self, data: LabelledSet) -> nn.Module:
        """The weights that training starts from."""
        raise NotImplementedError


class LrAspp(ConvPeer):
    epochs, backbone_rate, head_rate = 36, 6e-4, 4e-3

    def __init__(self, classes: int) -> None:
        network = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=classes)
        super().__init__(network.backbone, network.classifier)
        nn.init.zeros_(self.head.low_classifier.weight)  # its features are far from unit size

    def first_backbone(self, data: LabelledSet) -> nn.Module:
        classifier = MobileNetV3()
        load_imagenet_weights(classifier, "mobilenetv3", None)
        return classifier.features

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.backbone(image))


class Fpn(ConvPeer):
    """smp's decoder, narrowed: at its default widths it costs four times the backbone."""

    epochs, backbone_rate, head_rate = 13, 3e-4, 4e-3

    def __init__(self, classes: int) -> None:
        channels = {"3": 24, "6": 40, "12": 112, "16": 960}  # the last layer at each stride
        features = mobilenet_v3_large().features
        decoder = FPNDecoder(
            list(channels.values()), pyramid_channels=64, segmentation_channels=64, dropout=0.1
        )
        super().__init__(
            IntermediateLayerGetter(features, {name: name for name in channels}),
            nn.Sequential(decoder, nn.Conv2d(decoder.out_channels, classes, 1)),
        )

    def first_backbone(self, data: LabelledSet) -> nn.Module:
        return trained("lraspp", data).backbone

    def forward(self, image: Tensor) -> Tensor:
        return self.head(list(self.backbone(image).values()))


NETWORKS = {"lraspp": LrAspp, "fpn": Fpn}


def batches(data: LabelledSet, side: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Crops, and their labels on a grid of `side`. Half are placed on a class drawn evenly."""
    random = np.random.default_rng(0)
    holders = [np.flatnonzero(column) for column in data.splits["train"].class_pixels.T]
    present = [label for label, images in enumerate(holders) if len(images)]

    def crop() -> tuple[np.ndarray, np.ndarray]:
        scale = math.exp(random.uniform(*np.log(SCALES)))
        if random.random() < 0.5:
            label = random.choice(present)
            image, truth = data.train[random.choice(holders[label])]
            place = random.choice(np.flatnonzero(truth == label))
            centre = np.array(divmod(place, truth.shape[1]))[::-1]
            centre = centre + random.uniform(-0.35, 0.35, 2) * CROP / scale
        else:
            image, truth = data.train[random.integers(len(data.train))]
            centre = random.random(2) * truth.shape[::-1]
        middle = (np.array(truth.shape[::-1]) - 1) / 2
        slack = np.abs(middle - CROP / scale / 2)  # one of crop and image lies within the other
        centre = centre.clip(middle - slack, middle + slack)
        stretch = math.exp(random.uniform(-0.1, 0.1))
        extent = CROP / scale * np.array([random.choice([-1, 1]) * stretch, 1 / stretch])

        def warped(array: np.ndarray, size: int, how: int) -> np.ndarray:
            to_source = np.c_[np.diag(extent / size), centre - extent / size * (size - 1) / 2]
            flags, border = how | cv2.WARP_INVERSE_MAP, cv2.BORDER_REFLECT
            return cv2.warpAffine(array, to_source, (size, size), flags=flags, borderMode=border)

        saturation, contrast = random.uniform(0.75, 1.25, 2)
        colours = contrast * (saturation * np.eye(3) + (1 - saturation) / 3)
        offset = np.full(3, 115 * (1 - contrast) + random.uniform(-20, 20))
        pixels = cv2.transform(warped(image, CROP, cv2.INTER_LINEAR), np.c_[colours, offset])
        return pixels, warped(truth, side, cv2.INTER_NEAREST)

    while True:
        images, labels = map(np.stack, zip(*(crop() for _ in range(BATCH)), strict=True))
        floats = torch.from_numpy(normalised_in_place(images))
        yield floats.contiguous(memory_format=torch.channels_last), torch.from_numpy(labels).long()


def cross_entropy_and_dice(scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Of [class, pixel] scores. Dice covers the classes that are present."""
    labels = labels.masked_fill(weights == 0, 0)
    logs = scores.log_softmax(0)
    own = logs.gather(0, labels[None])[0]
    zeros = torch.zeros(len(scores))
    shared = zeros.index_add(0, labels, own.exp() * weights)
    true = zeros.index_add(0, labels, weights)
    dice = (2 * shared / (true + logs.exp() @ weights).clamp(min=1e-6))[true > 0]
    return -(own @ weights) / weights.sum() + 1 - dice.mean()


def trained(family: str, data: LabelledSet) -> ConvPeer:
    path, build = data.folder / family / "weights.pt", NETWORKS[family]
    if not path.exists():
        torch.manual_seed(0)
        network = build(len(data.classes))
        train(network, data)
        with atomic_write(path, SCRATCH) as file:
            torch.save(network.state_dict(), file)
    network = build(len(data.classes)).eval()
    network.load_state_dict(torch.load(path))
    return network


def train(network: ConvPeer, data: LabelledSet) -> None:
    network.backbone.load_state_dict(network.first_backbone(data).state_dict())
    steps = network.epochs * len(data.train) // BATCH
    network.to(memory_format=torch.channels_last).train()
    network.freeze()
    rates = [network.backbone_rate, network.head_rate]
    groups = [{"params": part.parameters()} for part in (network.backbone, network.head)]
    optimiser = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rates, steps, pct_start=0.08, cycle_momentum=False
    )
    side = LOSS_SAMPLES * (2 if len(data.classes) <= FEW_CLASSES else 1)
    began, losses = time.process_time(), []
    for step, (images, labels) in zip(range(steps), batches(data, side), strict=False):
        with fastest_arithmetic(network):
            scores = network(images)
        scores = functional.interpolate(scores.float(), side, mode="bilinear")
        labels = labels.flatten()
        loss = cross_entropy_and_dice(
            scores.transpose(0, 1).flatten(1), labels, (labels != VOID).float()
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
        if (step + 1) % (steps // 5) == 0:
            print(
                f"{data.name}, {type(network).__name__}: step {step + 1} of {steps}, "
                f"loss {np.mean(losses[-50:]):.3f}, {time.process_time() - began:.1f} CPU seconds",
                flush=True,
            )
