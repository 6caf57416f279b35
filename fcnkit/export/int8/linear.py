"""INT8 for a transformer on `cpu`: its linear layers, with each token's range found as it runs.

A few tokens hold values far above the rest, and by how much depends on the image, so no calibrated
range serves, nor one for a whole batch. Weights are rounded once, with a scale for each output.
"""

import math
from collections.abc import Collection

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from fcnkit.export.int8.qdq import CPU_WEIGHT_LIMIT
from fcnkit.runtime.graph.edit import Writer, assemble, constant_value

TRANSFORMER_SHARE = 0.9  # of the weights; the convolutions are then not worth their rounding


def linear_layers(model: ModelProto) -> dict[str, NodeProto]:
    """By their outputs; none, unless they hold nearly all of the weights."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    layers = {
        node.output[0]: node
        for node in model.graph.node
        if node.op_type == "MatMul" and len(shapes.get(node.input[1], ())) == 2
    }
    held = sum(math.prod(shapes[node.input[1]]) for node in layers.values())
    return layers if held > TRANSFORMER_SHARE * sum(map(math.prod, shapes.values())) else {}


def quantise_linear(model: ModelProto, layers: Collection[str]) -> ModelProto:
    graph = Writer("int8")
    step, zero = graph.constant(1 / 127, np.float32), graph.constant(128, np.uint8)
    quantised: dict[str, tuple[str, str]] = {}  # an input's bytes, and each token's largest value
    for node in model.graph.node:
        if node.output[0] not in layers:
            graph.nodes.append(node)
            continue
        source, weight = node.input[0], constant_value(model, node.input[1])
        assert weight is not None
        if source not in quantised:
            peaks = graph.op("ReduceMax", graph.op("Abs", source), graph.constant([-1]))
            peaks = graph.op("Add", peaks, graph.constant(1e-20, np.float32))
            scaled = graph.op("Div", source, peaks)
            quantised[source] = graph.op("QuantizeLinear", scaled, step, zero), peaks
        values, peaks = quantised[source]
        steps = np.maximum(np.abs(weight).max(axis=0) / CPU_WEIGHT_LIMIT, 1e-20)
        integers = graph.constant((weight / steps).round(), np.int8)
        sums = graph.op(
            "Cast", graph.op("MatMulInteger", values, integers, zero), to=TensorProto.FLOAT
        )
        sums = graph.op("Mul", sums, graph.constant(steps / 127, np.float32))
        graph.op("Mul", sums, peaks, output=node.output[0])
    return assemble(model, graph.nodes, graph.constants)
