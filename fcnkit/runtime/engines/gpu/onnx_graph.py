"""The graph that a GPU engine runs: with a choice of channel order, and perhaps no head."""

from onnx import ModelProto, TensorProto

from fcnkit.core.errors import ModelError
from fcnkit.runtime.graph.edit import IMAGE, Writer, assemble, rewired, tensor_info
from fcnkit.runtime.model_file import ModelFile

CHANNEL_ORDER = "channel_order"  # int32 [3]: 0, 1, 2 for an RGB image and 2, 1, 0 for BGR
COARSE_SCORES = "coarse_scores"  # float32 NxCxhxw, which the fused head turns into the mask


def fusable_stride(model: ModelFile) -> int | None:
    """Of a head that our kernel can replace.

    A learned upsampling is a large matrix product, which the libraries put on tensor cores. A
    second output needs the full-size scores anyway, and a stride of 1 has no cells.
    """
    head = model.head
    is_fusable = head and head.kernel is None and head.stride > 1 and not model.spec.extra
    return head.stride if head and is_fusable else None


def gpu_graph(model: ModelFile, *, cut_head: bool) -> ModelProto:
    """Swapping channels on the host would take longer than the network takes on the GPU."""
    if model.spec.raw:
        return model.onnx
    graph = model.onnx.graph
    casts = [node for node in graph.node if IMAGE in node.input]
    if len(casts) != 1 or casts[0].op_type != "Cast":
        raise ModelError(f"{model.name} does not begin with one Cast of `{IMAGE}`; export it again")
    front, tail, outputs = Writer("order"), Writer("cut"), None
    floats = casts[0].output[0]
    ordered = front.op("Gather", floats, CHANNEL_ORDER, axis=3)
    rest = rewired((node for node in graph.node if IMAGE not in node.input), {floats: ordered})
    inputs = [*graph.input, tensor_info(CHANNEL_ORDER, TensorProto.INT32, [3])]
    if cut_head:
        assert model.head
        tail.op("Cast", model.head.scores, to=TensorProto.FLOAT, output=COARSE_SCORES)
        shape = [None, model.head.classes, None, None]
        outputs = [tensor_info(COARSE_SCORES, TensorProto.FLOAT, shape)]
    nodes = [*casts, *front.nodes, *rest, *tail.nodes]
    return assemble(model.onnx, nodes, inputs=inputs, outputs=outputs)
