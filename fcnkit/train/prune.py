"""Structured pruning: whole channels go, so the network is smaller on any engine.

Only channels that one convolution makes and one other reads are pruned, so residual streams and the
features that distillation matches keep their width. Those that go are the ones whose loss the
reader would feel least once it is refitted, by least squares, to make do with the rest.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fcnkit.core.errors import require
from fcnkit.models import Network

CHANNEL_STEP = 16  # integer kernels work on so many channels at once


def pruning_library() -> Any:
    return require("torch_pruning", extra="train", purpose="Pruning")


def prune(model: Network, keep: float, batches: Iterable[Tensor]) -> None:
    """In place, keep that share of each prunable layer's channels. Batches are network inputs."""
    library, device = pruning_library(), next(model.parameters()).device
    example = torch.zeros(1, 3, 64, 64, device=device)
    graph = library.DependencyGraph().build_dependency(model.eval(), example_inputs=example)

    def group(conv: nn.Module, channels: list[int]) -> Any:
        return graph.get_pruning_group(conv, library.prune_conv_out_channels, channels)

    readers = {}
    for conv in (layer for layer in model.modules() if isinstance(layer, nn.Conv2d)):
        tied = [dependency.target.module for dependency, _ in group(conv, [0])]
        others = {layer for layer in tied if isinstance(layer, nn.Conv2d)} - {conv}
        if len(others) == 1 and conv.groups == 1 and conv not in model.score_layers:
            readers[conv] = others.pop()

    moments = _input_moments(model, list(readers.values()), batches)
    for conv, reader in reversed(readers.items()):  # a reader's own outputs are settled first
        width = max(1, round(conv.out_channels * keep / CHANNEL_STEP)) * CHANNEL_STEP
        if width < conv.out_channels:
            group(conv, _drop_inputs(reader, moments[reader], conv.out_channels - width)).prune()
    model.architecture = replace(model.architecture, pruned=True)


@torch.no_grad()
def _input_moments(
    model: Network, layers: list[nn.Conv2d], batches: Iterable[Tensor]
) -> dict[nn.Module, Tensor]:
    """For each layer, the sum of x x^T over its input's pixels."""
    moments: dict[nn.Module, Tensor] = {}

    def gather(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        pixels = inputs[0].transpose(0, 1).flatten(1)
        moments[layer] = (pixels @ pixels.T).double() + moments.get(layer, 0)

    hooks = [layer.register_forward_pre_hook(gather) for layer in layers]
    for batch in batches:
        model.backbone_and_scores(batch)
    for hook in hooks:
        hook.remove()
    return moments


@torch.no_grad()
def _drop_inputs(reader: nn.Conv2d, moments: Tensor, count: int) -> list[int]:
    """Choose input channels one by one, moving each one's weights onto those that predict it."""
    ridge = 1e-4 * moments.diagonal().mean() + 1e-12
    inverse = torch.linalg.inv(moments + ridge * torch.eye(len(moments), device=moments.device))
    weights = reader.weight.transpose(0, 1).flatten(1).double()  # a row for each input channel
    dropped: list[int] = []
    for _ in range(count):
        costs = weights.square().sum(dim=1) / inverse.diagonal()
        costs[dropped] = torch.inf
        channel = int(costs.argmin())
        shares = inverse[channel] / inverse[channel, channel]
        weights.addr_(shares, weights[channel].clone(), alpha=-1)
        inverse.addr_(shares, inverse[channel].clone(), alpha=-1)
        dropped.append(channel)
    reader.weight.copy_(weights.view(reader.weight.transpose(0, 1).shape).transpose(0, 1))
    return dropped
