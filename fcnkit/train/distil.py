"""Teaching a pruned network to give the original's answers again."""

from collections.abc import Iterator
from time import monotonic

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from fcnkit.data.dataset import Split
from fcnkit.models import FCN
from fcnkit.models.reference import standardise
from fcnkit.runtime.sizes import Size
from fcnkit.runtime.spec import ModelSpec
from fcnkit.train.crops import Crops
from fcnkit.train.loop import crop_loader
from fcnkit.train.recipe import Recipe, fastest_dtype, one_cycle

RECIPE = Recipe(batch_size=4, crop=Size(256, 256))
LEARNING_RATE = 1e-4
TEMPERATURE = 2.0


def endless_inputs(split: Split, spec: ModelSpec, device: torch.device) -> Iterator[Tensor]:
    """Batches of augmented crops, half of them blended with another: no labels are needed, and
    a few hundred images alone would soon be learned by heart."""
    loader = crop_loader(Crops(split, spec, RECIPE), RECIPE, device)
    while True:
        for crops, _ in loader:
            inputs = standardise(crops.to(device), spec)
            blend = (torch.rand(len(inputs), 1, 1, 1, device=device) - 0.5).clamp(min=0)
            yield inputs.lerp(inputs.roll(1, 0), blend).contiguous(
                memory_format=torch.channels_last
            )


def distil(student: FCN, teacher: FCN, batches: Iterator[Tensor], seconds: float) -> None:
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
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = _mismatch(student, teacher, next(batches))
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            bar.update(int(spent) - bar.n)
    student.zero_grad()


def _mismatch(student: FCN, teacher: FCN, inputs: Tensor) -> Tensor:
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
