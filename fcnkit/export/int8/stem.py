"""For `cpu`: a first convolution reads the image's own bytes, with no float or layout change.

    conv(W, (x - offset) * scale) = conv(W * scale, x - zero) + a constant for the bias

The bytes are already a quantised tensor, whose one zero point is the mean offset. The cost is at
the image's edge, where the padding is that grey instead of the mean colour.

Integer kernels want input channels in fours. So at stride 2, each 2x2 block of pixels becomes one
pixel of 12 channels, under a kernel half as wide at stride 1: exactly the same sums. Any
other 3x3 kernel gets a fourth channel, of zeros.
"""

from dataclasses import dataclass, replace

import numpy as np
from onnx import ModelProto

from fcnkit.core.images.arrays import Floats
from fcnkit.export.int8.layers import Layer
from fcnkit.export.int8.qdq import Quantiser, Rounded
from fcnkit.runtime.graph.edit import END, IMAGE, Writer, attributes, constant_value, nodes_between

_WIDEST_PADDING = 8  # the paper's networks pad by 100, where the wrong grey would show
_NORMALISATION = ["Cast", "Transpose", "Sub", "Mul"]


@dataclass(frozen=True)
class ByteStem:
    layer: Layer
    offset: Floats
    scale: Floats

    @classmethod
    def find(cls, model: ModelProto, layer: Layer) -> "ByteStem | None":
        """None unless the layer follows the normalisation directly."""
        if layer.is_linear or layer.stored_weight.dims[1] != 3 or layer.groups != 1:
            return None
        front = nodes_between(model.graph.node, [], [layer.source])
        if [node.op_type for node in front] != _NORMALISATION:
            return None
        offset, scale = (constant_value(model, node.input[1]) for node in front[2:])
        padding = max(attributes(layer.nodes[0]).get("pads", [0]))
        if offset is None or scale is None or padding > _WIDEST_PADDING:
            return None
        return cls(layer, offset, scale)

    def write(self, graph: Writer, normalised_means: Floats) -> None:
        zero = int(np.clip(self.offset.mean().round(), 0, 255))
        weight = self.layer.weight * self.scale
        bias = self.layer.bias + (weight * (zero - self.offset)).sum(axis=(1, 2, 3))
        means = self.layer.by_weight(normalised_means) / self.scale + self.offset - zero
        self._write_conv(
            graph, Quantiser(1.0, zero, np.uint8), Rounded.of(weight, bias, means, 1.0)
        )

    def _write_conv(self, graph: Writer, pixels: Quantiser, rounded: Rounded) -> None:
        image, weight, settings = IMAGE, rounded.integers, attributes(self.layer.nodes[0])
        side = weight.shape[2]
        pad = side // 2
        halving = {"strides": [2, 2], "pads": [pad] * 4}
        plain = settings.get("dilations", [1, 1]) == [1, 1] and weight.shape[3] == side
        if plain and side % 4 == 3 and halving.items() <= settings.items():
            image, even = _write_blocks(graph), np.pad(weight, ((0, 0), (0, 0), (1, 0), (1, 0)))
            blocks = even.reshape(-1, 3, pad + 1, 2, pad + 1, 2).transpose(0, 3, 5, 1, 2, 4)
            weight = blocks.reshape(-1, 12, pad + 1, pad + 1)
            settings = {"pads": [pad // 2 + 1] * 2 + [pad // 2] * 2}
        elif side == 3:
            image = graph.op("Pad", IMAGE, graph.constant([0] * 7 + [1]))
            weight = np.pad(weight, ((0, 0), (0, 1), (0, 0), (0, 0)))
        # The integer kernels are NHWC, so this Transpose cancels against the engine's own.
        source = pixels.write_dq(graph, graph.op("Transpose", image, perm=[0, 3, 1, 2]))
        constants = replace(rounded, integers=weight).write(graph, pixels.scale)
        graph.op("Conv", source, *constants, output=self.layer.result, **settings)


def _write_blocks(graph: Writer) -> str:
    """[N, H, W, 3] to [N, H / 2, W / 2, 12], by copying whole rows."""
    pairs = graph.op("Reshape", IMAGE, graph.constant([0, 0, -1, 6]))
    rows = [
        graph.op("Slice", pairs, *map(graph.constant, ([first], [END], [1], [2])))
        for first in (0, 1)
    ]
    return graph.op("Concat", *rows, axis=3)
