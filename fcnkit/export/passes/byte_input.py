"""Take uint8 NHWC images, and normalise inside the graph. Exact to fp32 rounding.

    (byte / 255 - mean) / std  =  (byte - 255 * mean) * (1 / (255 * std))

The cast comes first because TensorRT allows no other operator on uint8.
"""

from onnx import ModelProto, TensorProto

from fcnkit.runtime.graph.edit import IMAGE, Writer, assemble, rewired, sides, tensor_info
from fcnkit.runtime.images import normalisation
from fcnkit.runtime.spec import ModelSpec


def take_bytes(model: ModelProto, spec: ModelSpec) -> ModelProto:
    offset, scale = normalisation(spec)
    front = Writer("input")
    floats = front.op("Cast", IMAGE, to=TensorProto.FLOAT)
    planes = front.op("Transpose", floats, perm=[0, 3, 1, 2])
    centred = front.op("Sub", planes, front.constant(offset, offset.dtype))
    normalised = front.op("Mul", centred, front.constant(scale, scale.dtype))
    batch, channels, height, width = sides(model.graph.input[0])
    return assemble(
        model,
        [*front.nodes, *rewired(model.graph.node, {IMAGE: normalised})],
        front.constants,
        inputs=[tensor_info(IMAGE, TensorProto.UINT8, [batch, height, width, channels])],
    )
