"""For `cpu`: the first convolution reads the image's own bytes, with no float or layout change.

    conv(W, (x - offset) * scale) = conv(W * scale, x - zero) + a constant for the bias

The bytes are already a quantised tensor, whose one zero point is the mean offset. The cost is at
the image's edge, where the padding is that grey instead of the mean colour.

Integer kernels want input channels in fours. So at stride 2, each 2x2 block of pixels becomes one
pixel of 12 channels, under a kernel half as wide at stride 1: exactly the same sums. Any
other 3x3 kernel gets a fourth channel, of zeros.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto

from fcnkit.core.images.arrays import Floats
from fcnkit.export.int8.qdq import (
    CPU_WEIGHT_LIMIT,
    Quantiser,
    conv_constants,
    round_weights,
    write_weights,
)
from fcnkit.runtime.graph.edit import END, IMAGE, Writer, attributes, constant_value, nodes_between

_WIDEST_PADDING = 8  # the paper's networks pad by 100, where the wrong grey would show


@dataclass(frozen=True)
class ByteStem:
    conv: NodeProto
    weight: Floats
    bias: Floats
    offset: Floats
    scale: Floats

    @classmethod
    def find(cls, model: ModelProto, layers: Mapping[str, NodeProto]) -> "ByteStem | None":
        """None unless the first quantised layer follows the normalisation directly."""
        conv = next(iter(layers.values()), None)
        front = nodes_between(model.graph.node, [], conv.input[:1]) if conv else []
        if not conv or [node.op_type for node in front] != ["Cast", "Transpose", "Sub", "Mul"]:
            return None
        offset, scale = (constant_value(model, node.input[1]) for node in front[2:])
        if offset is None or scale is None or attributes(conv).get("group", 1) != 1:
            return None
        if max(attributes(conv).get("pads", [0])) > _WIDEST_PADDING:
            return None
        return cls(conv, *conv_constants(model, conv), offset, scale)

    def write(self, graph: Writer, normalised_means: Floats) -> None:
        zero = int(np.clip(self.offset.mean().round(), 0, 255))
        weight = self.weight * self.scale
        bias = self.bias + (weight * (zero - self.offset)).sum(axis=(1, 2, 3))
        means = normalised_means / self.scale.ravel() + self.offset.ravel() - zero
        pixels, settings, side = IMAGE, attributes(self.conv), weight.shape[2]
        pad = side // 2
        halving = {"strides": [2, 2], "pads": [pad] * 4}
        plain = settings.get("dilations", [1, 1]) == [1, 1] and weight.shape[3] == side
        if plain and side % 4 == 3 and halving.items() <= settings.items():
            pixels, means = _write_blocks(graph), np.tile(means, 4)
            integers, scales = round_weights(weight, CPU_WEIGHT_LIMIT)  # while kernels are whole
            even = np.pad(integers * scales[:, None, None, None], ((0, 0), (0, 0), (1, 0), (1, 0)))
            blocks = even.reshape(-1, 3, pad + 1, 2, pad + 1, 2).transpose(0, 3, 5, 1, 2, 4)
            weight = blocks.reshape(-1, 12, pad + 1, pad + 1)
            settings = {"pads": [pad // 2 + 1] * 2 + [pad // 2] * 2}
        elif side == 3:
            pixels = graph.op("Pad", IMAGE, graph.constant([0] * 7 + [1]))
            weight, means = np.pad(weight, ((0, 0), (0, 1), (0, 0), (0, 0))), np.pad(means, (0, 1))
        # ONNX Runtime's integer kernels are NHWC, so this Transpose cancels against its own.
        planes = graph.op("Transpose", pixels, perm=[0, 3, 1, 2])
        source = Quantiser(1.0, zero, np.uint8).write_dq(graph, planes)
        constants = write_weights(graph, weight, bias, means, input_scale=1.0)
        graph.op("Conv", source, *constants, output=self.conv.output[0], **settings)


def _write_blocks(graph: Writer) -> str:
    """[N, H, W, 3] to [N, H / 2, W / 2, 12], by copying whole rows."""
    pairs = graph.op("Reshape", IMAGE, graph.constant([0, 0, -1, 6]))
    rows = [
        graph.op("Slice", pairs, *map(graph.constant, ([first], [END], [1], [2])))
        for first in (0, 1)
    ]
    return graph.op("Concat", *rows, axis=3)
