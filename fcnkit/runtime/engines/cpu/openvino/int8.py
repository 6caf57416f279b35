"""An INT8 graph, which is written for ONNX Runtime, in the form that OpenVINO runs fastest.

- A linear layer becomes a 1x1 convolution, with the same sums. Without VNNI, OpenVINO's integer
  MatMul is slower than its float one, and four times slower than its integer convolution.
- ONNX Runtime needs a convolution's result in 8 bits even if a smooth activation is next. OpenVINO
  can run that inside the convolution, so such a result is only clipped to its range.
"""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from fcnkit.runtime.graph.edit import Writer, assemble, readers_of
from fcnkit.runtime.graph.weights import SplitGraph

_SMOOTH_ACTIVATIONS = ({"HardSwish"}, {"HardSigmoid", "Mul"}, {"Sigmoid", "Mul"})


def for_openvino(split: SplitGraph) -> SplitGraph:
    model, graph = split.onnx, Writer("openvino")
    readers, constants = readers_of(model), {each.name: each for each in model.graph.initializer}
    makers = {node.output[0]: node for node in model.graph.node}
    for node in model.graph.node:
        chain = [node]  # and what makes its first input, and so on
        while len(chain) < 3 and chain[-1].input and chain[-1].input[0] in makers:
            chain.append(makers[chain[-1].input[0]])
        kinds = [each.op_type for each in chain]
        next_kinds = {each.op_type for each in readers[node.output[0]]}
        if kinds == ["Add", "MatMul", "DequantizeLinear"] and chain[1].input[1] in makers:
            weight = makers[chain[1].input[1]]
            if weight.op_type == "DequantizeLinear" and node.input[1] in constants:
                _write_as_conv(graph, chain[1].input[0], weight, node, constants)
                continue
        if (
            kinds[:2] == ["DequantizeLinear", "QuantizeLinear"]
            and next_kinds in _SMOOTH_ACTIVATIONS
        ):
            scale, zero = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
            ends = (graph.constant((end - int(zero)) * scale, np.float32) for end in (0, 255))
            graph.op("Clip", chain[1].input[0], *ends, output=node.output[0])
            continue
        graph.nodes.append(node)
    return split._replace(onnx=assemble(model, graph.nodes, graph.constants))


def _write_as_conv(
    graph: Writer,
    tokens: str,
    weight: NodeProto,
    bias: NodeProto,
    constants: Mapping[str, TensorProto],
) -> None:
    """Its integer kernels keep the channels last, so for a known size no data moves."""
    inputs, outputs = constants[weight.input[0]].dims
    kernel = graph.op("Unsqueeze", graph.op("Transpose", weight.input[0]), graph.constant([2, 3]))
    kernel = graph.op("DequantizeLinear", kernel, *weight.input[1:], axis=0)
    row = graph.op("Reshape", tokens, graph.constant([1, 1, -1, inputs]))
    sums = graph.op("Conv", graph.op("Transpose", row, perm=[0, 3, 1, 2]), kernel, bias.input[1])
    shape = graph.op("Concat", graph.op("Shape", tokens, end=-1), graph.constant([outputs]), axis=0)
    sums = graph.op("Transpose", sums, perm=[0, 2, 3, 1])
    graph.op("Reshape", sums, shape, output=bias.output[0])
