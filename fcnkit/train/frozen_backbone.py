"""Training on a backbone that stays frozen: its features are cached, and the linear scores on them
are fitted before anything else."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fcnkit.core.spec import ModelSpec
from fcnkit.models.backbones import Backbone, Features
from fcnkit.models.reference import standardise
from fcnkit.train.crops import Batch
from fcnkit.train.distillation.linear_probe import MAX_VALUES, LinearProbe, class_shares
from fcnkit.train.distributed import World
from fcnkit.train.objective import RARITY_POWER
from fcnkit.train.step import fastest_arithmetic

MAX_CACHED_BYTES = 1 << 30  # about 11,000 crops; the rest are computed again
MAX_CLASS_WEIGHT = 4

Key = tuple[int, int]  # the epoch that first had a batch, and the step


class FrozenBackbone:
    def __init__(self, backbone: Backbone, spec: ModelSpec, world: World) -> None:
        self._backbone, self._spec, self._world = backbone, spec, world
        self._cache: dict[Key, Tensor] = {}

    @torch.no_grad()
    def features(self, key: Key, crops: Tensor) -> Features:
        """Rounded to fp16 whether cached or not, so that a resumed run sees the same."""
        if (found := self._cache.get(key)) is None:
            inputs = standardise(crops.to(self._world.device).permute(0, 3, 1, 2), self._spec)
            with fastest_arithmetic(self._backbone):
                found = self._backbone(inputs)[32].half().cpu()
            if len(self._cache) * found.nbytes < MAX_CACHED_BYTES:
                self._cache[key] = found
        return {32: found.to(self._world.device).float()}

    def fit(
        self, layer: nn.Conv2d, batches: Iterable[tuple[Key, Batch]], count: int, rate: float
    ) -> None:
        """Fit a 1x1 score layer on so many batches, from its present weights."""
        world, random = self._world, torch.Generator().manual_seed(0)
        most = max(MAX_VALUES // layer.in_channels // count // world.size, 1)
        rows = []
        for key, batch in batches:
            features = self.features(key, batch.crops)[32].cpu()
            shares = class_shares(batch.labels, features.shape[2:], layer.out_channels)
            both = torch.cat([features, shares], dim=1).movedim(1, -1)[shares.sum(dim=1) > 0]
            rows.append(both[torch.randperm(len(both), generator=random)[:most]])
        both = torch.cat(world.gather(torch.cat(rows)))
        del rows
        if len(both):
            fitted = _fitted(layer, both, random, rate) if world.is_main else None
            layer.load_state_dict(world.broadcast(fitted))


def _fitted(
    layer: nn.Conv2d, rows: Tensor, random: torch.Generator, rate: float
) -> dict[str, Tensor]:
    """The layer's new state. Each row is a cell's features, then its class shares."""
    patches, shares = rows.split([layer.in_channels, layer.out_channels], dim=1)
    areas = shares.sum(dim=0)
    shares *= ((areas.max() / areas) ** RARITY_POWER).clamp(max=MAX_CLASS_WEIGHT)
    weight, bias = (each.cpu() for each in layer.state_dict().values())
    probe = LinearProbe(patches, layer.out_channels)
    mean, spread, weight = probe.mean.flatten(), probe.spread.flatten(), weight.flatten(1)
    is_new = (weight == 0).all(dim=1)
    bias = torch.where(is_new, (areas.clamp(min=1) / areas.sum()).log(), bias + weight @ mean)
    probe.linear.load_state_dict({"weight": weight * spread, "bias": bias})
    probe.fit(patches, shares, random, rate)
    weight = probe.linear.weight / spread
    return {"weight": weight[..., None, None], "bias": probe.linear.bias - weight @ mean}
