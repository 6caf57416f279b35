"""The loss for following the teacher: its soft labels, and its features themselves."""

import copy

from torch import Tensor, nn
from torch.nn import functional

from fcnkit.models import FCN
from fcnkit.models.backbones import Features
from fcnkit.train.teaching.probe import Probe

TEMPERATURE = 2.0
SOFT_WEIGHT, FEATURE_WEIGHT = 0.5, 4.0


class Mimic(nn.Module):
    """Its layers, which map the student's features to the teacher's, are dropped after training."""

    def __init__(self, model: FCN, probe: Probe) -> None:
        super().__init__()
        self._probe = copy.deepcopy(probe)  # it may move to a GPU, and the loaders need theirs
        self.coarse, self.fine = (
            nn.Conv2d(model.backbone.channels[stride], probe.linear.in_features, 1)
            for stride in (32, 16)
        )

    def forward(self, features: Features, scores: Tensor, hints: Tensor) -> Tensor:
        """`hints` are the teacher's features at stride 8, then a plane that is 0 on padding."""
        wanted, inside = hints[:, :-1], hints[:, -1]
        soft = (self._probe(wanted).float() / TEMPERATURE).log_softmax(1)
        given = functional.interpolate(scores.float(), soft.shape[2:], mode="bilinear")
        divergence = functional.kl_div(
            (given / TEMPERATURE).log_softmax(1), soft, reduction="none", log_target=True
        ).sum(dim=1)

        doubled = functional.interpolate(self.coarse(features[32]), scale_factor=2, mode="bilinear")
        target = self._probe.standardised(functional.avg_pool2d(wanted, 2))
        distance = 1 - functional.cosine_similarity(
            (doubled + self.fine(features[16])).float(), target
        )
        soft_loss = TEMPERATURE**2 * _mean(divergence, inside)
        return SOFT_WEIGHT * soft_loss + FEATURE_WEIGHT * _mean(distance, inside[:, ::2, ::2])


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)
