"""One linear layer on frozen features, fitted to the labelled images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from fcnkit.core.confusion import Confusion
from fcnkit.core.images.arrays import Pixels, resize_mask
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOID
from fcnkit.data.split import Split
from fcnkit.measure.accuracy import Scores
from fcnkit.train.distillation.features import Features

MAX_VALUES, MAX_IMAGES = 200_000 * 384, 1000  # 300 MB of features
STEPS = 1500
BATCH = 2048
LEARNING_RATE = 5e-3
CONFIDENT = 0.6  # below this probability, a model-labelled pixel is void
_SAMPLES = 4  # of the mask, along each side of a patch


class LinearProbe(nn.Module):
    """Standardises features, and scores them."""

    mean: Tensor
    spread: Tensor

    def __init__(self, patches: Tensor, class_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", patches.mean(dim=0)[:, None, None])
        self.register_buffer("spread", patches.std(dim=0, correction=0)[:, None, None] + 1e-6)
        self.linear = nn.Linear(patches.shape[1], class_count)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def fit(
        self, patches: Tensor, shares: Tensor, random: torch.Generator, rate: float = LEARNING_RATE
    ) -> "LinearProbe":
        """To rows of features, which are standardised in place, and their soft labels."""
        patches.sub_(self.mean.flatten()).div_(self.spread.flatten())
        optimiser = torch.optim.AdamW(self.parameters(), weight_decay=0.05)
        steps = min(STEPS, 100 + 20 * len(patches) // BATCH)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)
        for _ in range(steps):
            rows = torch.randint(len(patches), (BATCH,), generator=random)
            optimiser.zero_grad()
            functional.cross_entropy(self.linear(patches[rows]), shares[rows]).backward()
            optimiser.step()
            schedule.step()
        return self.requires_grad_(False)

    def standardised(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.spread

    def forward(self, features: Tensor) -> Tensor:
        """[..., channel, row, column] to [..., class, row, column]."""
        return self.linear(self.standardised(features).movedim(-3, -1)).movedim(-1, -3)

    @torch.no_grad()
    def labels(self, features: Tensor, size: Size, least: float = 0) -> Pixels:
        """At that size; void where the best class has less than that probability."""
        fine = Size(
            *(min(side, 4 * cells) for side, cells in zip(size, features.shape[1:], strict=True))
        )
        scores = functional.interpolate(self(features)[None], fine, mode="bilinear")[0]
        probability, best = scores.softmax(dim=0).max(dim=0)
        return resize_mask(best.masked_fill(probability < least, VOID).byte().numpy(), size)


def class_shares(labels: Tensor, cells: Sequence[int], class_count: int) -> Tensor:
    """NxHxW labels to [N, class, row, column]: the share of each cell that a class covers."""
    size = [side * _SAMPLES for side in cells]
    sampled = functional.interpolate(labels[:, None], size, mode="nearest-exact")
    one_hot = sampled == torch.arange(class_count)[:, None, None]
    return functional.avg_pool2d(one_hot.float(), _SAMPLES)


def fit_probe(features: Features, split: Split, title: str) -> LinearProbe:
    """Its own random numbers, so that a resumed run has the same teacher."""
    random, count = torch.Generator().manual_seed(0), len(split.spec.classes)
    part = split.part(slice(None, None, -(-len(split) // MAX_IMAGES)))
    inputs, targets = [], []
    for image, truth in tqdm(part, title, leave=False, disable=None):
        patches = features(image)
        shares = class_shares(torch.tensor(truth)[None], patches.shape[1:], count)[0]
        most = MAX_VALUES // len(patches) // len(part)
        kept = torch.randperm(patches[0].numel(), generator=random)[:most]
        inputs.append(patches.flatten(1).T[kept])
        targets.append(shares.flatten(1).T[kept])
    patches = torch.cat(inputs)
    del inputs
    return LinearProbe(patches, count).fit(patches, torch.cat(targets), random)


def score_probe(probe: LinearProbe, features: Features, split: Split) -> Scores:
    scores = Scores(split.spec.classes, Confusion(len(split.spec.classes)))
    for place, (image, truth) in enumerate(split):
        scores.add(place, truth, probe.labels(features(image), Size(*truth.shape)))
    return scores
