"""Take uint8 NHWC RGB images, and normalise inside the graph. Exact to fp32 rounding.

    (byte / 255 - mean) / std  =  (byte - 255 * mean) * (1 / (255 * std))

The cast comes first because TensorRT allows no other operator on uint8.
"""

from onnx import ModelProto, TensorProto

from fcnkit.core.images.arrays import normalisation
from fcnkit.core.spec import ModelSpec
from fcnkit.runtime.graph.edit import (
    IMAGE,
    Writer,
    assemble,
    constant_value,
    rewired,
    sides,
    tensor_info,
)


def take_bytes(model: ModelProto, spec: ModelSpec) -> ModelProto:
    offset, scale = normalisation(spec)
    front = Writer("input")
    floats = front.op("Cast", IMAGE, to=TensorProto.FLOAT)
    planes = front.op("Transpose", floats, perm=[0, 3, 1, 2])
    if spec.channels == "bgr" and _reverse_first_weights(model, front):
        offset, scale = offset[:, ::-1], scale[:, ::-1]
    elif spec.channels == "bgr":
        planes = front.op("Gather", planes, front.constant([2, 1, 0]), axis=1)
    centred = front.op("Sub", planes, front.constant(offset, offset.dtype))
    normalised = front.op("Mul", centred, front.constant(scale, scale.dtype))
    batch, channels, height, width = sides(model.graph.input[0])
    return assemble(
        model,
        [*front.nodes, *rewired(model.graph.node, {IMAGE: normalised})],
        front.constants,
        inputs=[tensor_info(IMAGE, TensorProto.UINT8, [batch, height, width, channels])],
    )


def _reverse_first_weights(model: ModelProto, graph: Writer) -> bool:
    """Make a BGR network take RGB at no cost, if one convolution alone reads the image's values."""
    readers = [node for node in model.graph.node if IMAGE in node.input and node.op_type != "Shape"]
    if len(readers) != 1 or readers[0].op_type != "Conv":
        return False
    name = readers[0].input[1]
    weight, uses = constant_value(model, name), sum(name in node.input for node in model.graph.node)
    if weight is None or weight.shape[1] != 3 or uses != 1:
        return False
    graph.constant(weight[:, ::-1], weight.dtype, name)
    return True
