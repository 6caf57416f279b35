"""Training on a backbone that stays frozen: its features are cached, and the linear scores on them
are fitted before anything else."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fcnkit.core.spec import ModelSpec
from fcnkit.models.backbones import Backbone, Features
from fcnkit.models.reference import standardise
from fcnkit.train.crops import Batch
from fcnkit.train.distributed import World
from fcnkit.train.linear_probe import MAX_VALUES, fit_linear_layer, labelled_rows
from fcnkit.train.step import fastest_arithmetic

MAX_CACHED_BYTES = 1 << 30  # about 5,800 crops; the rest are computed again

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
            both = labelled_rows(features, batch.labels, layer.out_channels)
            rows.append(both[torch.randperm(len(both), generator=random)[:most]])
        both = torch.cat(world.gather(torch.cat(rows)))
        del rows
        if len(both) and world.is_main:
            fit_linear_layer(layer, both, rate)
        fitted = {name: each.cpu() for name, each in layer.state_dict().items()}
        layer.load_state_dict(world.broadcast(fitted))
