"""The INT8 pass: QuantizeLinear and DequantizeLinear (Q/DQ) nodes, as a target wants them.

    target  activations            weights    bias   Q/DQ on each layer's input, and on
    cpu     uint8, any zero point  -64 to 64  int32  both ends of Conv, Add and MaxPool
    trt     int8, zero point 0     +-127      float  an Add's skip input

Weights have a scale for each output. Without VNNI, x86 adds pairs of uint8-by-int8 products in 16
bits; 2 * 255 * 64 just fits. A linear layer's result stays in float, and so does attention.

It costs rounding to 8 bits, which `export` measures.
"""

from collections.abc import Collection, Mapping

import numpy as np
from onnx import ModelProto, NodeProto

from fcnkit.core.images.arrays import Floats
from fcnkit.export.int8.calibration import Channels
from fcnkit.export.int8.layers import Layer, layers_worth_rounding
from fcnkit.export.int8.qdq import Quantiser, Rounded
from fcnkit.export.int8.stem import ByteStem
from fcnkit.runtime.graph.edit import Writer, assemble, nodes_between, readers_of, rewired

_FUSED_ACTIVATIONS = (["Relu"], ["Clip"])
_HARD_SWISH_START = -3.0  # below which it is zero


class Int8Plan:
    """Which layers, and so which tensors, get quantised."""

    def __init__(self, model: ModelProto, target: str, keep_float: Collection[str] = ()) -> None:
        """`keep_float` names layers by their results."""
        self._model, self._is_for_cpu = model, target == "cpu"
        self._nodes, self._readers = list(model.graph.node), readers_of(model)
        worthy = layers_worth_rounding(model)
        self.layers = {name: layer for name, layer in worthy.items() if name not in keep_float}
        stems = (ByteStem.find(model, layer) for layer in self.layers.values())
        self._stems = {stem.layer.result: stem for stem in stems if stem and self._is_for_cpu}
        # Each quantised tensor, and the tensor whose values set its range.
        self._ranges = {
            layer.source: layer.source
            for name, layer in self.layers.items()
            if name not in self._stems
        }
        self._integer_nodes: set[str] = set()  # by their results; they read rounded inputs
        self._integer_tensors: set[str] = set()  # which exist only in their rounded form
        (self._plan_for_cpu if self._is_for_cpu else self._plan_for_trt)()

    @property
    def tensors(self) -> dict[str, int]:
        """Those that calibration must observe, and the axis of each one's channels."""
        sources = {layer.source: -1 if layer.is_linear else 1 for layer in self.layers.values()}
        return dict.fromkeys(self._ranges, 1) | sources

    def activated(self, name: str) -> str:
        """The tensor after the activation that its maker fuses with, if there is one."""
        readers = self._readers[name]
        is_fused = [each.op_type for each in readers] in _FUSED_ACTIVATIONS
        return readers[0].output[0] if is_fused else name

    def _plan_for_cpu(self) -> None:
        ranges = self._ranges
        tokens = {layer.source for layer in self.layers.values() if layer.is_linear}
        for node in self._nodes:
            result, layer = node.output[0], self.layers.get(node.output[0])
            joins = node.op_type == "Add" and all(name in ranges for name in node.input)
            if (joins and tokens.isdisjoint(node.input)) or (layer and not layer.is_linear):
                rounded = self.activated(result)
                ranges[rounded] = rounded
            elif node.op_type == "MaxPool" and node.input[0] in ranges:
                rounded = result
                ranges[rounded] = ranges[node.input[0]]  # or it leaves integers to rescale
            else:
                continue
            self._integer_nodes.add(result)
            self._integer_tensors.add(rounded)

    def _plan_for_trt(self) -> None:
        def depth(name: str) -> int:
            return len(nodes_between(self._nodes, [], [name]))

        convs = {name for name, layer in self.layers.items() if not layer.is_linear}
        self._integer_tensors = {self.layers[name].source for name in convs}
        for node in self._nodes:
            if node.op_type == "Add" and not convs.isdisjoint(node.input):
                skip, deeper = sorted(node.input, key=depth)
                if deeper in convs and depth(skip):  # not a constant
                    self._ranges[skip] = skip
                    self._integer_nodes.add(node.output[0])

    def _quantiser(self, name: str, observed: Mapping[str, Channels]) -> Quantiser:
        source, signed = self._ranges[name], not self._is_for_cpu
        low, high = observed[source].range(symmetric=signed)
        if [node.op_type for node in self._readers[source]] == ["HardSwish"]:
            low = max(low, _HARD_SWISH_START)
        return Quantiser.covering(low, high, signed=signed)

    def apply(self, observed: Mapping[str, Channels]) -> ModelProto:
        graph = Writer("int8")
        quantisers = {name: self._quantiser(name, observed) for name in self._ranges}
        inner = {node.output[0] for layer in self.layers.values() for node in layer.nodes[:-1]}
        rounded: dict[str, str] = {}
        for node in self._nodes:
            result = node.output[0]
            if layer := self.layers.get(result):
                means = observed[layer.source].means
                if result in self._stems:
                    self._stems[result].write(graph, means)
                else:
                    scale = quantisers[layer.source].scale if self._is_for_cpu else None
                    _write_layer(graph, layer, rounded[layer.source], means, scale)
            elif result not in inner:
                self._write_other(graph, node, rounded)
            for name in (name for name in node.output if name in quantisers):
                quantiser = quantisers[name]
                rounded[name] = quantiser.write_dq(graph, quantiser.write_q(graph, name))
        return assemble(self._model, graph.nodes, graph.constants)

    def _write_other(self, graph: Writer, original: NodeProto, rounded: dict[str, str]) -> None:
        result = original.output[0]
        read = rounded if result in self._integer_nodes else self._integer_tensors & rounded.keys()
        (node,) = rewired([original], {name: rounded[name] for name in read})
        if self._is_for_cpu and node.op_type == "GlobalAveragePool":
            # ONNX Runtime's integer layers are NHWC, and it has only this form in that order.
            graph.op("ReduceMean", node.input[0], graph.constant([2, 3]), output=result)
            return
        if self._is_for_cpu and node.op_type == "Conv" and self.activated(result) in self._ranges:
            earlier = nodes_between(graph.nodes, [], node.input[:1])
            if any(each.op_type == "DequantizeLinear" for each in earlier):
                # ONNX Runtime would itself quantise, to 8 bits, a Conv between Q/DQ nodes.
                lowest = graph.constant(np.finfo(np.float32).min, np.float32)
                node.input[0] = graph.op("Max", node.input[0], lowest)
        graph.nodes.append(node)


def _write_layer(
    graph: Writer, layer: Layer, source: str, means: Floats, input_scale: float | None
) -> None:
    weights = Rounded.of(layer.weight, layer.bias, layer.by_weight(means), input_scale)
    layer.write(graph, source, *weights.write(graph, input_scale, is_linear=layer.is_linear))
