"""The frozen DINOv2-S, and fitting its linear layer at one resolution."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Dinov2Model

from benchmarks.cpu_peers import MEAN, STD
from benchmarks.frontier.conv_peers import VOID, cross_entropy_and_dice
from benchmarks.frontier.data import Example
from benchmarks.frontier.peers import PATCH
from fcnkit.models.dinov2 import HUB_WEIGHTS

PIXELS = 200_000
BATCH = 2048
STEPS = 1000
RATE = 3e-3
WEIGHT_DECAY = 1.0


class Tokens(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = Dinov2Model.from_pretrained(HUB_WEIGHTS)

    def forward(self, image: Tensor) -> Tensor:
        tokens = self.network(image, return_dict=False)[0][:, 1:].transpose(1, 2)
        rows, columns = image.shape[2] // PATCH, image.shape[3] // PATCH
        return tokens.reshape(1, self.network.config.hidden_size, rows, columns)


class TokensOfBytes(Tokens):
    """With the normalisation in its graph, as OpenVINO's preprocessing puts it there."""

    def forward(self, image: Tensor) -> Tensor:
        floats = image.permute(0, 3, 1, 2).float()
        mean, spread = (torch.from_numpy(255 * each[:, None, None]) for each in (MEAN, STD))
        return super().forward((floats - mean) / spread)


def sampled_pixels(
    tokens_of: Callable[[np.ndarray], np.ndarray], examples: Sequence[Example]
) -> tuple[Tensor, Tensor, Tensor]:
    """Features, labels and weights of pixels from every image, every other one flipped.

    Tokens are interpolated at the pixels, as the scores will be. Rare classes are drawn more
    often, and the weights undo that.
    """
    random = np.random.default_rng(0)
    counts = sum(np.bincount(truth.ravel(), minlength=256) for _, truth in examples)
    counts[VOID] = 0
    chances = np.where(counts, 1 / np.sqrt(counts.clip(1)), 0)
    chances *= PIXELS / (chances @ counts)
    features, labels = [], []
    for index, example in enumerate(examples):
        image, truth = (np.ascontiguousarray(each[:, :: (-1) ** index]) for each in example)
        rows, columns = np.nonzero(random.random(truth.shape) < chances[truth])
        places = (np.c_[columns, rows] + 0.5) / truth.shape[::-1] * 2 - 1
        sampled = functional.grid_sample(
            torch.from_numpy(tokens_of(image)),
            torch.from_numpy(places).float()[None, None],
            padding_mode="border",
            align_corners=False,
        )
        features.append(sampled[0, :, 0].T)
        labels.append(torch.from_numpy(truth[rows, columns]).long())
    drawn = torch.cat(labels)
    return torch.cat(features), drawn, 1 / torch.from_numpy(chances).float()[drawn]


def fit_linear(
    features: Tensor, labels: Tensor, weights: Tensor, classes: int
) -> dict[str, np.ndarray]:
    """Fitted on standardised features; the weight and bias take them as they come."""
    torch.manual_seed(0)
    spread, mean = torch.std_mean(features, 0)
    features = (features - mean) / spread
    weight = torch.zeros(classes, features.shape[1], requires_grad=True)
    shares = torch.ones(classes).index_add(0, labels, weights)
    bias = (shares / shares.sum()).log().requires_grad_()
    groups = [{"params": [weight]}, {"params": [bias], "weight_decay": 0}]
    optimiser = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, STEPS, pct_start=0.05)
    for batch in torch.randint(len(labels), (STEPS, BATCH)):
        scores = functional.linear(features.index_select(0, batch), weight, bias)
        optimiser.zero_grad()
        cross_entropy_and_dice(scores.T, labels[batch], weights[batch]).backward()
        optimiser.step()
        schedule.step()
    folded = weight.detach() / spread
    return {"weight": folded.numpy(), "bias": (bias.detach() - folded @ mean).numpy()}
