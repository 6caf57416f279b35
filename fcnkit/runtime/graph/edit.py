"""The few operations that every graph rewrite is made of."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from fcnkit.core.sizes import GRID

IMAGE, MASK, LOGITS = "image", "mask", "logits"
HALF_SUFFIX = "/half"  # ends the name of a tensor's half-precision twin
END = 2**31 - 1  # of an axis, for Slice
OPSET = 18  # runs on the widest range of ONNX Runtime's CUDA releases, and on TensorRT 10
IR_VERSION = 9  # the onnx package's own default is too new for a slightly older ONNX Runtime


class Writer:
    """Collects new nodes and constants. Names are the prefix and a counter, so they repeat."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.int64, name: str = "") -> str:
        name = name or f"{self._prefix}/constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def op(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        name = f"{self._prefix}/{op_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        return output or name

    def slice(self, tensor: str, starts: list[int], ends: list[int], axes: list[int]) -> str:
        return self.op("Slice", tensor, *map(self.constant, (starts, ends, axes)))


def tensor_info(name: str, element: int, shape: Sequence[int | str | None]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, element, shape)


def plain_ends(
    class_count: int, size: tuple[int, int] | None = None, one_image: bool = False
) -> tuple[list[ValueInfoProto], list[ValueInfoProto]]:
    """The input and the output of a plain graph."""
    batch: int | str = 1 if one_image else "batch"
    area: Sequence[int | str] = size or (f"{GRID}*h", f"{GRID}*w")
    return (
        [tensor_info(IMAGE, TensorProto.FLOAT, [batch, 3, *area])],
        [tensor_info(LOGITS, TensorProto.FLOAT, [batch, class_count, *area])],
    )


def clear_notes(model: ModelProto) -> None:
    """Exporters leave stack traces, with the user's paths in them."""
    for item in (*model.graph.node, *model.graph.initializer):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")


def empty_model() -> ModelProto:
    return ModelProto(opset_import=[helper.make_opsetid("", OPSET)])


def sides(value: ValueInfoProto) -> list[int | str]:
    return [side.dim_param or side.dim_value for side in value.type.tensor_type.shape.dim]


def constant_value(model: ModelProto, name: str) -> NDArray[Any] | None:
    tensors = (tensor for tensor in model.graph.initializer if tensor.name == name)
    return next(map(numpy_helper.to_array, tensors), None)


def attributes(node: NodeProto) -> dict[str, Any]:
    values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    return {key: val.decode() if isinstance(val, bytes) else val for key, val in values.items()}


def readers_of(model: ModelProto) -> dict[str, list[NodeProto]]:
    """The nodes that read each tensor's values."""
    readers = defaultdict(list)
    for node in model.graph.node:
        for name in node.input if node.op_type != "Shape" else ():
            readers[name].append(node)
    return readers


def nodes_between(
    nodes: Iterable[NodeProto], inputs: Iterable[str], outputs: Iterable[str]
) -> list[NodeProto]:
    """Of nodes in running order, those that compute the outputs once the inputs are given."""
    given, wanted = set(inputs), set(outputs)
    needed = []
    for node in reversed(list(nodes)):
        if any(name in wanted and name not in given for name in node.output):
            needed.append(node)
            wanted.update(name for name in node.input if name)
    return needed[::-1]


def assemble(
    model: ModelProto,
    nodes: Iterable[NodeProto],
    constants: Iterable[TensorProto] = (),
    *,
    inputs: Sequence[ValueInfoProto] | None = None,
    outputs: Sequence[ValueInfoProto] | None = None,
) -> ModelProto:
    """A new model from these nodes and `model`'s constants, less all that the outputs do not use.

    A new constant replaces an old one of its name. Metadata is not carried over.
    """
    inputs = model.graph.input if inputs is None else inputs
    outputs = model.graph.output if outputs is None else outputs
    kept = nodes_between(nodes, (each.name for each in inputs), (each.name for each in outputs))
    used = {name for node in kept for name in node.input}
    by_name = {tensor.name: tensor for tensor in (*model.graph.initializer, *constants)}
    ir_version = max(IR_VERSION, helper.find_min_ir_version_for(list(model.opset_import), True))
    result = ModelProto(ir_version=ir_version, producer_name="fcnkit")
    result.opset_import.extend(model.opset_import)
    result.graph.name = "fcnkit"
    result.graph.node.extend(kept)
    result.graph.input.extend(inputs)
    result.graph.output.extend(outputs)
    for name, tensor in by_name.items():
        if name in used:
            result.graph.initializer.add().CopyFrom(tensor)  # `extend` would serialise it
    return result


def rewired(nodes: Iterable[NodeProto], renames: dict[str, str]) -> list[NodeProto]:
    """Copies of the nodes that read other tensors."""
    copies = []
    for node in nodes:
        copy = NodeProto()
        copy.CopyFrom(node)
        copy.input[:] = [renames.get(name, name) for name in node.input]
        copies.append(copy)
    return copies
