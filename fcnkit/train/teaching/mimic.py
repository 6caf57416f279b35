"""The loss for following the teacher: its soft labels, and its features themselves."""

import copy

from torch import Tensor, nn
from torch.nn import functional

from fcnkit.models import FCN
from fcnkit.models.backbones import Features
from fcnkit.train.objective import divergence
from fcnkit.train.teaching.probe import Probe

SOFT_WEIGHT, FEATURE_WEIGHT = 1.0, 30.0
HIDDEN_WIDTH = 2048


class Mimic(nn.Module):
    """Its layers, which map the student's features to the teacher's, are dropped after training."""

    def __init__(self, model: FCN, probe: Probe) -> None:
        super().__init__()
        self._probe = copy.deepcopy(probe)  # it may move to a GPU, and the loaders need theirs
        channels, wanted = model.backbone.channels, probe.linear.in_features
        self.coarse = nn.Sequential(
            nn.Conv2d(channels[32], HIDDEN_WIDTH, 1), nn.GELU(), nn.Conv2d(HIDDEN_WIDTH, wanted, 1)
        )
        self.fine = nn.Conv2d(channels[16], wanted, 1)

    def forward(self, features: Features, scores: Tensor, hints: Tensor) -> Tensor:
        """`hints` are the teacher's features at stride 8, then a plane that is 0 on padding."""
        wanted, inside = hints[:, :-1], hints[:, -1]
        given = functional.interpolate(scores.float(), wanted.shape[2:], mode="bilinear")
        soft_loss = _mean(divergence(given, self._probe(wanted)), inside)

        doubled = functional.interpolate(self.coarse(features[32]), scale_factor=2, mode="bilinear")
        target = self._probe.standardised(functional.avg_pool2d(wanted, 2))
        distance = 1 - functional.cosine_similarity(
            (doubled + self.fine(features[16])).float(), target
        )
        return SOFT_WEIGHT * soft_loss + FEATURE_WEIGHT * _mean(distance, inside[:, ::2, ::2])


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)
