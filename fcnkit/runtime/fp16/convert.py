"""The fp16 pass: writes half precision into the graph, where TensorRT and CUDA both find it.

It costs rounding: about one part in a thousand after each node. A node stays in fp32 if any tensor
that it reads or writes could overflow, or is so small that it would lose its digits. The graph's
input and output keep their types. A known head changes as a whole, so engines still recognise it.

In a transformer, LayerNormalization and Softmax stay in fp32, and so do the residual sums and the
attention scores that they read. None of these holds many weights, and users of TensorRT 10 report
wrong masks when they are in fp16.
"""

from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from fcnkit.core.errors import InputError, check_choice
from fcnkit.core.spec import PRECISIONS
from fcnkit.runtime.fp16.ranges import float_tensors, peaks
from fcnkit.runtime.graph.edit import HALF_SUFFIX, MASK, Writer, assemble, nodes_between, rewired
from fcnkit.runtime.graph.head import write_head
from fcnkit.runtime.model_file import RANGES_KEY, ModelFile

HEADROOM = 16  # for real images, and partial sums, that go beyond what was measured
LARGEST = float(np.finfo(np.float16).max) / HEADROOM
SMALLEST = float(np.finfo(np.float16).smallest_normal) * HEADROOM

# The operators known to take half precision, and how many of their first inputs hold data.
_DATA_INPUTS = {
    "Add": 2, "AveragePool": 1, "Cast": 1, "Concat": 99, "Conv": 3, "ConvTranspose": 3,
    "DepthToSpace": 1, "Div": 2, "Erf": 1, "Gemm": 3, "HardSigmoid": 1, "HardSwish": 1,
    "LeakyRelu": 1, "MatMul": 2, "MaxPool": 1, "Mul": 2, "Pad": 3, "Relu": 1, "Reshape": 1,
    "Resize": 1, "Sigmoid": 1, "Slice": 1, "Sub": 2, "Transpose": 1,
}  # fmt: skip
_NORMALISING = {"LayerNormalization": "Add", "Softmax": "MatMul"}  # and what usually feeds each


def at_precision(model: ModelFile, precision: str | None) -> ModelFile:
    """The model at the precision asked for; None means the file's own."""
    if precision is None or precision == model.spec.precision:
        return model
    check_choice("the precision", precision, PRECISIONS)
    if precision == "int8":
        raise InputError("INT8 needs images; use `fcnkit export --precision int8 --calibrate DIR`")
    if model.spec.precision != "fp32":
        raise InputError(
            f"{model.name} is {model.spec.precision}, and cannot become {precision}; "
            "use the fp32 export"
        )
    graph, head_input = _to_half(model)
    records = {key: value for key, value in model.records.items() if key != RANGES_KEY}
    spec = replace(model.spec, precision="fp16", head_input=head_input)
    return ModelFile(model.name, graph, spec, records)


def _to_half(model: ModelFile) -> tuple[ModelProto, str | None]:
    """The new graph, and the tensor that its head now reads."""
    graph, floats = model.onnx.graph, float_tensors(model.onnx)
    constants = {
        each.name: numpy_helper.to_array(each) for each in graph.initializer if each.name in floats
    }
    largest = peaks(model) | {name: np.abs(each).max(initial=0) for name, each in constants.items()}
    safe = {name for name, peak in largest.items() if peak == 0 or SMALLEST <= peak <= LARGEST}
    head = nodes_between(graph.node, [model.head.scores], [MASK]) if model.head else []
    in_head = {node.output[0] for node in head}
    head_data = {name for node in head for name in node.input if name in floats}

    exact = _exact_results(model.onnx)

    writer = Writer("fp16")
    halves: dict[str, str] = {}  # an fp32 tensor's name, to that of its half-precision twin

    def half_of(name: str) -> str:
        if name not in halves and name in constants:
            halves[name] = writer.constant(constants[name], np.float16, name + HALF_SUFFIX)
        elif name not in halves:
            halves[name] = writer.op("Cast", name, to=TensorProto.FLOAT16)
        return halves[name]

    for node in (node for node in graph.node if node.output[0] not in in_head):
        data = [name for name in node.input[: _DATA_INPUTS.get(node.op_type, 0)] if name in floats]
        result = node.output[0]
        can_halve = node.op_type in _DATA_INPUTS and len(node.output) == 1 and result not in exact
        if can_halve and safe >= {*data, result}:
            halves[result] = result + HALF_SUFFIX
            twin = _half_twin(node, {name: half_of(name) for name in data}, halves[result])
            writer.nodes.append(twin)
            # Dropped again by `assemble` wherever no fp32 node reads it.
            writer.op("Cast", halves[result], to=TensorProto.FLOAT, output=result)
        elif node.op_type == "Shape":  # so that no cast back is made for its sake alone
            writer.nodes += rewired([node], halves)
        else:
            writer.nodes.append(node)

    head_input = model.spec.head_input
    if model.head and model.head.scores in halves and head_data <= safe:
        head_input = halves[model.head.scores]
        half_head = write_head(replace(model.head, scores=head_input, dtype=np.float16))
        head = half_head.nodes
        writer.constants += half_head.constants
    return assemble(model.onnx, [*writer.nodes, *head], writer.constants), head_input


def _exact_results(model: ModelProto) -> set[str]:
    """Residual sums and attention scores."""
    nodes, weights = model.graph.node, {each.name for each in model.graph.initializer}
    readers = {node.input[0]: node.op_type for node in nodes if node.op_type in _NORMALISING}
    return {
        node.output[0]
        for node in nodes
        if _NORMALISING.get(readers.get(node.output[0], "")) == node.op_type
        and weights.isdisjoint(node.input)
    }


def _half_twin(node: NodeProto, inputs: dict[str, str], output: str) -> NodeProto:
    if node.op_type == "Cast":
        source = inputs.get(node.input[0], node.input[0])
        return helper.make_node("Cast", [source], [output], node.name, to=TensorProto.FLOAT16)
    (twin,) = rewired([node], inputs)
    twin.output[0] = output
    return twin


def rounded_like_a_gpu(model: ModelFile) -> ModelFile:
    """An fp32 graph that rounds, and overflows, after each node that is fp16 in `model`."""
    graph = model.onnx.graph
    writer = Writer("rounded")
    halves = {each.name for each in graph.initializer if each.data_type == TensorProto.FLOAT16}
    for tensor in graph.initializer:
        if tensor.name in halves:
            writer.constant(numpy_helper.to_array(tensor), np.float32, tensor.name)
    for node in graph.node:
        (twin,) = rewired([node], {})
        if node.op_type == "Cast":
            is_half = node.attribute[0].i == TensorProto.FLOAT16
            twin.attribute[0].i = TensorProto.FLOAT if is_half else node.attribute[0].i
        else:
            is_half = node.op_type not in ("ArgMax", "Shape") and not halves.isdisjoint(node.input)
        writer.nodes.append(twin)
        if is_half:
            halves.add(node.output[0])
            twin.output[0] = f"{node.output[0]}/exact"
            rounded = writer.op("Cast", twin.output[0], to=TensorProto.FLOAT16)
            # ONNX Runtime removes a pair of casts that touch, so a no-op keeps them apart.
            rounded = writer.op("Transpose", writer.op("Transpose", rounded))
            writer.op("Cast", rounded, to=TensorProto.FLOAT, output=node.output[0])
    rounding = assemble(model.onnx, writer.nodes, writer.constants)
    return replace(model, onnx=rounding, spec=replace(model.spec, head_input=None))
