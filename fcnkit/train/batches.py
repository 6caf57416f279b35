"""An epoch's batches: which images, in what order, and objects pasted between crops."""

import os
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fcnkit.core.spec import ModelSpec
from fcnkit.train.crops import Batch, Crops, Visit
from fcnkit.train.distributed import World
from fcnkit.train.examples import TrainingSet
from fcnkit.train.recipe import Recipe

MAX_WORKERS = 8
COPY_PASTE_SHARE = 0.5  # the share of crops that get an object from another


class Batches:
    """An epoch depends only on the seed and its number, so a resumed run sees the same."""

    def __init__(self, split: TrainingSet, spec: ModelSpec, recipe: Recipe, world: World) -> None:
        self._crops, self._recipe, self._world = Crops(split, spec, recipe), recipe, world
        self.rarity, self.coverage = self._crops.rarity, self._crops.coverage
        self.crop = self._crops.size
        present = split.class_pixels > 0
        scarcity = (present / np.sqrt(np.maximum(present.sum(axis=0), 1))).max(axis=1)
        scarcity = np.maximum(scarcity, 1 / np.sqrt(len(split)))
        is_void = ~present.any(axis=1)  # as unlabelled images are without pseudo-labels
        scarcity[is_void] = scarcity[~is_void].mean() if present.any() else 1
        self._shares = np.cumsum(scarcity if recipe.augment else np.ones(len(split)))
        self._visit_count = -(-len(split) // world.size)
        self.crop_count = self._visit_count * self._crops.count  # for each process
        self._visits: list[Visit] = []
        # On a CPU the network needs every core, and decoding is a small part of a step.
        cores = (os.cpu_count() or 1) // world.local_size
        workers = min(MAX_WORKERS, max(cores - 1, 0)) if world.device.type == "cuda" else 0
        self._loader = DataLoader(
            self._crops, None, sampler=self._visits, num_workers=workers,
            persistent_workers=workers > 0, generator=torch.Generator(),
        )  # fmt: skip

    def __len__(self) -> int:
        return -(-self.crop_count // self._recipe.crops_a_step)

    def epoch(self, number: int) -> Iterator[Batch]:
        random = np.random.default_rng([self._recipe.seed, number])
        total = self._visit_count * self._world.size
        # Evenly spaced draws: one visit each if all images are alike, more for scarce classes.
        draws = (np.arange(total) + random.random()) / total * self._shares[-1]
        images = random.permutation(np.searchsorted(self._shares, draws)).tolist()
        visits = list(map(Visit, images, random.integers(1 << 62, size=total).tolist()))
        self._visits[:] = visits[self._world.rank :: self._world.size]

        pool: list[tuple[Tensor, ...]] = []  # so that a batch mixes the crops of several visits
        arriving = (crop for visit in self._loader for crop in zip(*visit, strict=True))
        for step in range(len(self)):
            size = (self.crop_count + step) // len(self)  # no batch is left with one crop
            while len(pool) < size * self._crops.count and (crop := next(arriving, None)):
                pool.append(crop)
            taken = [pool.pop(random.integers(len(pool))) for _ in range(size)]
            batch = Batch(*map(torch.stack, zip(*taken, strict=True)))
            pastes = self._recipe.augment and self._recipe.preset.copy_paste
            yield self._pasted(batch, random) if pastes else batch

    def _pasted(self, batch: Batch, random: np.random.Generator) -> Batch:
        """A network that sees each object in one scene only learns the scene."""
        rarity, (crops, labels, _) = self._crops.rarity, batch
        others = Batch(*(part.roll(1, 0) for part in batch))
        for row in np.flatnonzero(random.random(len(crops)) < COPY_PASTE_SHARE):
            counts = others.labels[row].flatten().bincount(minlength=256)[: len(rarity)].numpy()
            appeal = rarity * (counts > 0) * (rarity > rarity.min())
            if appeal.any():
                region = others.labels[row] == random.choice(len(appeal), p=appeal / appeal.sum())
                crops[row] = torch.where(region[..., None], others.crops[row], crops[row])
                labels[row] = torch.where(region, others.labels[row], labels[row])
        return batch
