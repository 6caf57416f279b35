"""INT8 for a transformer on `cpu`: its linear layers, with each input's range found as it runs.

A few tokens hold values far above the rest, and by how much depends on the image, so no calibrated
range serves. Weights are rounded once, with a scale for each output.
"""

import math
from collections.abc import Collection

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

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
    graph, quantised = Writer("int8"), set()
    for node in model.graph.node:
        if node.output[0] not in layers:
            graph.nodes.append(node)
            continue
        source, weight = node.input[0], constant_value(model, node.input[1])
        assert weight is not None
        values, scale, zero = parts = [f"{source}/{part}" for part in ("bytes", "scale", "zero")]
        if source not in quantised:
            graph.nodes.append(helper.make_node("DynamicQuantizeLinear", [source], parts, values))
            quantised.add(source)
        steps = np.maximum(np.abs(weight).max(axis=0) / CPU_WEIGHT_LIMIT, 1e-20)
        integers = graph.constant((weight / steps).round(), np.int8)
        zeros = graph.constant(np.zeros(len(steps)), np.int8)
        sums = graph.op("MatMulInteger", values, integers, zero, zeros)
        factors = graph.op("Mul", scale, graph.constant(steps, np.float32))
        graph.op(
            "Mul", graph.op("Cast", sums, to=TensorProto.FLOAT), factors, output=node.output[0]
        )
    return assemble(model, graph.nodes, graph.constants)
