"""The training loop."""

import copy
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import tqdm

from fcnkit.core.confusion import Confusion
from fcnkit.core.errors import CheckFailedError
from fcnkit.models import Checkpoint, TrainableNetwork
from fcnkit.models.reference import standardise
from fcnkit.train.batches import Batches
from fcnkit.train.crops import Batch
from fcnkit.train.distributed import World
from fcnkit.train.examples import TrainingSet
from fcnkit.train.frozen_backbone import FrozenBackbone, Key
from fcnkit.train.objective import Objective, Teacher
from fcnkit.train.recipe import FROZEN_BACKBONE, Recipe
from fcnkit.train.step import Step

AVERAGED_SHARE = 0.1  # the weights' moving average looks back over about so much of the run
LINEAR_RATE = 5 / 3  # of the learning rate, for fitting linear scores on their own
TEACHER_RATE = 2 / 3  # of the learning rate, for a teacher's own layers


class DivergedError(CheckFailedError):
    pass


@dataclass(frozen=True)
class Epoch:
    """Figures over the training crops of one epoch."""

    epoch: int
    loss: float
    pixel_accuracy: float
    miou: float
    crops_per_second: float


class Trainer:
    """Trains the checkpoint's model in place, an epoch at a time."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        examples: TrainingSet,
        recipe: Recipe,
        world: World,
        teacher: Teacher | None = None,
    ) -> None:
        self._model, self._spec = checkpoint.trainable, checkpoint.spec
        self._frozen = None
        has_fitted_scores = bool(self._model.linear_scores) and recipe.freezes_early_layers
        if has_fitted_scores and not recipe.preset.fine_tunes_transformer:
            self._frozen = FrozenBackbone(self._model.backbone, self._spec, world)
            recipe = replace(recipe, preset=FROZEN_BACKBONE)
        self._recipe, self._world = recipe, world
        self._objective = Objective(self._model, teacher or Teacher(), dice=not recipe.is_classic)
        self._objective.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if recipe.freezes_early_layers:
            self._model.freeze_up_to(recipe.preset.frozen_stride)
        self._batches = Batches(examples, self._spec, recipe, world)
        if has_fitted_scores:  # as the linear scores are fitted
            self._objective.weight_rare_classes(self._batches.rarity)
        self.crops_an_epoch = self._batches.crop_count * world.size
        self._main_epochs = recipe.epochs_for(self.crops_an_epoch)
        self.steps = steps = self._main_epochs * len(self._batches)
        self._kept_share = recipe.kept_share(self._main_epochs * self._batches.coverage, steps)
        head_epochs = recipe.preset.head_epochs if self._kept_share < 1 else 0
        self.epochs = self._main_epochs + head_epochs
        self._new_epochs = math.ceil(recipe.preset.new_crops_share * self.epochs)
        self._start = copy.deepcopy(self._model.backbone) if head_epochs else None
        groups = self._model.parameter_groups(
            pretrained=recipe.pretrained, half_rate_stride=recipe.preset.half_rate_stride
        )
        groups.append((list(self._objective.teacher.parameters()), TEACHER_RATE))
        self._optimiser, self._schedule = recipe.optimiser(
            groups, steps, head_epochs * len(self._batches)
        )
        memory = 1 if recipe.is_classic else max(AVERAGED_SHARE * steps, 1)
        self._average = AveragedModel(
            self._model, multi_avg_fn=get_ema_multi_avg_fn(1 - 1 / memory), use_buffers=True
        )
        self._step = Step(self._objective, self._optimiser)
        if world.size > 1:
            self._step.distribute()

    @property
    def result(self) -> TrainableNetwork:
        """The averaged weights so far, in eval mode."""
        assert isinstance(self._average.module, TrainableNetwork)
        return self._average.module.eval()

    def describe(self) -> str:
        recipe = self._recipe
        return (
            f"{self.epochs} epochs, {recipe.crops_a_step} crops of {self._batches.crop} a step, "
            f"{recipe.optimizer} at {recipe.rate:g}, seed {recipe.seed}"
        )

    def run(self, deadline: float = math.inf) -> TrainableNetwork:
        """With no log and no resuming. No epoch starts after the deadline, but for the first."""
        self.fit_linear_scores()
        for number in range(1, self.epochs + 1):
            self.run_epoch(number)
            if time.monotonic() > deadline:
                break
        return self.result

    def fit_linear_scores(self) -> None:
        """Before the first epoch. Only a network with a frozen backbone has them."""
        if self._frozen and (layer := self._model.linear_scores):
            epochs = map(self._keyed_batches, range(1, self._new_epochs + 1))
            count = self._new_epochs * len(self._batches)
            batches = tqdm(
                itertools.chain.from_iterable(epochs), "fitting the linear scores", count,
                leave=False, disable=None if self._world.is_main else True,
            )  # fmt: skip
            self._frozen.fit(layer, batches, count, LINEAR_RATE * self._recipe.rate)

    def run_epoch(self, number: int) -> Epoch:
        world, began = self._world, time.perf_counter()
        if number > self._main_epochs and self._start:
            self._begin_head_fine_tuning(self._start, is_first=number == self._main_epochs + 1)
        torch.manual_seed(hash((self._recipe.seed, number, world.rank)) % 2**63)
        self._model.train()
        if self._recipe.freezes_early_layers:
            self._model.freeze_statistics()
        confusion, total_loss = Confusion(len(self._spec.classes)), 0.0
        bar = tqdm(
            self._keyed_batches(number), f"epoch {number}/{self.epochs}", len(self._batches),
            leave=False, disable=None if world.is_main else True,
        )  # fmt: skip
        for step, (key, batch) in enumerate(bar, start=1):
            total_loss += self._learn(key, batch, confusion)
            bar.set_postfix_str(f"loss {total_loss / step:.3f}, mIoU {confusion.miou:.1%}")
            if not math.isfinite(total_loss) and world.size == 1:
                break
        losses, confusions = zip(*world.gather((total_loss, confusion)), strict=True)
        loss, confusion = sum(losses) / world.size / len(self._batches), Confusion.of(confusions)
        if not math.isfinite(loss):
            raise DivergedError(
                f"the loss became {loss} in epoch {number}, so no model was saved; "
                "the likely cause is too high a learning rate: lower --lr"
            )
        rate = self.crops_an_epoch / (time.perf_counter() - began)
        return Epoch(number, loss, confusion.pixel_accuracy, confusion.miou, rate)

    def state(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _begin_head_fine_tuning(self, start: nn.Module, is_first: bool) -> None:
        """Interpolate the averaged backbone with its start, and freeze it."""
        if is_first:
            self._model.load_state_dict(self.result.state_dict())
            for weight, first in zip(
                self._model.backbone.parameters(), start.parameters(), strict=True
            ):
                weight.detach().lerp_(first.detach(), 1 - self._kept_share)
        self._model.backbone.requires_grad_(False)
        self._average.multi_avg_fn, self._start = get_ema_multi_avg_fn(0), None
        self._objective.stop_distilling()
        self._objective.weight_rare_classes(self._batches.rarity)
        if self._world.size > 1:
            self._step.distribute()

    def _keyed_batches(self, epoch: int) -> Iterator[tuple[Key, Batch]]:
        first = (epoch - 1) % self._new_epochs + 1
        return (((first, step), batch) for step, batch in enumerate(self._batches.epoch(first)))

    def _parts(self) -> dict[str, Any]:
        return {
            "model": self._objective, "average": self._average, "optimiser": self._optimiser,
            "schedule": self._schedule, "scaler": self._step.scaler,
        }  # fmt: skip

    def _learn(self, key: Key, batch: Batch, confusion: Confusion) -> float:
        crops, labels, targets = (part.to(self._world.device) for part in batch)
        inputs = standardise(crops.permute(0, 3, 1, 2), self._spec)
        cached = self._frozen.features(key, batch.crops) if self._frozen else None
        loss, labels, best = self._step(inputs, labels, targets, cached)
        self._schedule.step()
        self._average.update_parameters(self._model)
        confusion.add(labels.cpu().numpy(), best.cpu().numpy())
        return loss.item()
