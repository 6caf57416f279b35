"""The graph that a GPU engine runs: the file's, with a choice of channel order."""

from onnx import ModelProto, TensorProto

from fcnkit.core.errors import ModelError
from fcnkit.runtime.graph.edit import IMAGE, Writer, assemble, rewired, tensor_info
from fcnkit.runtime.model_file import ModelFile

CHANNEL_ORDER = "channel_order"  # int32 [3]: 0, 1, 2 for an RGB image and 2, 1, 0 for BGR


def gpu_graph(model: ModelFile) -> ModelProto:
    """Swapping channels on the host would take longer than the network takes on the GPU."""
    if model.spec.raw:
        return model.onnx
    graph = model.onnx.graph
    casts = [node for node in graph.node if IMAGE in node.input]
    if len(casts) != 1 or casts[0].op_type != "Cast":
        raise ModelError(f"{model.name} does not begin with one Cast of `{IMAGE}`; export it again")
    front = Writer("order")
    floats = casts[0].output[0]
    ordered = front.op("Gather", floats, CHANNEL_ORDER, axis=3)
    rest = rewired((node for node in graph.node if IMAGE not in node.input), {floats: ordered})
    inputs = [*graph.input, tensor_info(CHANNEL_ORDER, TensorProto.INT32, [3])]
    return assemble(model.onnx, [*casts, *front.nodes, *rest], inputs=inputs)
