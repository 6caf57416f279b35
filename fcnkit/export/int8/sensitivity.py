"""Which layers' rounding changes the scores most, measured in one session.

Each Q/DQ pair gets a switch, and the graph is run with one switch on at a time. The weights are
rounded throughout: with a scale for each output, they are seldom what breaks a model.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto, TensorProto

from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.export.int8.calibration import Channels
from fcnkit.export.int8.quantise import Int8Plan
from fcnkit.runtime.graph.edit import IMAGE, Writer, assemble, rewired, tensor_info
from fcnkit.runtime.graph.weights import split_weights
from fcnkit.runtime.ort import open_split, session_options, translated_errors

_SWITCHES = "switches"


def rank_layers(
    plan: Int8Plan, observed: Mapping[str, Channels], batches: Sequence[Pixels]
) -> list[str]:
    """Most sensitive first. A layer answers for the rounding of its input and of its result."""
    graph, tensors = _with_switches(plan.apply(observed))
    if not tensors:
        return list(plan.layers)
    session = open_split(split_weights(graph), "the model", session_options(integers=False))

    def scores(images: Pixels, rounded: str | None) -> Floats:
        switches = np.array([name == rounded for name in tensors])
        with translated_errors("run the model to find its sensitive layers"):
            return session.run(None, {IMAGE: images, _SWITCHES: switches})[0]

    errors = dict.fromkeys(tensors, 0.0)
    for images in batches:
        expected = scores(images, None)
        for name in tensors:
            errors[name] += float(np.square(scores(images, name) - expected).mean())

    def error(name: str) -> float:
        return errors.get(plan.layers[name].source, 0) + errors.get(plan.activated(name), 0)

    return sorted(plan.layers, key=error, reverse=True)


def _with_switches(model: ModelProto) -> tuple[ModelProto, list[str]]:
    """The graph, and the tensor that each switch rounds."""
    graph, tensors = Writer("switch"), list[str]()
    unrounded = {n.output[0]: n.input[0] for n in model.graph.node if n.op_type == "QuantizeLinear"}
    for node in rewired(model.graph.node, {}):
        graph.nodes.append(node)
        if node.op_type == "DequantizeLinear" and node.input[0] in unrounded:
            result, node.output[0] = node.output[0], f"{node.output[0]}/rounded"
            is_on = graph.op("Gather", _SWITCHES, graph.constant(len(tensors)))
            tensors.append(unrounded[node.input[0]])
            graph.op("Where", is_on, node.output[0], tensors[-1], output=result)
    inputs = [*model.graph.input, tensor_info(_SWITCHES, TensorProto.BOOL, [None])]
    return assemble(model, graph.nodes, graph.constants, inputs=inputs), tensors
