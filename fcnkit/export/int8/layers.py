"""The layers that INT8 can round: convolutions and linear layers with constant weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from fcnkit.core.images.arrays import Floats
from fcnkit.runtime.graph.edit import IMAGE, LOGITS, Writer, attributes, nodes_between, readers_of

_WIDEST_KERNEL = 8  # on the image; a wider one cuts it into a transformer's patches


@dataclass(frozen=True)
class Layer:
    """A Conv, or a MatMul with the Add of its bias, which is held as a 1x1 convolution."""

    nodes: tuple[NodeProto, ...]
    stored_weight: TensorProto
    stored_bias: TensorProto | None

    @property
    def source(self) -> str:
        return str(self.nodes[0].input[0])

    @property
    def result(self) -> str:
        return str(self.nodes[-1].output[0])

    @property
    def is_linear(self) -> bool:
        return bool(self.nodes[0].op_type == "MatMul")

    @property
    def groups(self) -> int:
        return int(attributes(self.nodes[0]).get("group", 1))

    @property
    def weight(self) -> Floats:
        """[outputs, inputs of a group, rows, columns]"""
        weight = numpy_helper.to_array(self.stored_weight)
        return weight.T[:, :, None, None] if self.is_linear else weight

    @property
    def bias(self) -> Floats:
        if self.stored_bias is None:
            return np.zeros(self.stored_weight.dims[-1 if self.is_linear else 0], np.float32)
        return numpy_helper.to_array(self.stored_bias)

    def by_weight(self, values: Floats) -> Floats:
        """A value for each input channel, shaped to multiply `weight`."""
        if self.groups == 1:
            return values.reshape(1, -1, 1, 1)
        rows = self.stored_weight.dims[0] // self.groups
        return values.reshape(self.groups, -1, 1, 1).repeat(rows, axis=0)

    def stored(self, weight: Floats) -> Floats:
        """In the order of axes that the node takes."""
        return weight[:, :, 0, 0].T if self.is_linear else weight

    def write(self, graph: Writer, source: str, weight: str, bias: str) -> None:
        if self.is_linear:
            graph.op("Add", graph.op("MatMul", source, weight), bias, output=self.result)
        else:
            graph.op("Conv", source, weight, bias, output=self.result, **attributes(self.nodes[0]))


def find_layers(model: ModelProto) -> dict[str, Layer]:
    """By their results, in running order."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    readers, layers = readers_of(model), []
    for node in model.graph.node:
        if node.op_type not in ("Conv", "MatMul") or node.input[0] in constants:
            continue
        if not all(name in constants for name in node.input[1:] if name):
            continue
        weight, *bias = (constants[name] for name in node.input[1:] if name)
        if node.op_type == "Conv" and len(weight.dims) == 4:
            layers.append(Layer((node,), weight, bias[0] if bias else None))
        elif node.op_type == "MatMul" and len(weight.dims) == 2:
            after = readers[node.output[0]]
            is_add = [each.op_type for each in after] == ["Add"]
            bias = [constants[name] for each in after for name in each.input if name in constants]
            if is_add and bias and bias[0].dims == weight.dims[1:]:
                layers.append(Layer((node, after[0]), weight, bias[0]))
            else:
                layers.append(Layer((node,), weight, None))
    return {layer.result: layer for layer in layers}


def layers_worth_rounding(model: ModelProto) -> dict[str, Layer]:
    """All but four kinds, which INT8 would hardly speed up, and whose errors cost the most."""
    layers = find_layers(model)
    pooled = pooled_tensors(model)
    in_float = {
        *_score_layers(model, layers),
        *(name for name, layer in layers.items() if layer.source in pooled),
        *(name for name, layer in layers.items() if _makes_patches(layer)),
        *_first_separable_block(model, layers, pooled),
    }
    return {name: layer for name, layer in layers.items() if name not in in_float}


def pooled_tensors(model: ModelProto) -> set[str]:
    """Those with one value for each channel of an image, as in a squeeze-and-excitation gate."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    pooled: set[str] = set()
    for node in model.graph.node:
        variables = [name for name in node.input if name and name not in constants]
        axes = constants.get([*node.input, "", ""][1]) if node.op_type == "ReduceMean" else None
        is_global = node.op_type == "GlobalAveragePool" or (axes and list(axes.dims) == [2])
        if is_global or (variables and pooled.issuperset(variables) and node.op_type != "Resize"):
            pooled.update(node.output)
    return pooled


def _score_layers(model: ModelProto, layers: Mapping[str, Layer]) -> set[str]:
    """Scores of 8 bits would tie. A linear layer's result is never rounded."""
    tail = nodes_between(model.graph.node, layers, [LOGITS])
    names = {LOGITS, *(name for node in tail for name in node.input)}
    return {name for name in names if name in layers and not layers[name].is_linear}


def _makes_patches(layer: Layer) -> bool:
    _, inputs, *kernel = layer.stored_weight.dims
    return inputs == 3 and max(kernel, default=0) > _WIDEST_KERNEL


def _first_separable_block(
    model: ModelProto, layers: Mapping[str, Layer], pooled: set[str]
) -> set[str]:
    """Of a MobileNet: the first convolution, the depthwise one after it, and the one after that.

    The depthwise layer takes small differences of large, smooth values. Rounding those causes more
    error than rounding all of MobileNetV3's other tensors.
    """
    feeders: dict[str, set[str]] = {IMAGE: set()}  # the nearest layers before each tensor
    for node in model.graph.node:
        found = set().union(*(feeders.get(name, ()) for name in node.input if name not in pooled))
        feeders |= {name: {name} if name in layers else found for name in node.output}

    def after(earlier: set[str]) -> set[str]:
        return {name for name, layer in layers.items() if feeders.get(layer.source) == earlier}

    block = set()
    for first in after(set()):
        for depthwise in (name for name in after({first}) if layers[name].groups > 1):
            block |= {first, depthwise, *after({depthwise})}
    return block
