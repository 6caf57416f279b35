"""Give each Resize a constant factor where its computed size always comes to one. Exact.

`interpolate(size=image.shape)` exports as arithmetic on shapes, which hides a plain 8x upsampling
from the head's pass and from TensorRT.
"""

import numpy as np
from onnx import ModelProto, TensorProto

from fcnkit.core.sizes import Size
from fcnkit.runtime.graph.edit import IMAGE, Writer, assemble, attributes, rewired, tensor_info
from fcnkit.runtime.ort import open_session, translated_errors

_SIZES = (Size(96, 160), Size(224, 128))  # odd and even multiples of 32


def fix_scales(model: ModelProto, fixed: Size | None) -> ModelProto:
    nodes = rewired(model.graph.node, {})
    resizes = [
        node
        for node in nodes
        if node.op_type == "Resize" and len(node.input) == 4 and "axes" not in attributes(node)
    ]
    if not resizes:
        return model
    meters, writer = Writer("shape"), Writer("scales")
    shapes = [
        meters.op("Shape", name) for node in resizes for name in (node.input[0], node.output[0])
    ]
    outputs = [tensor_info(name, TensorProto.INT64, [None]) for name in shapes]
    session = open_session(
        assemble(model, [*nodes, *meters.nodes], outputs=outputs).SerializeToString(), "the model"
    )
    with translated_errors("run the model at two sizes"):
        runs = [
            session.run(None, {IMAGE: np.zeros((1, 3, *size), np.float32)})
            for size in ([fixed.padded()] if fixed else _SIZES)
        ]
    for place, node in enumerate(resizes):
        scales = np.array([run[2 * place + 1] / run[2 * place] for run in runs])
        if (scales == scales[0].round()).all():
            node.input[2:] = [writer.constant(scales[0], np.float32)]
    return assemble(model, nodes, writer.constants)
