"""How a model is trained: the settings, and the optimiser and number type that follow from them."""

import math
from dataclasses import dataclass

import torch
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from fcnkit.models import FCN
from fcnkit.runtime.errors import InputError, check_choice
from fcnkit.runtime.sizes import GRID, Size

# Learning rate and weight decay, where the user gives none.
OPTIMIZERS = {"adamw": (3e-3, 0.01), "sgd": (0.01, 0.001)}
GENTLE_RATE = 1 / 30  # of the learning rate, for layers that start out useful
WARM_UP = 0.15  # of all steps


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int = 24
    batch_size: int = 8
    crop: Size = Size(320, 320)  # noqa: RUF009  (immutable)
    optimizer: str = "adamw"
    learning_rate: float | None = None
    weight_decay: float | None = None
    augment: bool = True
    pretrained: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("the optimizer", self.optimizer, OPTIMIZERS)
        if self.crop != self.crop.padded() or max(self.crop) == GRID:
            raise InputError(
                f"the crop is {self.crop.spelled_out()}; its sides must be multiples of {GRID}, "
                f"one of them {2 * GRID} or more, such as 320x480"
            )
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise InputError(f"the learning rate is {self.learning_rate}; it must be above 0")
        if self.weight_decay is not None and not 0 <= self.weight_decay < math.inf:
            raise InputError(f"the weight decay is {self.weight_decay}; it must be 0 or more")

    def optimiser(self, model: FCN, steps: int) -> tuple[Optimizer, LRScheduler]:
        """SGD at one constant rate, as tutorials have it, or AdamW with warm-up and decay."""
        rate, decay = OPTIMIZERS[self.optimizer]
        rate = rate if self.learning_rate is None else self.learning_rate
        decay = decay if self.weight_decay is None else self.weight_decay
        if self.optimizer == "sgd":
            sgd = SGD(model.parameters(), lr=rate, weight_decay=decay)
            return sgd, LambdaLR(sgd, lambda _: 1.0)

        # AdamW moves every weight by about the rate, so a layer with thousands of inputs, or one
        # that starts as ImageNet's or as the bilinear kernel, needs a lower one.
        has_batch_norm = any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())
        from_scratch = not self.pretrained and has_batch_norm
        upsamplers = [*model.doublings.parameters(), *model.upsample.parameters()]
        scorers = [*model.score.parameters(), *model.skips.parameters()]
        groups = [
            (list(model.backbone.parameters()), 1 / 3 if from_scratch else GENTLE_RATE),
            (upsamplers, GENTLE_RATE),
            (scorers, 1 if has_batch_norm else 3 * GENTLE_RATE),
        ]
        adamw = AdamW(
            [{"params": group, "lr": rate * share} for group, share in groups if group],
            weight_decay=decay,
            fused=True,
        )
        return adamw, LambdaLR(adamw, lambda step: one_cycle((step + 0.5) / steps))


def one_cycle(progress: float) -> float:
    if progress < WARM_UP:
        return progress / WARM_UP
    return (1 + math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))) / 2


def fastest_dtype(device: torch.device) -> torch.dtype:
    """A 16-bit type only where the processor has instructions for it; emulated, it is slower."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if features.get("avx512_bf16") else torch.float32
