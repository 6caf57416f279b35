"""A graph with its weights apart. A library then takes them without the costs of serialising and
parsing, which are most of a cold start."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto, numpy_helper

from fcnkit.runtime.graph.edit import assemble

_LARGE_TENSOR = 1 << 14
_PLAIN_TYPES = (TensorProto.FLOAT, TensorProto.INT8, TensorProto.FLOAT16)


class SplitGraph(NamedTuple):
    onnx: ModelProto  # each large tensor is an initializer that says its data is external
    weights: dict[str, NDArray[Any]]


def split_weights(model: ModelProto, outputs: Sequence[ValueInfoProto] | None = None) -> SplitGraph:
    """The part of a model that computes `outputs`; by default, all of it."""
    arrays, stubs = {}, []
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) >= _LARGE_TENSOR and tensor.data_type in _PLAIN_TYPES:
            arrays[tensor.name] = numpy_helper.to_array(tensor)
            stub = TensorProto(
                name=tensor.name,
                dims=tensor.dims,
                data_type=tensor.data_type,
                data_location=TensorProto.EXTERNAL,
            )
            stub.external_data.add(key="location", value="memory")
            stubs.append(stub)
    part = assemble(model, model.graph.node, stubs, outputs=outputs)
    used = (tensor.name for tensor in part.graph.initializer)
    return SplitGraph(part, {name: arrays[name] for name in used if name in arrays})
