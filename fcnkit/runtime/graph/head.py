"""The head of an exported graph: the last upsampling and the argmax.

With kernel 2s, stride s and padding s/2, a transposed convolution makes each s-by-s *cell* of its
output from one 2x2 neighbourhood of the zero-padded scores. That is one matrix product:

    [cells, 4 * classes] @ [4 * classes, s * s * classes]

It is exact for any kernel, and leaves the classes on the last axis, where argmax is cheapest. The
cells cover the image and half a stride around it, which is cropped after the argmax.
"""

import math
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from fcnkit.core.images.arrays import Floats
from fcnkit.core.spec import ModelSpec
from fcnkit.runtime.graph.edit import (
    END,
    HALF_SUFFIX,
    MASK,
    Writer,
    constant_value,
    nodes_between,
    tensor_info,
)

STRIDES = (2, 4, 8, 16, 32)
_SCALES, _KERNEL, _BIAS = "head/scales", "head/kernel", "head/bias"


@dataclass(frozen=True)
class Head:
    """Bilinear interpolation (`align_corners=False`) if there is no kernel, else a learned one."""

    scores: str
    classes: int
    stride: int
    kernel: Floats | None = None  # rows: corner, class in. Columns: row, column, class out.
    bias: Floats | None = None
    dtype: type[np.floating] = np.float32  # of the scores, and so of the arithmetic

    def scores_info(self) -> ValueInfoProto:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        return tensor_info(self.scores, element, [None, self.classes, None, None])


def write_head(head: Head) -> Writer:
    """The head as it is stored in a file. Changing this makes older files run as written."""
    graph = Writer("head")
    if head.kernel is None:
        labels = write_argmax(graph, write_resize(graph, head.scores, head.stride), axis=1)
    else:
        cells = write_neighbourhoods(graph, head.scores)
        scores = graph.op("MatMul", cells, graph.constant(head.kernel, head.dtype, _KERNEL))
        shape = graph.constant([0, 0, 0, head.stride**2, head.classes])
        scores = graph.op("Reshape", scores, shape)
        if head.bias is not None:
            scores = graph.op("Add", scores, graph.constant(head.bias, head.dtype, _BIAS))
        labels = graph.op("Transpose", write_argmax(graph, scores, axis=4), perm=[0, 3, 1, 2])
        labels = write_cells_to_image(graph, labels, head.stride)
    graph.op("Cast", labels, to=TensorProto.UINT8, output=MASK)
    return graph


def write_resize(graph: Writer, scores: str, stride: int) -> str:
    scales = graph.constant([1, 1, stride, stride], np.float32, _SCALES)
    return graph.op(
        "Resize", scores, "", scales, mode="linear", coordinate_transformation_mode="half_pixel"
    )


def write_argmax(graph: Writer, scores: str, axis: int) -> str:
    """Class ids as floats: TensorRT 10 casts to uint8 only from float or half."""
    labels = graph.op("ArgMax", scores, axis=axis, keepdims=0)
    return graph.op("Cast", labels, to=TensorProto.FLOAT)


def write_neighbourhoods(graph: Writer, scores: str) -> str:
    """[N, C, h, w] to [N, h + 1, w + 1, 4 * C]: each cell's four corners, zero outside."""
    padded = graph.op("Pad", scores, graph.constant([0, 0, 1, 1, 0, 0, 1, 1]))
    padded = graph.op("Transpose", padded, perm=[0, 2, 3, 1])
    corners = [
        graph.slice(padded, [down, right], [END if down else -1, END if right else -1], [1, 2])
        for down in (0, 1)
        for right in (0, 1)
    ]
    return graph.op("Concat", *corners, axis=3)


def write_cells_to_image(graph: Writer, labels: str, stride: int) -> str:
    """[N, s * s, h + 1, w + 1] to [N, h * s, w * s]."""
    image = graph.op("DepthToSpace", labels, blocksize=stride)
    image = graph.slice(image, [stride // 2] * 2, [-stride // 2] * 2, [2, 3])
    return graph.op("Squeeze", image, graph.constant([1]))


def head_dtype(scores: str) -> type[np.floating]:
    return np.float16 if scores.endswith(HALF_SUFFIX) else np.float32


def find_head(model: ModelProto, spec: ModelSpec) -> Head | None:
    """The graph's head, only if it is node for node what `write_head` writes.

    The spec's word is not enough: an engine that replaced an edited head with its own would hide
    the edit, from `verify` too.
    """
    classes = len(spec.classes)
    scales, kernel = constant_value(model, _SCALES), constant_value(model, _KERNEL)
    if spec.raw or spec.head_input is None:
        return None
    if kernel is not None and kernel.ndim == 2:
        stride = math.isqrt(kernel.shape[1] // classes)
        if kernel.shape != (4 * classes, stride**2 * classes):
            return None
    elif scales is not None and scales.shape == (4,) and np.isfinite(scales).all():
        stride = int(scales[3])
    else:
        return None
    dtype = head_dtype(spec.head_input)
    head = Head(spec.head_input, classes, stride, kernel, constant_value(model, _BIAS), dtype)
    expected = write_head(head)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    same = (
        (stride in STRIDES or (stride == 1 and kernel is None))
        and expected.nodes == nodes_between(model.graph.node, [head.scores], [MASK])
        and all(stored.get(tensor.name) == tensor for tensor in expected.constants)
    )
    return head if same else None
