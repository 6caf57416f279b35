"""How a model is trained: the settings, and the optimiser and number type that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from fcnkit.core.errors import InputError, check_choice
from fcnkit.core.sizes import GRID, Size
from fcnkit.models import FCN

# Learning rate and weight decay, where the user gives none.
OPTIMIZERS = {"adamw": (3e-3, 0.01), "sgd": (0.01, 0.001)}
GENTLE_RATE = 1 / 30  # of the learning rate, for layers that start out useful
WARM_UP = 0.15  # of all steps
SAFE_PASSES, SAFE_STEPS = 5, 400  # a run within either keeps all that its backbone learned
CROP = Size(320, 320)
# The default epochs are SCHEDULE / crops in an epoch ** 0.68, so more data gets more steps in all.
SCHEDULE, TAUGHT_SCHEDULE, MIN_EPOCHS, MAX_EPOCHS = 1100, 2800, 12, 100


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int | None = None  # None: as the size of the data suggests
    batch_size: int | None = None  # None: 8, or 16 with a teacher
    crop: Size | None = None  # None: CROP, or less for small images
    optimizer: str = "adamw"
    learning_rate: float | None = None
    weight_decay: float | None = None
    augment: bool = True
    pretrained: bool = True
    seed: int = 0
    unlabelled: Path | None = None  # a folder of images, or a video
    teacher: str | None = None  # a DINOv2 model's name on the hub, or its folder

    def __post_init__(self) -> None:
        check_choice("the optimizer", self.optimizer, OPTIMIZERS)
        if self.unlabelled and self.is_classic:
            raise InputError("--unlabelled needs the default optimizer; drop --optimizer sgd")
        if self.teacher and not self.unlabelled:
            raise InputError("--teacher labels the images of --unlabelled; add that, or drop it")
        if self.crop and (self.crop != self.crop.padded() or max(self.crop) == GRID):
            raise InputError(
                f"the crop is {self.crop.spelled_out()}; its sides must be multiples of {GRID}, "
                f"one of them {2 * GRID} or more, such as 320x480"
            )
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise InputError(f"the learning rate is {self.learning_rate}; it must be above 0")
        if self.weight_decay is not None and not 0 <= self.weight_decay < math.inf:
            raise InputError(f"the weight decay is {self.weight_decay}; it must be 0 or more")

    @property
    def is_classic(self) -> bool:
        """SGD brings the tutorials' plain loss, and their last weights."""
        return self.optimizer == "sgd"

    @property
    def is_gentle(self) -> bool:
        """Whether to keep the early layers, and BatchNorm's statistics, as they came."""
        return self.pretrained and not self.is_classic

    @property
    def crops_a_step(self) -> int:
        return self.batch_size or (16 if self.unlabelled else 8)

    @property
    def fixed_stride(self) -> int:
        """A gentle run leaves the layers up to this stride as ImageNet taught them."""
        return 8 if self.unlabelled else 4

    @property
    def scales(self) -> tuple[float, float]:
        return (0.75, 1.33) if self.unlabelled else (0.6, 1.5)

    @property
    def pastes(self) -> bool:
        """Not with a teacher, whose features describe each object in its own scene."""
        return self.augment and not self.unlabelled

    @property
    def settling_epochs(self) -> int:
        """In which the head alone adapts to a backbone that has been drawn back."""
        return 1 if self.unlabelled else 3

    def epochs_for(self, crops_an_epoch: int) -> int:
        fitting = round((TAUGHT_SCHEDULE if self.unlabelled else SCHEDULE) / crops_an_epoch**0.68)
        return self.epochs or min(max(fitting, MIN_EPOCHS), MAX_EPOCHS)

    def kept_share(self, passes: float, steps: int) -> float:
        """How much of its change the backbone keeps at the end. A long run on few images learns
        them by heart, and weights part of the way back from there do better on new ones.

        `passes` is how often the run sees each pixel.
        """
        if not self.is_gentle:
            return 1
        return min(math.sqrt(max(SAFE_PASSES / passes, SAFE_STEPS / steps)), 1)

    def crop_for(self, sizes: Sequence[Size], max_side: int | None) -> Size:
        usual = np.median([size.shrunk(max_side) for size in sizes], axis=0)
        fitting = Size(*np.clip(usual, 2 * GRID, CROP).astype(int).tolist()).padded()
        return self.crop or fitting

    def optimiser(
        self, model: FCN, mimic: torch.nn.Module | None, steps: int, settling_steps: int
    ) -> tuple[Optimizer, LRScheduler]:
        """SGD at one constant rate, as tutorials have it, or AdamW with warm-up and decay."""
        rate, decay = OPTIMIZERS[self.optimizer]
        rate = rate if self.learning_rate is None else self.learning_rate
        decay = decay if self.weight_decay is None else self.weight_decay
        if self.is_classic:
            sgd = SGD(model.parameters(), lr=rate, weight_decay=decay)
            return sgd, LambdaLR(sgd, lambda _: 1.0)

        # AdamW moves every weight by about the rate, so a layer with thousands of inputs, or one
        # that starts as ImageNet's or as the bilinear kernel, needs a lower one.
        has_batch_norm = any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())
        from_scratch = not self.pretrained and has_batch_norm
        upsamplers = [*model.doublings.parameters(), *model.upsample.parameters()]
        scorers = [*model.score.parameters(), *model.skips.parameters()]
        slower = list(model.backbone.up_to(16).parameters()) if mimic and self.is_gentle else []
        others = [each for each in model.backbone.parameters() if each not in set(slower)]
        gentle = GENTLE_RATE * model.backbone.rate_factor()
        groups = [
            (slower, gentle / 2),
            (others, 1 / 3 if from_scratch else gentle),
            (list(mimic.parameters()) if mimic else [], 2 / 3),
            (upsamplers, GENTLE_RATE),
            (scorers, min(512 / model.backbone.channels[32], 1 if has_batch_norm else 0.1)),
        ]
        adamw = AdamW(
            [{"params": group, "lr": rate * part} for group, part in groups if group],
            weight_decay=decay,
            fused=True,
        )

        def share(step: int) -> float:
            if step < steps:
                return one_cycle((step + 0.5) / steps)
            return one_cycle(min((step - steps + 0.5) / max(settling_steps, 1), 1))

        return adamw, LambdaLR(adamw, share)


def one_cycle(progress: float) -> float:
    if progress < WARM_UP:
        return progress / WARM_UP
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2
