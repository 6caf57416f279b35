"""Fitting one linear layer to frozen features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.train.objective import RARITY_POWER

MAX_VALUES = 100_000_000  # 400 MB of features
STEPS = 1500
BATCH = 2048
MAX_CLASS_WEIGHT = 4
_SAMPLES = 4  # of the mask, along each side of a cell


def class_shares(labels: Tensor, cells: Sequence[int], class_count: int) -> Tensor:
    """NxHxW labels to [N, class, row, column]: the share of each cell that a class covers."""
    size = [side * _SAMPLES for side in cells]
    sampled = functional.interpolate(labels[:, None], size, mode="nearest-exact")
    one_hot = sampled == torch.arange(class_count)[:, None, None]
    return functional.avg_pool2d(one_hot.float(), _SAMPLES)


def labelled_rows(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """For each cell that is not all void: its features, then its class shares."""
    shares = class_shares(labels, features.shape[2:], class_count)
    return torch.cat([features, shares], dim=1).movedim(1, -1)[shares.sum(dim=1) > 0]


@torch.no_grad()
def fit_linear_layer(layer: nn.Conv2d, rows: Tensor, rate: float) -> None:
    """Fit a 1x1 layer from its present weights, to `labelled_rows`, which are overwritten."""
    features, shares = rows.split([layer.in_channels, layer.out_channels], dim=1)
    areas, mean = shares.sum(dim=0), features.mean(dim=0)
    spread = features.std(dim=0, correction=0) + 1e-6
    features.sub_(mean).div_(spread)
    shares *= ((areas.max() / areas) ** RARITY_POWER).clamp(max=MAX_CLASS_WEIGHT)

    weight, bias = (each.cpu() for each in layer.state_dict().values())
    weight, prior = weight.flatten(1), (areas.clamp(min=1) / areas.sum()).log()
    is_new = (weight == 0).all(dim=1)
    weight, bias = weight * spread, torch.where(is_new, prior, bias + weight @ mean)

    optimiser = torch.optim.AdamW([weight, bias], weight_decay=0.05, fused=True)
    steps = min(STEPS, 100 + 20 * len(rows) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)
    random = torch.Generator().manual_seed(0)
    for _ in range(steps):
        batch = rows[torch.randint(len(rows), (BATCH,), generator=random)]
        inputs, wanted = batch.split([layer.in_channels, layer.out_channels], dim=1)
        found = torch.addmm(bias[:, None], weight, inputs.T).softmax(dim=0)
        errors = (found * wanted.sum(dim=1) - wanted.T) / BATCH  # cross-entropy's gradient
        weight.grad, bias.grad = errors @ inputs, errors.sum(dim=1)
        optimiser.step()
        schedule.step()
    weight = weight / spread
    layer.load_state_dict({"weight": weight[..., None, None], "bias": bias - weight @ mean})
