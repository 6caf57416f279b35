"""Teaching a pruned network to give the original's answers again."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from fcnkit.models import Network
from fcnkit.models.reference import standardise
from fcnkit.runtime.sizes import Size
from fcnkit.runtime.spec import ModelSpec
from fcnkit.train.arithmetic import fastest_arithmetic, fastest_dtype
from fcnkit.train.batches import Batches
from fcnkit.train.crops import Examples
from fcnkit.train.recipe import Recipe, one_cycle
from fcnkit.train.team import Team

RECIPE = Recipe(batch_size=8, crop=Size(256, 256))
LEARNING_RATE = 1e-4
TEMPERATURE = 2.0


def endless_inputs(split: Examples, spec: ModelSpec, device: torch.device) -> Iterator[Tensor]:
    """Batches of augmented crops, half of them blended with another: no labels are needed, and
    a few hundred images alone would soon be learned by heart."""
    batches = Batches(
        split, spec, replace(RECIPE, seed=int(torch.randint(1 << 31, ()))), Team(device)
    )
    for epoch in itertools.count():
        for crops, *_ in batches.epoch(epoch):
            inputs = standardise(crops.to(device).permute(0, 3, 1, 2), spec)
            blend = (torch.rand(len(inputs), 1, 1, 1, device=device) - 0.5).clamp(min=0)
            yield inputs.lerp(inputs.roll(1, 0), blend).contiguous(
                memory_format=torch.channels_last
            )


def distil(student: Network, teacher: Network, batches: Iterator[Tensor], seconds: float) -> None:
    """Match the teacher's scores and features for that long. BatchNorm keeps its statistics."""
    for model in (student, teacher):
        model.eval().to(memory_format=torch.channels_last)
    device = next(student.parameters()).device
    dtype = fastest_dtype(device)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    optimiser = torch.optim.AdamW(student.parameters(), weight_decay=0, fused=True)
    began = monotonic()
    with tqdm(total=round(seconds), desc="distilling", unit="s", leave=False, disable=None) as bar:
        while (spent := monotonic() - began) < seconds:
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * one_cycle(spent / seconds)
            optimiser.zero_grad()
            with fastest_arithmetic(student, teacher):
                loss = _mismatch(student, teacher, next(batches))
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            bar.update(int(spent) - bar.n)
    student.zero_grad()


def _mismatch(student: Network, teacher: Network, inputs: Tensor) -> Tensor:
    with torch.no_grad():
        wanted_features, wanted_scores = teacher.backbone_and_scores(inputs)
    features, scores = student.backbone_and_scores(inputs)
    wanted, given = (
        (each.float() / TEMPERATURE).log_softmax(1) for each in (wanted_scores, scores)
    )
    divergence = functional.kl_div(given, wanted, reduction="none", log_target=True).sum(1).mean()
    loss = TEMPERATURE**2 * divergence
    for stride, target in wanted_features.items():
        if features[stride].shape == target.shape:  # VGG's may have been pruned
            error = functional.mse_loss(features[stride].float(), target.float())
            loss = loss + error / (target.float().square().mean() + 1e-12)
    return loss
