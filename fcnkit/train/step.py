"""One optimiser step, in the fastest arithmetic that the processor has."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fcnkit.train.folded_batch_norm import folded_forwards
from fcnkit.train.objective import Objective
from fcnkit.train.winograd import winograd_forwards


def fastest_dtype(device: torch.device) -> torch.dtype:
    """A 16-bit type only where the processor has instructions for it; emulated, it is slower."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if features.get("avx512_bf16") else torch.float32


@contextmanager
def fastest_arithmetic(model: nn.Module) -> Iterator[None]:
    """Within the block, the model's layers take their fastest forms."""
    device = next(model.parameters()).device
    dtype, forwards = fastest_dtype(device), dict(folded_forwards(model))
    if dtype == torch.float32 and device.type == "cpu":
        forwards.update(winograd_forwards(model))
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        with torch.autocast(device.type, dtype) if dtype != torch.float32 else nullcontext():
            yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


class Step:
    def __init__(self, objective: Objective, optimiser: torch.optim.Optimizer) -> None:
        self._objective: nn.Module = objective
        self._optimiser = optimiser
        device = next(objective.parameters()).device
        half = fastest_dtype(device) == torch.float16
        self.scaler = torch.amp.GradScaler(device.type, enabled=half)

    def distribute(self) -> None:
        """Average the gradients over the processes. Call it again after freezing any weights."""
        objective = getattr(self._objective, "module", self._objective)
        self._objective = DistributedDataParallel(objective)

    def __call__(self, *batch: Any) -> list[Tensor]:
        """Takes and returns what the objective does."""
        self._optimiser.zero_grad()
        with fastest_arithmetic(self._objective):
            loss, *rest = self._objective(*batch)
        self.scaler.scale(loss).backward()
        self.scaler.step(self._optimiser)
        self.scaler.update()
        return [loss, *rest]
