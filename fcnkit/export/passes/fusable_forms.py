"""Write two things in the form that the engines run fastest. Exact to fp32 rounding.

- Attention's keys are transposed in two steps, as both CPU engines fold the second into the MatMul.
- A BatchNormalization is folded into a Conv that follows it and has no padding.
"""

import numpy as np
from onnx import ModelProto, NodeProto

from fcnkit.runtime.graph.edit import Writer, assemble, attributes, constant_value, rewired


def to_fusable_forms(model: ModelProto) -> ModelProto:
    graph, nodes = Writer("fusable"), rewired(model.graph.node, {})
    makers = {node.output[0]: node for node in nodes}
    for node in nodes:
        if node.op_type == "MatMul" and (keys := makers.get(node.input[1])):
            _split_transpose(graph, keys, node)
        elif node.op_type == "Conv" and (norm := makers.get(node.input[0])):
            _fold_batch_norm(model, graph, norm, node)
        graph.nodes.append(node)
    return assemble(model, graph.nodes, graph.constants)


def _split_transpose(graph: Writer, keys: NodeProto, product: NodeProto) -> None:
    if keys.op_type == "Transpose" and attributes(keys).get("perm") == [0, 2, 3, 1]:
        by_head = graph.op("Transpose", keys.input[0], perm=[0, 2, 1, 3])
        product.input[1] = graph.op("Transpose", by_head, perm=[0, 1, 3, 2])


def _fold_batch_norm(model: ModelProto, graph: Writer, norm: NodeProto, conv: NodeProto) -> None:
    settings = attributes(conv)
    is_padded = any(settings.get("pads", [])) or "SAME" in settings.get("auto_pad", "")
    if norm.op_type != "BatchNormalization" or is_padded or settings.get("group", 1) != 1:
        return
    names = [name for name in (*norm.input[1:], *conv.input[1:]) if name]
    values = [each for name in names if (each := constant_value(model, name)) is not None]
    if len(values) < len(names) or values[4].ndim != 4:
        return
    gain, shift, mean, variance, weight, *bias = (each.astype(np.float64) for each in values)
    gain /= np.sqrt(variance + attributes(norm).get("epsilon", 1e-5))
    offset = weight.sum(axis=(2, 3)) @ (shift - mean * gain) + sum(bias)
    folded = weight * gain[:, None, None], offset
    conv.input[:] = [norm.input[0], *(graph.constant(each, np.float32) for each in folded)]
