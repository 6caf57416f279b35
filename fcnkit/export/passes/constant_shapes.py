"""Take arithmetic on shapes out of the graph, where the result follows a simple rule. Exact.

PyTorch exports `flatten` as Shape, Slice, Mul and Concat. ONNX Runtime's CUDA provider would run
those on the CPU, which the `cuda` engine forbids. Each computed shape is measured at several sizes,
and replaced by the first of these that gives the same:

1. a constant, in which 0 keeps the input's length and one -1 takes the rest (Reshape only);
2. the Shape of an earlier tensor;
3. the Shape of an earlier tensor's first image.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto

from fcnkit.runtime.fp16.ranges import float_tensors
from fcnkit.runtime.graph.edit import IMAGE, Writer, assemble, attributes, rewired, tensor_info
from fcnkit.runtime.graph.weights import split_weights
from fcnkit.runtime.ort import open_split, session_options, translated_errors

# The batch, the rows, the columns and their products differ from each other, and between inputs.
_INPUTS = ((2, 3, 96, 160), (1, 3, 224, 128), (3, 3, 64, 32))
_SHAPE_INPUT = {"Reshape": 1, "Resize": 3}

Shapes = dict[str, NDArray[np.int64]]  # of each tensor: [input, axis]


def fix_shapes(model: ModelProto) -> ModelProto:
    """For a graph that takes any batch and size. Unless every shape has a rule, none changes."""
    constants = {tensor.name for tensor in model.graph.initializer} | {""}

    def is_computed(node: NodeProto) -> bool:
        place = _SHAPE_INPUT.get(node.op_type, len(node.input))
        return not constants.issuperset(node.input[place:][:1]) and "axes" not in attributes(node)

    floats = float_tensors(model)
    nodes = rewired(model.graph.node, {})
    if not any(is_computed(node) and node.output[0] in floats for node in nodes):
        return model
    shapes, writer = _measure(model, floats), Writer("shapes")
    earlier = {IMAGE: shapes[IMAGE]}
    for node in nodes:
        if is_computed(node) and node.output[0] in shapes:
            shape = next(_simpler_shapes(writer, node, shapes[node.output[0]], earlier), None)
            if shape is None:
                return model
            node.input[_SHAPE_INPUT[node.op_type]] = shape
            if node.op_type == "Reshape":
                del node.attribute[:]  # allowzero
        writer.nodes.append(node)
        earlier |= {name: shapes[name] for name in node.output if name in shapes}
    return assemble(model, writer.nodes, writer.constants)


def _simpler_shapes(
    graph: Writer, node: NodeProto, wanted: NDArray[np.int64], earlier: Shapes
) -> Iterator[str]:
    if node.op_type == "Reshape" and node.input[0] in earlier:
        given = earlier[node.input[0]].T
        lengths = []
        for axis, column in enumerate(wanted.T):
            if (column == column[0]).all():
                lengths.append(column[0])
            else:
                lengths.append(0 if axis < len(given) and (column == given[axis]).all() else -1)
        if lengths.count(-1) <= 1:
            yield graph.constant(lengths)
    for name, shape in earlier.items():
        if np.array_equal(shape, wanted):
            yield graph.op("Shape", name)
    for name, shape in earlier.items():
        if np.array_equal(shape[:, 1:], wanted[:, 1:]) and (wanted[:, 0] == 1).all():
            yield graph.op("Shape", graph.slice(name, [0], [1], [0]))


def _measure(model: ModelProto, floats: set[str]) -> Shapes:
    names = [IMAGE, *(name for node in model.graph.node for name in node.output if name in floats)]
    meters = Writer("shape")
    outputs = [tensor_info(meters.op("Shape", name), TensorProto.INT64, [None]) for name in names]
    metered = assemble(model, [*model.graph.node, *meters.nodes], outputs=outputs)
    session = open_split(split_weights(metered), "the model", session_options())
    with translated_errors("run the model at three sizes"):
        runs = [session.run(None, {IMAGE: np.zeros(shape, np.float32)}) for shape in _INPUTS]
    return {name: np.array(found) for name, *found in zip(names, *runs, strict=True)}
