"""The training loop."""

import copy
import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import tqdm

from fcnkit.core.confusion import Confusion
from fcnkit.core.errors import CheckFailedError
from fcnkit.models import FCN, Checkpoint
from fcnkit.models.reference import standardise
from fcnkit.train.arithmetic import fastest_arithmetic, fastest_dtype
from fcnkit.train.batches import Batches
from fcnkit.train.crops import Batch, Examples
from fcnkit.train.distributed import Team
from fcnkit.train.objective import Objective
from fcnkit.train.recipe import Recipe
from fcnkit.train.teaching.lessons import Lessons
from fcnkit.train.teaching.mimic import Mimic

AVERAGED_SHARE = 0.1  # the weights' moving average looks back over about so much of the run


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

    def __init__(self, checkpoint: Checkpoint, split: Examples, recipe: Recipe, team: Team) -> None:
        self._model, self._spec = checkpoint.fcn, checkpoint.spec
        self._recipe, self._team = recipe, team
        probe = split.probe if isinstance(split, Lessons) else None
        mimic = Mimic(self._model, probe) if probe else None
        self._objective = Objective(self._model, mimic, overlap=not recipe.is_classic)
        self._objective.to(team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if recipe.is_gentle:
            self._model.backbone.up_to(recipe.fixed_stride).requires_grad_(False)
        self._batches = Batches(split, self._spec, recipe, team)
        self._main_epochs = recipe.epochs_for(self._batches.crop_count * team.size)
        self.steps = steps = self._main_epochs * len(self._batches)
        self._kept_share = recipe.kept_share(self._main_epochs * self._batches.coverage, steps)
        settling = recipe.settling_epochs if self._kept_share < 1 else 0
        self.epochs = self._main_epochs + settling
        self._start = copy.deepcopy(self._model.backbone) if settling else None
        self._optimiser, self._schedule = recipe.optimiser(
            self._model, mimic, steps, settling * len(self._batches)
        )
        memory = 1 if recipe.is_classic else max(AVERAGED_SHARE * steps, 1)
        self._average = AveragedModel(
            self._model, multi_avg_fn=get_ema_multi_avg_fn(1 - 1 / memory), use_buffers=True
        )
        half = fastest_dtype(team.device) == torch.float16
        self._scaler = torch.amp.GradScaler(team.device.type, enabled=half)
        self._share_objective()

    @property
    def result(self) -> FCN:
        """The averaged weights so far, in eval mode."""
        assert isinstance(self._average.module, FCN)
        return self._average.module.eval()

    def run_epoch(self, number: int) -> Epoch:
        team, began = self._team, time.perf_counter()
        if number > self._main_epochs and self._start:
            self._begin_settling(self._start, is_first=number == self._main_epochs + 1)
        torch.manual_seed(hash((self._recipe.seed, number, team.rank)) % 2**63)
        self._model.train(not self._recipe.is_gentle)  # or BatchNorm keeps its statistics
        confusion, total_loss = Confusion(len(self._spec.classes)), 0.0
        bar = tqdm(
            self._batches.epoch(number), f"epoch {number}/{self.epochs}", len(self._batches),
            leave=False, disable=None if team.leads else True,
        )  # fmt: skip
        for step, batch in enumerate(bar, start=1):
            total_loss += self._step(batch, confusion)
            bar.set_postfix_str(f"loss {total_loss / step:.3f}, mIoU {confusion.miou:.1%}")
            if not math.isfinite(total_loss) and team.size == 1:
                break
        losses, confusions = zip(*team.gather((total_loss, confusion)), strict=True)
        loss, confusion = sum(losses) / team.size / len(self._batches), Confusion.of(confusions)
        if not math.isfinite(loss):
            raise DivergedError(
                f"the loss became {loss} in epoch {number}, so no model was saved; "
                "the likely cause is too high a learning rate: lower --lr"
            )
        rate = self._batches.crop_count * team.size / (time.perf_counter() - began)
        return Epoch(number, loss, confusion.pixel_accuracy, confusion.miou, rate)

    def state(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _share_objective(self) -> None:
        is_team = self._team.size > 1
        self._shared = DistributedDataParallel(self._objective) if is_team else self._objective

    def _begin_settling(self, start: nn.Module, is_first: bool) -> None:
        """Draw the averaged backbone back towards its start, and train only the head from there."""
        if is_first:
            self._model.load_state_dict(self.result.state_dict())
            for weight, first in zip(
                self._model.backbone.parameters(), start.parameters(), strict=True
            ):
                weight.detach().lerp_(first.detach(), 1 - self._kept_share)
        self._model.backbone.requires_grad_(False)
        self._average.multi_avg_fn, self._start = get_ema_multi_avg_fn(0), None
        self._objective.stop_mimicking()
        self._objective.lean_to_rare_classes(self._batches.rarity)
        self._share_objective()

    def _parts(self) -> dict[str, Any]:
        return {
            "model": self._objective, "average": self._average, "optimiser": self._optimiser,
            "schedule": self._schedule, "scaler": self._scaler,
        }  # fmt: skip

    def _step(self, batch: Batch, confusion: Confusion) -> float:
        crops, labels, hints = (part.to(self._team.device) for part in batch)
        self._optimiser.zero_grad()
        inputs = standardise(crops.permute(0, 3, 1, 2), self._spec)
        with fastest_arithmetic(self._model):
            loss, labels, best = self._shared(inputs, labels, hints)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._schedule.step()
        self._average.update_parameters(self._model)
        confusion.add(labels.cpu().numpy(), best.cpu().numpy())
        return loss.item()
