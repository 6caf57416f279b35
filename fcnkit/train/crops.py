"""Random training crops, cut from an image and its mask together."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset
from torchvision.transforms import v2

from fcnkit.core.images.arrays import Pixels, own_rgb, resize_image
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import VOID
from fcnkit.train.examples import TrainingSet
from fcnkit.train.recipe import Recipe

SEEKING = 0.5  # the share of crops that are placed on a class, the rarer the likelier
MAX_CROPS_A_VISIT = 8
TARGET_STRIDE = 16


class Batch(NamedTuple):
    crops: Tensor  # NxHxWx3 RGB bytes
    labels: Tensor  # NxHxW
    teacher_targets: Tensor  # NxCxhxw at TARGET_STRIDE; the last plane is 0 on padding


class Visit(NamedTuple):
    """One decoding of an image. Its seed alone decides the crops, whichever process cuts them."""

    image: int
    seed: int


class _Window(NamedTuple):
    source: tuple[slice, ...]  # of the image
    target: tuple[slice, ...]  # of the crop
    mirrored: bool


def _crops_a_visit(sizes: Sequence[Size], area: float, crop: Size) -> int:
    """A large image costs more to decode than a crop does to learn from, so it gives several."""
    decoded = np.median([math.prod(size) for size in sizes])
    wanted = max(area / math.prod(crop) / 4, decoded / math.prod(crop) / 32)
    return int(np.clip(wanted, 1, MAX_CROPS_A_VISIT))


class Crops(Dataset[Batch]):
    """Maps a visit to its crops. A small image is padded with void."""

    def __init__(self, split: TrainingSet, spec: ModelSpec, recipe: Recipe) -> None:
        self._split, self._scaling, self._recipe = split, spec.scaling, recipe
        self.size = recipe.crop_for(split.sizes, spec.scaling)
        self._grey = torch.tensor(spec.padding, dtype=torch.uint8)
        self._colour = v2.ColorJitter(0.3, 0.3, 0.3)
        self._may_mirror = not any(
            re.search(r"(?<![a-z])[Ll]eft|Left|LEFT", name) for name in spec.classes
        )
        self.rarity = 1 / np.sqrt(np.maximum(split.class_pixels.sum(axis=0), 1))
        self._appeal = self.rarity * (split.class_pixels > 0)
        area = float(np.median([math.prod(self._scaling.run_size(size)) for size in split.sizes]))
        self.count = _crops_a_visit(split.sizes, area, self.size)
        self.coverage = min(self.count * math.prod(self.size) / area, 1)  # by one visit

    def __getitem__(self, visit: Visit) -> Batch:
        split, random = self._split, np.random.default_rng(visit.seed)
        image, labels = split[visit.image]
        targets = split.teacher_targets(visit.image)
        windows = [
            self._window(labels, self._appeal[visit.image], random) for _ in range(self.count)
        ]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(visit.seed)
            parts = [
                (*self._cut(image, labels, each), self._cut_targets(targets, labels.shape, each))
                for each in windows
            ]
        return Batch(*map(torch.stack, map(list, zip(*parts, strict=True))))

    def _window(self, labels: Pixels, appeal: np.ndarray, random: np.random.Generator) -> _Window:
        size, augment = np.array(labels.shape), self._recipe.augment
        scale = max(self._scaling.run_size(Size(*labels.shape))) / size.max()
        scale *= math.exp(random.uniform(*np.log(self._recipe.preset.scales))) if augment else 1
        extent = np.minimum(np.round(np.divide(self.size, scale)), size).astype(int)
        corner = random.integers(size - extent + 1)
        if augment and appeal.any() and random.random() < SEEKING:
            region = labels == random.choice(len(appeal), p=appeal / appeal.sum())
            if (rows := np.flatnonzero(region.any(axis=1))).size:
                row = random.choice(rows)
                pixel = np.array([row, random.choice(np.flatnonzero(region[row]))])
                corner = np.clip(pixel - random.uniform(0.1, 0.9, 2) * extent, 0, size - extent)
        shape = np.clip(np.round(extent * scale), 1, self.size).astype(int)
        place = random.integers(self.size - shape + 1)
        mirrored = augment and self._may_mirror and random.random() < 0.5
        return _Window(_slices(corner, extent), _slices(place, shape), mirrored)

    def _cut(self, image: Pixels, labels: Pixels, window: _Window) -> tuple[Tensor, Tensor]:
        """The window is cut before it is resized, so the cost is not the whole image's."""
        crop = self._grey.expand(*self.size, 3).clone()
        mask = torch.full(self.size, VOID, dtype=torch.uint8)
        shape, nearest = list(mask[window.target].shape), v2.InterpolationMode.NEAREST_EXACT
        resized = resize_image(own_rgb(image[window.source]), Size(*shape))
        pixels = torch.from_numpy(resized).permute(2, 0, 1)
        piece = v2.functional.resize(torch.tensor(labels[window.source])[None], shape, nearest)[0]
        if self._recipe.augment:
            pixels = self._colour(pixels.contiguous())
        if window.mirrored:
            pixels, piece = pixels.flip(-1), piece.flip(-1)
        crop[window.target], mask[window.target] = pixels.permute(1, 2, 0), piece
        return crop, mask

    def _cut_targets(self, targets: Tensor, size: Sequence[int], window: _Window) -> Tensor:
        cells = [side // TARGET_STRIDE for side in self.size]
        axes: list[Tensor] = []
        inside = []
        for count, side, source, target in zip(cells, size, *window[:2], strict=True):
            along = ((torch.arange(count) + 0.5) * TARGET_STRIDE - target.start) / (
                target.stop - target.start
            )
            inside.append((along >= 0) & (along < 1))
            along = 1 - along if window.mirrored and axes else along
            axes.append(2 * (source.start + along * (source.stop - source.start)) / side - 1)
        grid = torch.stack(torch.meshgrid(*axes[::-1], indexing="xy"), dim=-1)[None]
        sampled = functional.grid_sample(
            targets[None], grid, padding_mode="border", align_corners=False
        )
        return torch.cat([sampled[0], torch.outer(*inside)[None]])


def _slices(starts: np.ndarray, lengths: np.ndarray) -> tuple[slice, ...]:
    pairs = zip(starts.astype(int).tolist(), lengths.tolist(), strict=True)
    return tuple(slice(start, start + length) for start, length in pairs)
