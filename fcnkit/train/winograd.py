"""Winograd's 3x3 convolution (Lavin and Gray, 2016), for training on a CPU in fp32.

A 4x4 tile of outputs takes 36 products for each pair of channels, where the direct form takes 144;
a 2x2 tile takes 16 for 36:

    Y = A^T [(G w G^T) * (B^T x B)] A

Each of the three transforms is one matrix product here, so autograd gives both gradients the same
saving. Results differ from the direct form's by about 1e-5 of their size.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_CHANNELS = 128  # with fewer, the transforms cost what the products save
MIN_TILES = {4: 128, 2: 64}  # with fewer, transforming the weights does

# By tile: B^T, G and A^T.
_ALONG_ONE_AXIS: dict[int, list[Any]] = {
    4: [
        [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
         [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]],
        [[1 / 4, 0, 0], [-1 / 6, -1 / 6, -1 / 6], [-1 / 6, 1 / 6, -1 / 6],
         [1 / 24, 1 / 12, 1 / 6], [1 / 24, -1 / 12, 1 / 6], [0, 0, 1]],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ],
    2: [
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ],
}  # fmt: skip
_TRANSFORMS = {
    tile: [torch.kron(torch.Tensor(rows), torch.Tensor(rows)) for rows in matrices]
    for tile, matrices in _ALONG_ONE_AXIS.items()
}


class _Windows(torch.autograd.Function):
    """[N, H, W, C] to each tile's inputs, [tile + 2, tile + 2, N, rows, columns, C].

    `unfold`'s own backward pass is far slower than these four sums.
    """

    @staticmethod
    def forward(context: Any, pixels: Tensor, tile: int) -> Tensor:
        context.size = height, width = pixels.shape[1:3]
        padded = functional.pad(pixels, (0, 0, 1, 1 + -width % tile, 1, 1 + -height % tile))
        windows = padded.unfold(1, tile + 2, tile).unfold(2, tile + 2, tile)
        return windows.permute(4, 5, 0, 1, 2, 3).contiguous()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        tile, (batch, rows, columns, channels) = len(gradient) - 2, gradient.shape[2:]
        total = gradient.new_zeros(batch, rows + 1, tile, columns + 1, tile, channels)
        for down, band in enumerate(gradient.permute(2, 3, 0, 4, 1, 5).split(tile, dim=2)):
            for right, part in enumerate(band.split(tile, dim=4)):
                tall, wide = part.shape[2], part.shape[4]
                total[:, down : down + rows, :tall, right : right + columns, :wide] += part
        height, width = context.size
        return total.flatten(3, 4).flatten(1, 2)[:, 1 : height + 1, 1 : width + 1], None


def _convolve(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    batch, channels, height, width = inputs.shape
    for tile, least in MIN_TILES.items():
        rows, columns = -(-height // tile), -(-width // tile)
        if batch * rows * columns >= least:
            break
    else:
        return nn.Conv2d.forward(layer, inputs)
    of_inputs, of_weights, of_outputs = _TRANSFORMS[tile]
    points = (tile + 2) ** 2
    data = of_inputs @ _Windows.apply(inputs.permute(0, 2, 3, 1), tile).view(points, -1)
    weights = of_weights @ layer.weight.permute(2, 3, 1, 0).reshape(9, -1)
    products = data.view(points, -1, channels) @ weights.view(points, channels, -1)
    tiles = (of_outputs @ products.flatten(1)).view(tile, tile, batch, rows, columns, -1)
    outputs = tiles.permute(2, 3, 0, 4, 1, 5).reshape(batch, rows * tile, columns * tile, -1)
    outputs = outputs[:, :height, :width].contiguous()
    return (outputs if layer.bias is None else outputs + layer.bias).permute(0, 3, 1, 2)


def winograd_forwards(model: nn.Module) -> Iterator[tuple[nn.Module, Callable[[Tensor], Tensor]]]:
    """Each wide 3x3 convolution, and its faster `forward`."""
    plain = ((3, 3), (1, 1), (1, 1), (1, 1), 1)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            form = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups
            if form == plain and max(layer.in_channels, layer.out_channels) >= MIN_CHANNELS:
                yield layer, partial(_convolve, layer)
