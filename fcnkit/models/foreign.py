"""Networks that fcnkit runs but does not train, with their makers' tensor names."""

import torchvision
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.models.backbones import Features, ResNet
from fcnkit.models.catalogue import new_network
from fcnkit.models.network import PAPER_MODELS, TORCHVISION_MODEL, Architecture, Network


class TorchvisionFCN(Network):
    """torchvision's `fcn_resnet50` and `101`, and jetson-inference's undilated `18` and `34`."""

    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__(architecture)
        dilated = architecture.backbone not in ("resnet18", "resnet34")
        self.backbone = ResNet(architecture.backbone, dilated=dilated)
        head = torchvision.models.segmentation.fcn.FCNHead
        self.classifier = head(self.backbone.channels[32], class_count)
        self.upsample = nn.Upsample(scale_factor=8 if dilated else 32, mode="bilinear")

    @property
    def score_layers(self) -> list[nn.Conv2d]:
        return [self.classifier[-1]]

    def backbone_and_scores(self, image: Tensor) -> tuple[Features, Tensor]:
        features = self.backbone(image)
        return features, self.classifier(features[32])


class PaperFCN(Network):
    """The VGG16 networks of Long, Shelhamer and Darrell, as pytorch-fcn has them from Caffe."""

    _WIDTHS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
    # Each skip: the upsampler before it, its pooling stage, its crop, and FCN8sAtOnce's factor.
    _SKIPS = (("upscore2", 4, 5, 0.01), ("upscore_pool4", 3, 9, 0.0001))
    _ENDS = (("upscore", 32, 19), ("upscore16", 16, 27), ("upscore8", 8, 31))  # name, stride, crop

    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__(architecture)
        self._skips = self._SKIPS[: PAPER_MODELS[architecture.model]]
        self._end, stride, self._crop = self._ENDS[len(self._skips)]
        channels = 3
        for stage, widths in enumerate(self._WIDTHS, start=1):
            for place, width in enumerate(widths, start=1):
                padding = 100 if channels == 3 else 1
                self.add_module(
                    f"conv{stage}_{place}", nn.Conv2d(channels, width, 3, padding=padding)
                )
                channels = width
        self.fc6, self.fc7 = nn.Conv2d(channels, 4096, 7), nn.Conv2d(4096, 4096, 1)
        self.score_fr = nn.Conv2d(4096, class_count, 1)
        for name, stage, _, _ in self._skips:
            self.add_module(name, nn.ConvTranspose2d(class_count, class_count, 4, 2, bias=False))
            self.add_module(
                f"score_pool{stage}", nn.Conv2d(self._WIDTHS[stage - 1][0], class_count, 1)
            )
        last = nn.ConvTranspose2d(class_count, class_count, 2 * stride, stride, bias=False)
        self.add_module(self._end, last)

    @property
    def score_layers(self) -> list[nn.Conv2d]:
        layers = (layer for name, layer in self.named_children() if name.startswith("score_"))
        return [layer for layer in layers if isinstance(layer, nn.Conv2d)]

    def upsampled(self, scores: Tensor, image: Tensor) -> Tensor:
        return _cropped(self.get_submodule(self._end)(scores), self._crop, image)

    def backbone_and_scores(self, image: Tensor) -> tuple[Features, Tensor]:
        pools, hidden = {}, image
        for stage, widths in enumerate(self._WIDTHS, start=1):
            for place in range(1, len(widths) + 1):
                hidden = self.get_submodule(f"conv{stage}_{place}")(hidden).relu()
            pools[2**stage] = hidden = functional.max_pool2d(hidden, 2, ceil_mode=True)
        scores = self.score_fr(self.fc7(self.fc6(hidden).relu()).relu())
        for name, stage, crop, factor in self._skips:
            scores, pool = self.get_submodule(name)(scores), pools[2**stage]
            pool = pool * factor if self.architecture.model.endswith("at-once") else pool
            scores = scores + _cropped(self.get_submodule(f"score_pool{stage}")(pool), crop, scores)
        return {stride: pools[stride] for stride in (8, 16, 32)}, scores


def _cropped(scores: Tensor, offset: int, like: Tensor) -> Tensor:
    return scores[:, :, offset : offset + like.shape[2], offset : offset + like.shape[3]]


def build_network(architecture: Architecture, class_count: int) -> Network:
    if architecture.model == TORCHVISION_MODEL:
        return TorchvisionFCN(architecture, class_count)
    return (PaperFCN if architecture.model in PAPER_MODELS else new_network)(
        architecture, class_count
    )
