"""A BatchNorm with frozen statistics, folded into the convolution before it at each step.

Scaling the kernel costs next to nothing, where scaling a MobileNet's wide activations costs a
fifth of its step. The gradients are the same.
"""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation


def folded_forwards(model: nn.Module) -> Iterator[tuple[nn.Module, Callable[[Tensor], Tensor]]]:
    """Each block that can be folded as it is now, and its faster `forward`."""
    for block in model.modules():
        if isinstance(block, Conv2dNormActivation) and len(block) > 1:
            layer, norm, *others = block
            if isinstance(norm, nn.BatchNorm2d) and not norm.training and layer.bias is None:
                yield block, partial(_forward, layer, norm, nn.Sequential(*others))


def _forward(layer: nn.Conv2d, norm: nn.BatchNorm2d, rest: nn.Module, inputs: Tensor) -> Tensor:
    assert norm.running_var is not None
    assert norm.running_mean is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight, bias = layer.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale
    return rest(layer._conv_forward(inputs, weight, bias))
