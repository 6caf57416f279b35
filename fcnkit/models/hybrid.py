"""An FCN whose coarse scores come from DINOv2, and whose skips from MobileNetV3's first layers.

The tokens know what is in the image, but only to 32 pixels. The skip mostly moves the boundaries
between classes, which needs few labels: each cell takes a weighted mean of the scores around it,
with more weight on the neighbours that look like it. Residual scores add what the tokens missed.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.core.errors import ModelError
from fcnkit.models import dinov2
from fcnkit.models.backbones import BACKBONES, Features, MobileNetV3
from fcnkit.models.fcn import (
    FINE_TUNING_RATE,
    enlarged,
    take_over_upsampling,
    upsampling,
    zero_layer,
)
from fcnkit.models.network import Architecture, ParameterGroups, TrainableNetwork
from fcnkit.models.tensor_file import read_tensors
from fcnkit.models.weights import download, load_imagenet_weights, load_weights

TILE = 704  # with MARGIN, the side at which attention and the tiles' overlap cost least together
MARGIN = 32
DILATIONS = (4, 2, 1)  # of the 3x3 neighbourhoods that are averaged, one after another
_STEM = {2: (2, 16), 4: (4, 24), 8: (7, 40)}  # by stride: MobileNetV3's layers, and its channels
_CONTEXT = 32  # channels kept of each token
_EMBEDDING = 16  # channels in which neighbours are compared
_WIDTH = 64
_FINE_WIDTH = 32
_TRANSFORMER_RATE = 1 / 150  # of the learning rate
_FITTED_RATE = 1 / 300  # of the learning rate, for linear scores that have been fitted already

log = logging.getLogger("fcnkit")


class Hybrid(TrainableNetwork):
    """`skip` is absent from fcn32s, and `fine_skip` is there only below stride 8."""

    tiling = (TILE, MARGIN)

    def __init__(
        self,
        architecture: Architecture,
        class_count: int,
        dimensions: dinov2.Dimensions | None = None,
    ) -> None:
        super().__init__(architecture)
        stride = architecture.stride
        dimensions = dimensions or dinov2.Dimensions(architecture.depth or dinov2.DEPTH)
        self.backbone: dinov2.DinoV2 = dinov2.DinoV2(dimensions)
        channels = self.backbone.channels[32]
        self.score = zero_layer(channels, class_count)
        self.stem = MobileNetV3().features[: _STEM[8][0] if stride < 32 else 0]
        self.skip = Skip(channels, class_count, max(stride, 8)) if stride < 32 else None
        self.fine_skip = FineSkip(class_count, stride) if stride < 8 else None
        self.upsample = upsampling(class_count, stride, architecture.upsample == "learned")
        self._has_pretrained_stem = True

    @property
    def linear_scores(self) -> nn.Conv2d:
        return self.score

    def head(self, image: Tensor, features: Features) -> Tensor:
        scores = self.score(features[32])
        if self.skip is None:
            return scores
        detail, begin = {1: image}, 0
        for stride, (end, _) in _STEM.items():
            detail[stride], begin = self.stem[begin:end](detail[stride // 2]), end
        scores, hidden = self.skip(scores, features[32], detail[8])
        return self.fine_skip(scores, hidden, detail) if self.fine_skip else scores

    @classmethod
    def of_any_size(
        cls, architecture: Architecture, class_count: int, weights: Path | str | None
    ) -> "Hybrid":
        """With the weights of any DINOv2 but the giant, from a path or by its name on the hub."""
        tokens, stem = _weight_files(weights, needs_stem=True)
        try:
            dimensions = dinov2.Dimensions.of(read_tensors(tokens))
        except (KeyError, TypeError) as error:
            raise ModelError(
                f"{weights} lacks the tensor {error}; give a small, base or large DINOv2"
            ) from error
        network = cls(architecture, class_count, dimensions)
        network._load(tokens, stem)
        return network

    def load_pretrained(self, file: Path | None, *, as_student: bool) -> None:
        """`file` may be a folder that holds MobileNetV3's weights too."""
        self._load(*_weight_files(file, needs_stem=bool(self.stem)))

    def _load(self, tokens: Path, stem: Path | None) -> None:
        remedy = f"use model.safetensors of {dinov2.HUB_WEIGHTS}"
        try:
            tensors = self.backbone.renamed(read_tensors(tokens))
        except (KeyError, RuntimeError) as error:
            raise ModelError(f"{tokens} does not fit the network ({error!r}); {remedy}") from error
        load_weights(self.backbone, tensors, tokens, remedy)
        if self.stem and not stem:
            self._has_pretrained_stem = False
            log.warning(
                "the weights hold no MobileNetV3, so the skip's layers start from scratch and "
                "outlines will be rougher; give a folder with both networks' files"
            )
        elif self.stem:
            mobilenet = MobileNetV3()
            load_imagenet_weights(mobilenet, "mobilenetv3", stem)
            self.stem = mobilenet.features[: len(self.stem)]

    @torch.no_grad()
    def take_over(self, earlier: "Hybrid", labels: Mapping[int, int]) -> None:
        new, old = (torch.tensor(list(ids), dtype=torch.long) for ids in (labels, labels.values()))
        theirs = earlier.state_dict()
        if earlier.architecture.depth != self.architecture.depth:  # these read other tokens
            stale = ("score.", "skip.from_tokens.")
            theirs = {name: each for name, each in theirs.items() if not name.startswith(stale)}
        for name, ours in self.state_dict().items():
            layer = name.split(".")[-2]
            if name not in theirs or layer == "upsample":
                continue
            if layer in ("score", "residual"):  # a class has a row for each cell that it scores
                rows = ours.unflatten(0, (self.score.out_channels, -1))
                its = theirs[name].unflatten(0, (earlier.score.out_channels, -1))
                if rows.shape[1:] == its.shape[1:]:
                    rows[new] = its[old]
            elif layer == "from_classes":
                ours[:, new] = theirs[name][:, old]
            elif ours.shape == theirs[name].shape:
                ours.copy_(theirs[name])
        take_over_upsampling(self.upsample, earlier.upsample, new, old)
        self._has_pretrained_stem = bool(earlier.stem)

    def freeze_up_to(self, stride: int) -> None:
        """Up to any stride but the tokens' own, the last third of the blocks still learn."""
        self.backbone.requires_grad_(False)
        if stride < 32:
            self.backbone.blocks[len(self.backbone.blocks) * 2 // 3 :].requires_grad_(True)
        self.stem.requires_grad_(not self._has_pretrained_stem)

    def freeze_statistics(self) -> None:
        self.stem.train(not self._has_pretrained_stem)

    def parameter_groups(self, *, pretrained: bool, half_rate_stride: int) -> ParameterGroups:
        skips = nn.ModuleList(filter(None, (self.stem, self.skip, self.fine_skip)))
        rate = _TRANSFORMER_RATE if pretrained else FINE_TUNING_RATE
        return [
            (list(self.backbone.parameters()), rate),
            (list(self.upsample.parameters()), FINE_TUNING_RATE),
            (list(self.score.parameters()), _FITTED_RATE if pretrained else 1),
            (list(skips.parameters()), 2),
        ]


class Skip(nn.Module):
    """Scores at stride 32 to scores at stride 8 or 16, and the features that made them."""

    def __init__(self, channels: int, class_count: int, stride: int) -> None:
        super().__init__()
        self._factor = 32 // stride
        self.from_tokens = nn.Sequential(
            nn.BatchNorm2d(channels, affine=False), nn.Dropout2d(0.2),
            nn.Conv2d(channels, _CONTEXT, 1), nn.Conv2d(_CONTEXT, _WIDTH, 1, bias=False),
        )  # fmt: skip
        self.from_classes = nn.Conv2d(class_count, _WIDTH, 1, bias=False)
        self.from_detail = _projection(_STEM[8][1], _WIDTH, stride // 8)
        self.body = _body(_WIDTH, dilations=(1, 3))
        self.embedding = nn.Conv2d(_WIDTH, _EMBEDDING, 1)
        self.offsets = nn.ModuleList(zero_layer(_WIDTH, 9) for _ in DILATIONS)
        for layer in self.offsets:
            layer.state_dict()["bias"][4] = math.log(9)  # half of the weight starts on the centre
        self.residual = zero_layer(_WIDTH, class_count)

    def forward(self, scores: Tensor, tokens: Tensor, detail: Tensor) -> tuple[Tensor, Tensor]:
        context = self.from_tokens(tokens) + self.from_classes(scores.detach().softmax(dim=1))
        hidden = self.body(enlarged(context, self._factor) + self.from_detail(detail))
        embedding = (self.embedding(hidden) * _EMBEDDING**-0.25).contiguous()
        scores = enlarged(scores, self._factor).contiguous()
        for dilation, offsets in zip(DILATIONS, self.offsets, strict=True):
            weights = (_similarities(embedding, dilation) + offsets(hidden)).softmax(dim=1)
            first, *others = (
                each * weights[:, place : place + 1]
                for place, each in enumerate(_around(scores, dilation))
            )
            scores = sum(others, first)
        return self.residual(hidden) + scores, hidden


class FineSkip(nn.Module):
    """For thin regions: residual scores at stride 4, or at stride 2 as four for each such cell."""

    def __init__(self, class_count: int, stride: int) -> None:
        super().__init__()
        self._stride = stride
        self.from_hidden = nn.Conv2d(_WIDTH, _FINE_WIDTH, 1, bias=False)
        self.from_classes = nn.Conv2d(class_count, _FINE_WIDTH, 1, bias=False)
        self.from_stride_4 = _projection(_STEM[4][1], _FINE_WIDTH, 1)
        self.from_stride_2 = _projection(_STEM[2][1], _FINE_WIDTH, 2)
        self.body = _body(_FINE_WIDTH, dilations=(1,))
        self.residual = zero_layer(_FINE_WIDTH, class_count * (4 // stride) ** 2)

    def forward(self, scores: Tensor, hidden: Tensor, detail: Features) -> Tensor:
        context = self.from_hidden(hidden) + self.from_classes(scores.detach().softmax(dim=1))
        seen = self.from_stride_4(detail[4]) + self.from_stride_2(detail[2])
        residual = self.residual(self.body(enlarged(context, 2) + seen))
        if self._stride == 2:
            residual = functional.pixel_shuffle(residual, 2)
        return residual + enlarged(scores, 8 // self._stride)


def _around(planes: Tensor, dilation: int) -> Iterator[Tensor]:
    """The planes shifted to each place of a 3x3 neighbourhood, zero outside."""
    padded = functional.pad(planes, [dilation] * 4)
    spans = [slice(step * dilation, (step - 2) * dilation or None) for step in range(3)]
    for band in (padded[:, :, rows] for rows in spans):
        yield from (band[..., columns] for columns in spans)


def _similarities(embedding: Tensor, dilation: int) -> Tensor:
    """Each cell's dot products with its 3x3 neighbours; four are shifted copies of others."""
    products = [(embedding * each).sum(1, True) for each in islice(_around(embedding, dilation), 5)]
    products += [list(_around(products[8 - place], dilation))[place] for place in range(5, 9)]
    return torch.cat(products, dim=1)


def _projection(channels: int, width: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.BatchNorm2d(channels), nn.Conv2d(channels, width, stride, stride, bias=False)
    )


def _body(width: int, dilations: tuple[int, ...]) -> nn.Sequential:
    layers: list[nn.Module] = [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    for dilation in dilations:
        layers += [nn.Conv2d(width, width, 3, 1, dilation, dilation, bias=False)]
        layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def _weight_files(path: Path | str | None, *, needs_stem: bool) -> tuple[Path, Path | None]:
    """DINOv2's file, and MobileNetV3's if there is one. A string is a name on the hub."""
    if not isinstance(path, Path):
        tokens_file = download(path or dinov2.HUB_WEIGHTS)
        return tokens_file, download(BACKBONES["mobilenetv3"].hub_weights) if needs_stem else None
    if not path.is_dir():
        return path, None
    files = sorted(each for each in path.rglob("*") if each.suffix in (".safetensors", ".pth"))
    tokens = [file for file in files if dinov2.holds_dinov2(read_tensors(file))]
    others = [file for file in files if file not in tokens]
    if len(tokens) != 1 or len(others) > 1:
        raise ModelError(
            f"{path} holds {len(tokens)} files of DINOv2 weights and {len(others)} others; it must "
            f"hold model.safetensors of {dinov2.HUB_WEIGHTS}, and MobileNetV3's file"
        )
    return tokens[0], next(iter(others), None)
