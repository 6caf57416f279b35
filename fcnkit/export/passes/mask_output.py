"""Give a uint8 mask: the last upsampling in its fast form, then the argmax. Exact to fp32 rounding.

`fcnkit.runtime.graph.head` has the algebra. An upsampling that is neither of the two known kinds
stays as it is, with an argmax after it. In a graph of one size, that argmax is a head of stride 1:
nearly every image is resized, and engines then interpolate the scores, as the model's library does.
"""

from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from fcnkit.core.images.arrays import Floats
from fcnkit.runtime.graph.edit import (
    LOGITS,
    MASK,
    Writer,
    assemble,
    attributes,
    constant_value,
    sides,
    tensor_info,
)
from fcnkit.runtime.graph.head import STRIDES, Head, write_argmax, write_head


class MaskGraph(NamedTuple):
    model: ModelProto
    head_input: str
    declined: str | None  # why the upsampling was left as it is


class _UnknownUpsamplingError(Exception):
    pass


def give_mask(model: ModelProto, extra: str | None = None) -> MaskGraph:
    batch, classes, height, width = sides(model.graph.output[0])
    last = _last_that_matters(model)
    try:
        head = _recognise(model, last, int(classes))
        graph, head_input, declined = write_head(head), head.scores, None
    except _UnknownUpsamplingError as reason:
        graph, head_input, declined = Writer("head"), LOGITS, str(reason)
        if isinstance(height, int) and not extra:
            graph = write_head(Head(LOGITS, int(classes), stride=1))
        else:
            labels = write_argmax(graph, LOGITS, axis=1)
            graph.op("Cast", labels, to=TensorProto.UINT8, output=MASK)
    mask = tensor_info(MASK, TensorProto.UINT8, [batch, height, width])
    outputs = [mask, model.graph.output[0]] if extra == LOGITS else [mask]
    if extra == "confidence":
        probabilities, axis = graph.op("Softmax", LOGITS, axis=1), graph.constant([1])
        graph.op("ReduceMax", probabilities, axis, keepdims=0, output=extra)
        outputs.append(tensor_info(extra, TensorProto.FLOAT, [batch, height, width]))
    rewritten = assemble(model, [*model.graph.node, *graph.nodes], graph.constants, outputs=outputs)
    return MaskGraph(rewritten, head_input, declined)


def _last_that_matters(model: ModelProto) -> NodeProto:
    """A softmax over the classes, or its logarithm, leaves their order as it was."""
    makers = {name: node for node in model.graph.node for name in node.output}
    chain = [makers[LOGITS]]
    while len(chain) < 4 and chain[-1].input and chain[-1].input[0] in makers:
        chain.append(makers[chain[-1].input[0]])
    for tail in (["LogSoftmax"], ["Log", "Clip", "Softmax"]):
        matches = len(chain) > len(tail) and [node.op_type for node in chain[: len(tail)]] == tail
        if matches and attributes(chain[len(tail) - 1]).get("axis") in (1, -3):
            return chain[len(tail)]
    return chain[0]


def _recognise(model: ModelProto, node: NodeProto, classes: int) -> Head:
    if node.op_type == "Resize":
        return _bilinear(model, node, classes)
    if node.op_type == "ConvTranspose":
        return _learned(model, node, classes)
    raise _UnknownUpsamplingError(f"the last operator is {node.op_type}, not an upsampling")


def _bilinear(model: ModelProto, node: NodeProto, classes: int) -> Head:
    settings = attributes(node)
    scales = constant_value(model, node.input[2])
    if (
        settings.get("mode") != "linear"
        or settings.get("coordinate_transformation_mode", "half_pixel")
        not in ("half_pixel", "pytorch_half_pixel")
        or any(settings.get(name) for name in ("antialias", "exclude_outside", "axes"))
    ):
        raise _UnknownUpsamplingError("the last Resize is not bilinear with align_corners=False")
    if scales is None or scales.tolist() not in [[1, 1, stride, stride] for stride in STRIDES]:
        raise _UnknownUpsamplingError(f"the last Resize is not by a fixed factor of {STRIDES}")
    return Head(node.input[0], classes, int(scales[3]))


def _learned(model: ModelProto, node: NodeProto, classes: int) -> Head:
    settings = attributes(node)
    stride = settings.get("strides", [1])[0]
    weight = constant_value(model, node.input[1])
    has_bias = len(node.input) > 2 and bool(node.input[2])
    bias = constant_value(model, node.input[2]) if has_bias else None
    plain = {"auto_pad": "NOTSET", "dilations": [1, 1], "group": 1, "output_padding": [0, 0]}
    needed = {"kernel_shape": [2 * stride] * 2, "strides": [stride] * 2, "pads": [stride // 2] * 4}
    if (
        stride not in STRIDES
        or plain | {"kernel_shape": needed["kernel_shape"]} | settings != plain | needed
        or weight is None
        or weight.shape != (classes, classes, 2 * stride, 2 * stride)
        or has_bias != (bias is not None)
    ):
        raise _UnknownUpsamplingError(
            "the last ConvTranspose is not class by class with kernel 2s, stride s and padding s/2"
        )
    return Head(node.input[0], classes, stride, cell_kernel(weight), bias)


def cell_kernel(weight: Floats) -> Floats:
    """A ConvTranspose weight as `Head.kernel`."""
    classes, stride = len(weight), weight.shape[2] // 2
    # A cell meets the far half of the kernel from its near corner, hence the flips.
    halves = weight.reshape(classes, classes, 2, stride, 2, stride)[:, :, ::-1, :, ::-1]
    return np.reshape(halves.transpose(2, 4, 0, 3, 5, 1), (4 * classes, -1))
