"""Other people's networks, built with nothing from fcnkit. Also the file that `--from` names."""

import torch
import torchvision
from torch import nn
from torch.nn.functional import interpolate, max_pool2d
from torchvision.models import segmentation

NO_WEIGHTS = {"weights": None, "weights_backbone": None}


def tutorial(classes=5, last="transpose_conv"):
    net = nn.Sequential(*list(torchvision.models.resnet18().children())[:-2])
    net.add_module("final_conv", nn.Conv2d(512, classes, 1))
    net.add_module(last, nn.ConvTranspose2d(classes, classes, 64, stride=32, padding=16))
    return net


def torchvision_fcn(depth=50, classes=5):
    return getattr(segmentation, f"fcn_resnet{depth}")(
        num_classes=classes, aux_loss=True, **NO_WEIGHTS
    )


def jetson(depth=18, classes=5):
    resnet = getattr(torchvision.models, f"resnet{depth}")()
    trunk = torchvision.models._utils.IntermediateLayerGetter(resnet, {"layer4": "out"})
    return segmentation.FCN(trunk, segmentation.fcn.FCNHead(512, classes))


class Paper(nn.Module):
    def __init__(self, stride, at_once=False, classes=5, width=64):
        """`width` is the first stage's channels."""
        super().__init__()
        self.stride, self.factors = stride, (0.01, 0.0001) if at_once else (1, 1)
        self.stages, inputs = [], 3
        for stage, (count, times) in enumerate([(2, 1), (2, 2), (3, 4), (3, 8), (3, 8)], 1):
            self.stages.append([f"conv{stage}_{place + 1}" for place in range(count)])
            for name in self.stages[-1]:
                padding = 100 if inputs == 3 else 1
                setattr(self, name, nn.Conv2d(inputs, times * width, 3, padding=padding))
                inputs = times * width
        self.fc6, self.fc7 = nn.Conv2d(inputs, 64 * width, 7), nn.Conv2d(64 * width, 64 * width, 1)
        self.score_fr = nn.Conv2d(64 * width, classes, 1)
        factors = {32: {"upscore": 32}, 16: {"upscore2": 2, "upscore16": 16}}
        for name, by in factors.get(
            stride, {"upscore2": 2, "upscore_pool4": 2, "upscore8": 8}
        ).items():
            setattr(self, name, nn.ConvTranspose2d(classes, classes, 2 * by, by, bias=False))
        if stride <= 16:
            self.score_pool4 = nn.Conv2d(8 * width, classes, 1)
        if stride == 8:
            self.score_pool3 = nn.Conv2d(4 * width, classes, 1)
        for layer in self.children():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data *= 6**0.5  # keeps the signal's size

    def forward(self, image):
        def cut(scores, at, like):
            return scores[..., at : at + like.shape[2], at : at + like.shape[3]]

        pools = [image]
        for names in self.stages:
            hidden = pools[-1]
            for name in names:
                hidden = torch.relu(getattr(self, name)(hidden))
            pools.append(max_pool2d(hidden, 2, 2, ceil_mode=True))
        scores = self.score_fr(torch.relu(self.fc7(torch.relu(self.fc6(pools[5])))))
        if self.stride == 32:
            return cut(self.upscore(scores), 19, image)
        scores = self.upscore2(scores)
        scores = scores + cut(self.score_pool4(pools[4] * self.factors[0]), 5, scores)
        if self.stride == 16:
            return cut(self.upscore16(scores), 27, image)
        scores = self.upscore_pool4(scores)
        scores = scores + cut(self.score_pool3(pools[3] * self.factors[1]), 9, scores)
        return cut(self.upscore8(scores), 31, image)


class HomeMade(nn.Module):
    def __init__(self, n_class=5):
        super().__init__()
        vgg = torchvision.models.vgg16(num_classes=1).features
        self.to_pool3, self.to_pool4, self.to_pool5 = vgg[:17], vgg[17:24], vgg[24:]
        self.top = nn.Sequential(
            nn.Conv2d(512, 256, 1), nn.ReLU(), nn.Conv2d(256, n_class, 1), nn.ReLU()
        )
        self.side4, self.side3 = nn.Conv2d(512, n_class, 1), nn.Conv2d(256, n_class, 1)
        self.up2, self.up8 = (nn.Upsample(scale_factor=by, mode="bilinear") for by in (2, 8))

    def forward(self, image):
        pool3 = self.to_pool3(image)
        pool4 = self.to_pool4(pool3)
        return self.up8(
            self.up2(self.up2(self.top(self.to_pool5(pool4))) + self.side4(pool4))
            + self.side3(pool3)
        )


def unet():
    import segmentation_models_pytorch

    return segmentation_models_pytorch.Unet("resnet18", encoder_weights=None, classes=5)


def deeplab():
    return segmentation.deeplabv3_mobilenet_v3_large(num_classes=5, **NO_WEIGHTS)


def lraspp():
    return segmentation.lraspp_mobilenet_v3_large(num_classes=5, **NO_WEIGHTS)


class Small(nn.Module):
    """`finish` turns its stride-4 scores, and the image, into the output."""

    def __init__(
        self,
        classes=3,
        finish=lambda scores, image: interpolate(scores, image.shape[2:], mode="bilinear"),
    ):
        super().__init__()
        self.finish = finish
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, classes, 3, padding=1)
        )

    def forward(self, image):
        return self.finish(self.layers(image), image)
