"""An INT8 graph, which is written for ONNX Runtime, in the form that OpenVINO runs fastest.

- A linear layer becomes a 1x1 convolution, with the same sums. Without VNNI, OpenVINO's integer
  MatMul is slower than its float one, and four times slower than its integer convolution.
- ONNX Runtime needs a convolution's result in 8 bits even if a smooth activation is next. OpenVINO
  can run that inside the convolution, so such a result is only clipped to its range.
- It finds an integer layer by the Q node before it, so the image's own bytes get one, to no effect.
"""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from fcnkit.runtime.graph.edit import Writer, assemble, readers_of
from fcnkit.runtime.graph.weights import SplitGraph

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_SMOOTH_ACTIVATIONS = ({"HardSwish"}, {"HardSigmoid", "Mul"}, {"Sigmoid", "Mul"})


def for_openvino(split: SplitGraph) -> SplitGraph:
    model, graph = split.onnx, Writer("openvino")
    readers, constants = readers_of(model), {each.name: each for each in model.graph.initializer}
    makers = {node.output[0]: node for node in model.graph.node}

    def maker(node: NodeProto, place: int = 0) -> NodeProto:
        return makers.get(node.input[place] if place < len(node.input) else "", NodeProto())

    for node in model.graph.node:
        result, before = node.output[0], maker(node)
        pair, weight = (before.op_type, node.op_type), maker(before, 1)
        next_kinds = {each.op_type for each in readers[result]}
        if pair == ("MatMul", "Add") and weight.op_type == _DQ and weight.input[0] in constants:
            _write_as_conv(graph, before.input[0], weight, node, constants)
        elif pair == (_Q, _DQ) and next_kinds in _SMOOTH_ACTIVATIONS:
            scale, zero = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
            ends = (graph.constant((end - int(zero)) * scale, np.float32) for end in (0, 255))
            graph.op("Clip", before.input[0], *ends, output=result)
        elif pair == ("Transpose", _DQ):
            pixels = graph.op(_Q, graph.op(_DQ, *node.input), *node.input[1:])
            graph.op(_DQ, pixels, *node.input[1:], output=result)
        else:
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
    kernel = graph.op(_DQ, kernel, *weight.input[1:], axis=0)
    row = graph.op("Reshape", tokens, graph.constant([1, 1, -1, inputs]))
    sums = graph.op("Conv", graph.op("Transpose", row, perm=[0, 3, 1, 2]), kernel, bias.input[1])
    shape = graph.op("Concat", graph.op("Shape", tokens, end=-1), graph.constant([outputs]), axis=0)
    sums = graph.op("Transpose", sums, perm=[0, 2, 3, 1])
    graph.op("Reshape", sums, shape, output=bias.output[0])
