"""Recovering a pruned network's accuracy, with the unpruned one as its teacher."""

import itertools
from time import monotonic

import torch
from torch import Tensor
from tqdm import tqdm

from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import VOID
from fcnkit.models import Network
from fcnkit.models.backbones import Backbone
from fcnkit.models.reference import standardise
from fcnkit.train.batches import Batches
from fcnkit.train.distillation.teachers import UnprunedTeacher
from fcnkit.train.distributed import World
from fcnkit.train.examples import TrainingSet
from fcnkit.train.objective import Objective
from fcnkit.train.recipe import Recipe, one_cycle
from fcnkit.train.step import Step

BATCH_SIZE = 8
LARGEST_CROP = Size(256, 256)
LEARNING_RATE = 1e-4
FAINT_BLEND = 0.1  # with more of another crop in it, a crop has no true mask


class BlendedCrops:
    """Endless batches of inputs and labels. Half of the crops are blended with another, since a few
    hundred images alone would soon be learned by heart."""

    def __init__(self, split: TrainingSet, spec: ModelSpec, device: torch.device) -> None:
        crop = Size(*map(min, Recipe().crop_for(split.sizes, spec.scaling), LARGEST_CROP))
        recipe = Recipe(batch_size=BATCH_SIZE, crop=crop, seed=int(torch.randint(1 << 31, ())))
        batches = Batches(split, spec, recipe, World(device))
        self.rarity, self._spec, self._device = batches.rarity, spec, device
        self._batches = itertools.chain.from_iterable(map(batches.epoch, itertools.count()))

    def __iter__(self) -> "BlendedCrops":
        return self

    def __next__(self) -> tuple[Tensor, Tensor]:
        crops, labels, _ = (part.to(self._device) for part in next(self._batches))
        inputs = standardise(crops.permute(0, 3, 1, 2), self._spec)
        blend = (torch.rand(len(inputs), 1, 1, 1, device=self._device) - 0.5).clamp(min=0)
        inputs = inputs.lerp(inputs.roll(1, 0), blend).contiguous(memory_format=torch.channels_last)
        return inputs, labels.masked_fill(blend[:, 0] > FAINT_BLEND, VOID)


def distil(student: Network, teacher: Network, crops: BlendedCrops, seconds: float) -> None:
    """For that long, match the teacher's scores and features, and the true masks: the teacher alone
    would pass on its neglect of small classes in shrunk images. BatchNorm keeps its statistics."""
    objective = Objective(student, UnprunedTeacher(teacher), dice=True).eval()
    objective.to(memory_format=torch.channels_last)
    objective.weight_rare_classes(crops.rarity)
    optimiser = torch.optim.AdamW(student.parameters(), weight_decay=0, fused=True)
    step = Step(objective, optimiser)
    backbones = (each for each in student.modules() if isinstance(each, Backbone))
    rate = LEARNING_RATE * max((each.rate_factor() for each in backbones), default=1)
    began = monotonic()
    with tqdm(total=round(seconds), desc="distilling", unit="s", leave=False, disable=None) as bar:
        while (spent := monotonic() - began) < seconds:
            optimiser.param_groups[0]["lr"] = rate * one_cycle(spent / seconds)
            step(*next(crops), None)
            bar.update(int(spent) - bar.n)
    student.zero_grad()
