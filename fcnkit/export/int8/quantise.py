"""The INT8 pass: QuantizeLinear and DequantizeLinear (Q/DQ) nodes, as a target wants them.

    target  activations            weights, per channel  bias   Q/DQ on
    cpu     uint8, any zero point  -64 to 64             int32  both ends of Conv, Add, MaxPool
    trt     int8, zero point 0     -127 to 127           float  Conv's input, an Add's skip input

Without VNNI, x86 adds pairs of uint8-by-int8 products in 16 bits; 2 * 255 * 64 just fits.

It costs rounding to 8 bits, which `export` measures. The mean error that rounding a layer's weights
causes is taken off its bias. The score layers stay in float: they are cheap, and 8-bit scores tie.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
from onnx import ModelProto, NodeProto

from fcnkit.export.int8.calibration import Histogram
from fcnkit.export.int8.qdq import Quantiser, conv_constants, write_weights
from fcnkit.export.int8.stem import ByteStem
from fcnkit.runtime.graph.edit import Writer, assemble, nodes_between, rewired


class Int8Plan:
    """Which convolutions, and so which tensors, get quantised."""

    def __init__(self, model: ModelProto, target: str, keep_float: Collection[str] = ()) -> None:
        """`keep_float` names convolutions by their outputs."""
        self._model, self._target = model, target
        self._nodes = nodes = list(model.graph.node)
        self._readers = defaultdict(list)
        for node in nodes:
            for name in node.input:
                self._readers[name].append(node)
        constants = {tensor.name: tensor for tensor in model.graph.initializer}
        convs = [node for node in nodes if node.op_type == "Conv"]
        before_a_conv = nodes_between(nodes, [], [conv.input[0] for conv in convs])
        self.layers = {
            node.output[0]: node
            for node in before_a_conv
            if node.op_type == "Conv"
            and all(name in constants for name in node.input[1:] if name)
            and node.output[0] not in keep_float
        }
        # Each quantised tensor, and the tensor whose values set its range.
        self._ranges = {conv.input[0]: conv.input[0] for conv in self.layers.values()}
        (self._plan_for_cpu if target == "cpu" else self._plan_for_trt)()

    @property
    def tensors(self) -> list[str]:
        """Those that calibration must observe."""
        return list(self._ranges)

    def _activated(self, node: NodeProto) -> str:
        """The node's output, after the Relu that it fuses with, if there is one."""
        readers = self._readers[node.output[0]]
        return (readers[0] if [each.op_type for each in readers] == ["Relu"] else node).output[0]

    def _plan_for_cpu(self) -> None:
        ranges = self._ranges
        for node in self._nodes:
            joins = node.op_type == "Add" and all(name in ranges for name in node.input)
            if joins or node.output[0] in self.layers:
                ranges[self._activated(node)] = self._activated(node)
            elif node.op_type == "MaxPool" and node.input[0] in ranges:
                ranges[node.output[0]] = ranges[node.input[0]]  # or it leaves integers to rescale

    def _plan_for_trt(self) -> None:
        def depth(name: str) -> int:
            return len(nodes_between(self._nodes, [], [name]))

        for node in self._nodes:
            if node.op_type == "Add" and max(node.input, key=depth) in self.layers:
                skip = min(node.input, key=depth)
                if depth(skip):  # not a constant
                    self._ranges[skip] = skip

    def apply(self, observed: Mapping[str, Histogram]) -> ModelProto:
        cpu, graph = self._target == "cpu", Writer("int8")
        quantisers = {
            name: Quantiser.covering(
                *observed[source].best_range(symmetric=not cpu), signed=not cpu
            )
            for name, source in self._ranges.items()
        }
        stem = ByteStem.find(self._model, self.layers) if cpu else None
        rounded: dict[str, str] = {}
        for original in self._nodes:
            (node,) = rewired([original], rounded)
            result = node.output[0]
            if result in self.layers:
                source = original.input[0]
                means = observed[source].channel_means
                if stem and result == stem.conv.output[0]:
                    stem.write(graph, means)
                    node = graph.nodes.pop()
                else:
                    constants = conv_constants(self._model, original)
                    input_scale = quantisers[source].scale if cpu else None
                    node.input[1:] = write_weights(graph, *constants, means, input_scale)
            elif node.op_type == "Conv" and cpu and self._activated(original) in quantisers:
                # ONNX Runtime would itself quantise, to 8 bits, a Conv that Q/DQ nodes touch.
                lowest = graph.constant(np.finfo(np.float32).min, np.float32)
                node.input[0] = graph.op("Max", node.input[0], lowest)
            graph.nodes.append(node)
            if result in quantisers:
                quantiser = quantisers[result]
                rounded[result] = quantiser.write_dq(graph, quantiser.write_q(graph, result))
        return assemble(self._model, graph.nodes, graph.constants)
