"""The training loop."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional
from torch.utils.data import DataLoader
from tqdm import tqdm

from fcnkit.data.dataset import Split
from fcnkit.models import Checkpoint
from fcnkit.models.reference import best_classes, standardise
from fcnkit.runtime.confusion import Confusion
from fcnkit.runtime.errors import CheckFailedError, SetupError
from fcnkit.runtime.voc import VOID
from fcnkit.train.crops import Crops
from fcnkit.train.recipe import Recipe, fastest_dtype

MAX_WORKERS = 8


@dataclass(frozen=True)
class Epoch:
    """Figures over the training crops of one epoch."""

    number: int
    loss: float
    pixel_accuracy: float
    miou: float


def fit(
    checkpoint: Checkpoint, split: Split, recipe: Recipe, device: torch.device
) -> Iterator[Epoch]:
    """Train the checkpoint's model in place, pausing after each epoch with it in eval mode."""
    model, spec = checkpoint.model, checkpoint.spec
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    loader = crop_loader(Crops(split, spec, recipe), recipe, device)
    optimiser, schedule = recipe.optimiser(model, recipe.epochs * len(loader))
    dtype = fastest_dtype(device)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    for number in range(1, recipe.epochs + 1):
        model.train()
        confusion, total_loss = Confusion(len(spec.classes)), 0.0
        bar = tqdm(loader, f"epoch {number}/{recipe.epochs}", leave=False, disable=None)
        for step, (crops, labels) in enumerate(bar, start=1):
            inputs = standardise(crops.to(device, non_blocking=True), spec)
            targets = labels.to(device, non_blocking=True).long()
            optimiser.zero_grad()
            try:
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    scores = model(inputs.contiguous(memory_format=torch.channels_last))
                loss = _loss(scores, targets)
                scaler.scale(loss).backward()
            except torch.OutOfMemoryError as error:
                raise SetupError(
                    f"the GPU has too little memory for {recipe.batch_size} crops of "
                    f"{recipe.crop}; lower --batch-size or --crop"
                ) from error
            scaler.step(optimiser)
            scaler.update()
            schedule.step()

            total_loss += loss.item()
            if not math.isfinite(total_loss):
                raise CheckFailedError(
                    f"the loss became {total_loss} in epoch {number}, so no model was saved; "
                    "the likely cause is too high a learning rate: lower --lr"
                )
            # Every fourth row and column is plenty for a running figure.
            confusion.add(labels[:, ::4, ::4].numpy(), best_classes(scores.detach()[..., ::4, ::4]))
            bar.set_postfix_str(f"loss {total_loss / step:.3f}, mIoU {confusion.miou:.1%}")
        model.eval()
        yield Epoch(number, total_loss / len(loader), confusion.pixel_accuracy, confusion.miou)


def _loss(scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Mean cross-entropy of the labelled pixels; 0, not NaN, for a batch that is all void."""
    by_pixel = scores.float().permute(0, 2, 3, 1).flatten(0, 2)  # no copy when channels are last
    total = functional.cross_entropy(
        by_pixel, targets.flatten(), ignore_index=VOID, reduction="sum"
    )
    return total / (targets != VOID).sum().clamp(min=1)


def crop_loader(
    crops: Crops, recipe: Recipe, device: torch.device
) -> DataLoader[tuple[torch.Tensor, torch.Tensor]]:
    # On a CPU the network needs every core, and decoding is a small part of a step.
    on_gpu = device.type == "cuda"
    workers = min(MAX_WORKERS, (os.cpu_count() or 1) - 1) if on_gpu else 0
    return DataLoader(
        crops,
        batch_size=recipe.batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=on_gpu,
    )
