"""The extra loss of distillation: match a teacher's soft labels, and its features."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.models import Network
from fcnkit.models.backbones import Features
from fcnkit.train.distillation.linear_probe import LinearProbe
from fcnkit.train.objective import Teacher

TEMPERATURE = 2.0
FEATURE_WEIGHT = 30.0
PROJECTION_WIDTH = 2048


class CachedTeacher(Teacher):
    """Its features come as the batch's targets. The layers that project the student's features
    onto them are dropped after training."""

    def __init__(self, channels: dict[int, int], probe: LinearProbe) -> None:
        super().__init__()
        self._probe = copy.deepcopy(probe)  # it may move to a GPU, and the loaders need theirs
        wanted, hidden = probe.linear.in_features, PROJECTION_WIDTH
        self.coarse = nn.Sequential(
            nn.Conv2d(channels[32], hidden, 1), nn.GELU(), nn.Conv2d(hidden, wanted, 1)
        )
        self.fine = nn.Conv2d(channels[16], wanted, 1)

    def forward(
        self, inputs: Tensor, targets: Tensor, features: Features, scores: Tensor
    ) -> Tensor:
        wanted, inside = targets[:, :-1], targets[:, -1]
        given = functional.interpolate(scores.float(), wanted.shape[2:], mode="bilinear")
        soft_loss = _mean(_divergence(given, self._probe(wanted)), inside)

        doubled = functional.interpolate(self.coarse(features[32]), scale_factor=2, mode="bilinear")
        target = self._probe.standardised(functional.avg_pool2d(wanted, 2))
        projected = (doubled + self.fine(features[16])).float()
        distance = 1 - functional.cosine_similarity(projected, target)
        return soft_loss + FEATURE_WEIGHT * _mean(distance, inside[:, ::2, ::2])


class UnprunedTeacher(Teacher):
    """The student's own network before pruning, run on each batch."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, inputs: Tensor, targets: Tensor, features: Features, scores: Tensor
    ) -> Tensor:
        with torch.no_grad():
            wanted_features, wanted_scores = self.network.backbone_and_scores(inputs)
        loss = _divergence(scores, wanted_scores).mean()
        for stride, target in wanted_features.items():
            if features[stride].shape == target.shape:  # VGG's may have been pruned
                error = functional.mse_loss(features[stride].float(), target.float())
                loss = loss + error / (target.float().square().mean() + 1e-12)
        return loss


def _divergence(scores: Tensor, wanted: Tensor) -> Tensor:
    """From the soft labels, at each place of two NCHW tensors of scores."""
    given, soft = ((each.float() / TEMPERATURE).log_softmax(1) for each in (scores, wanted))
    return TEMPERATURE**2 * functional.kl_div(given, soft, reduction="none", log_target=True).sum(1)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)
