"""Random training crops, cut from an image and its mask together."""

import math

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from fcnkit.data.dataset import Split
from fcnkit.runtime.images import resize_image, resize_mask
from fcnkit.runtime.sizes import Size
from fcnkit.runtime.spec import ModelSpec
from fcnkit.runtime.voc import VOID
from fcnkit.train.recipe import Recipe

SCALES = (0.6, 1.5)


class Crops(Dataset[tuple[Tensor, Tensor]]):
    """Items are a uint8 3xHxW crop and its HxW labels. A small image is padded with void."""

    def __init__(self, split: Split, spec: ModelSpec, recipe: Recipe) -> None:
        self._split, self._max_side, self._augment = split, spec.max_side, recipe.augment
        fill = {tv_tensors.Image: [round(255 * mean) for mean in spec.mean], tv_tensors.Mask: VOID}
        steps = [v2.RandomCrop(recipe.crop, pad_if_needed=True, fill=fill)]
        if recipe.augment:
            steps += [v2.RandomHorizontalFlip(), v2.ColorJitter(0.3, 0.3, 0.3)]
        self._transform = v2.Compose(steps)

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, labels = self._split[index]
        size = Size(*labels.shape).shrunk(self._max_side)
        if self._augment:
            scale = torch.empty(()).uniform_(*map(math.log, SCALES)).exp().item()
            size = Size(*(max(1, round(side * scale)) for side in size))
        crop, mask = self._transform(
            tv_tensors.Image(torch.tensor(resize_image(image, size)).permute(2, 0, 1)),
            tv_tensors.Mask(torch.tensor(resize_mask(labels, size))),
        )
        return crop.as_subclass(Tensor), mask.as_subclass(Tensor)
