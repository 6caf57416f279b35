"""The extra loss of distillation: match the teacher's soft labels, and its features."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.models.backbones import Features
from fcnkit.train.objective import Teacher

TEMPERATURE = 2.0
FEATURE_WEIGHT = 30.0
PROJECTION_WEIGHTS = 1 << 20  # in the first of the layers that project the coarse features


class SoftLabels(Teacher):
    """The batch's targets begin with the teacher's scores."""

    def forward(self, targets: Tensor, features: Features, scores: Tensor) -> Tensor:
        cells, wanted = (targets.shape[2], targets.shape[3]), targets[:, : scores.shape[1]]
        given = functional.adaptive_avg_pool2d(scores.float(), cells)
        given, wanted = ((each / TEMPERATURE).log_softmax(1) for each in (given, wanted))
        divergence = functional.kl_div(given, wanted, reduction="none", log_target=True).sum(1)
        return TEMPERATURE**2 * _mean_inside(divergence, targets)


class SoftLabelsAndFeatures(SoftLabels):
    """For a student whose backbone learns. The layers that project its features onto the
    teacher's are dropped after training."""

    mean: Tensor
    spread: Tensor

    def __init__(self, channels: dict[int, int], sample: Tensor) -> None:
        """`sample` is [channel, cell] of the teacher's features, to standardise them by."""
        super().__init__()
        self.register_buffer("mean", sample.mean(dim=1)[:, None, None])
        self.register_buffer("spread", sample.std(dim=1, correction=0)[:, None, None] + 1e-6)
        wanted, hidden = len(sample), PROJECTION_WEIGHTS // channels[32]
        self.coarse = nn.Sequential(
            nn.Conv2d(channels[32], hidden, 1), nn.GELU(), nn.Conv2d(hidden, wanted, 1)
        )
        self.fine = nn.Conv2d(channels[16], wanted, 1)

    def forward(self, targets: Tensor, features: Features, scores: Tensor) -> Tensor:
        doubled = functional.interpolate(self.coarse(features[32]), scale_factor=2, mode="bilinear")
        projected = (doubled + self.fine(features[16])).float()
        wanted = (targets[:, scores.shape[1] : -1] - self.mean) / self.spread
        wanted = functional.normalize(wanted).contiguous(memory_format=torch.channels_last)
        # Cosine similarity. PyTorch's own divides every channel, which takes a tenth of a step.
        lengths = (projected.square().sum(dim=1) + 1e-8).sqrt()
        distance = _mean_inside(1 - (projected * wanted).sum(dim=1) / lengths, targets)
        return super().forward(targets, features, scores) + FEATURE_WEIGHT * distance


def _mean_inside(values: Tensor, targets: Tensor) -> Tensor:
    """Over the cells that are not padding."""
    inside = targets[:, -1]
    return (values * inside).sum() / inside.sum().clamp(min=1)
