"""How a model is trained: the settings, and the optimiser and number type that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from fcnkit.core.errors import InputError, check_choice
from fcnkit.core.scaling import Scaling
from fcnkit.core.sizes import GRID, Size
from fcnkit.models.network import ParameterGroups

# Learning rate and weight decay, where the user gives none.
OPTIMIZERS = {"adamw": (3e-3, 0.01), "sgd": (0.01, 0.001)}
WARM_UP = 0.15  # of all steps
# A run that is within either limit keeps all that its backbone learned.
SAFE_PASSES = 5
SAFE_STEPS = 400
MAX_EPOCHS = 100


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The settings that have no option, or that an option overrides."""

    batch_size: int = 8
    crop_side: int = 320
    min_epochs: int = 12
    length: int = 1100  # epochs are this / crops in an epoch ** 0.68: more data, more steps in all
    scales: tuple[float, float] = (0.6, 1.5)
    copy_paste: bool = True
    frozen_stride: int = 4  # a pretrained backbone is frozen up to this stride
    half_rate_stride: int = 0  # and learns at half the rate up to this one
    head_epochs: int = 3  # of head fine-tuning, once the backbone is interpolated with its start
    fine_tunes_transformer: bool = False  # its last blocks; otherwise it has FROZEN_BACKBONE
    new_crops_share: float = 1  # of the epochs; the later ones repeat their crops


# Repeated crops spare the backbone's work, which is most of a step.
FROZEN_BACKBONE = Preset(
    batch_size=4, crop_side=352, min_epochs=6, length=500, scales=(0.75, 1.33),
    copy_paste=False, frozen_stride=32, head_epochs=0, new_crops_share=0.4,
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int | None = None  # None: as the size of the data suggests
    batch_size: int | None = None  # None: the preset's
    crop: Size | None = None  # None: the preset's, or less for small images
    optimizer: str = "adamw"
    learning_rate: float | None = None
    weight_decay: float | None = None
    augment: bool = True
    pretrained: bool = True
    seed: int = 0
    preset: Preset = Preset()

    def __post_init__(self) -> None:
        check_choice("the optimizer", self.optimizer, OPTIMIZERS)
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
    def freezes_early_layers(self) -> bool:
        """BatchNorm's statistics are then frozen too."""
        return self.pretrained and not self.is_classic

    @property
    def crops_a_step(self) -> int:
        return self.batch_size or self.preset.batch_size

    @property
    def rate(self) -> float:
        return self.learning_rate or OPTIMIZERS[self.optimizer][0]

    def epochs_for(self, crops_an_epoch: int) -> int:
        fitting = round(self.preset.length / crops_an_epoch**0.68)
        return self.epochs or min(max(fitting, self.preset.min_epochs), MAX_EPOCHS)

    def kept_share(self, passes: float, steps: int) -> float:
        """How much of its change the backbone keeps at the end. A long run on few images learns
        them by heart, and weights interpolated with the pretrained ones do better on new images.

        `passes` is how often the run sees each pixel.
        """
        if not self.freezes_early_layers:
            return 1
        return min(math.sqrt(max(SAFE_PASSES / passes, SAFE_STEPS / steps)), 1)

    def crop_for(self, sizes: Sequence[Size], scaling: Scaling) -> Size:
        usual = np.median([scaling.run_size(size) for size in sizes], axis=0)
        fitting = Size(
            *np.clip(usual, 2 * GRID, self.preset.crop_side).astype(int).tolist()
        ).padded()
        return self.crop or fitting

    def optimiser(
        self, groups: ParameterGroups, steps: int, head_steps: int
    ) -> tuple[Optimizer, LRScheduler]:
        """SGD at one constant rate, as tutorials have it, or AdamW with warm-up and decay."""
        rate, decay = self.rate, OPTIMIZERS[self.optimizer][1]
        decay = decay if self.weight_decay is None else self.weight_decay
        if self.is_classic:
            sgd = SGD([each for group, _ in groups for each in group], lr=rate, weight_decay=decay)
            return sgd, LambdaLR(sgd, lambda _: 1.0)

        adamw = AdamW(
            [{"params": group, "lr": rate * part} for group, part in groups if group],
            weight_decay=decay,
            fused=True,
        )

        def share(step: int) -> float:
            if step < steps:
                return one_cycle((step + 0.5) / steps)
            return one_cycle(min((step - steps + 0.5) / max(head_steps, 1), 1))

        return adamw, LambdaLR(adamw, share)


def one_cycle(progress: float) -> float:
    if progress < WARM_UP:
        return progress / WARM_UP
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2
