"""Even out the channels of each tensor that is to be rounded. Exact to fp32 rounding.

    layer(W, x) = layer(W * s, x / s)

One 8-bit range serves a whole tensor, so a channel with small values keeps few levels. Dividing
each channel by its own factor moves that unevenness into the weights, which have a range for each
output. A depthwise layer takes all of it at no cost. Any other takes half, as in SmoothQuant (Xiao
et al., 2023) and cross-layer equalisation (Nagel et al., 2019).

Before a convolution, the division passes up through ReLU, pooling, sums and gates, and is folded
into the weights that make the tensor; after a smooth activation it is a Mul. Before a linear layer
it is folded into a LayerNormalization, or else is a Mul.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto

from fcnkit.core.images.arrays import Floats
from fcnkit.export.int8.calibration import Channels
from fcnkit.export.int8.layers import Layer, find_layers, pooled_tensors
from fcnkit.runtime.graph.edit import (
    Writer,
    assemble,
    attributes,
    constant_value,
    readers_of,
    rewired,
)

STRENGTH = 0.5
QUIETEST = 1 / 8  # of the median channel; calibration may have missed what excites a quieter one
_KEEP_FACTORS = ("Relu", "MaxPool", "AveragePool", "GlobalAveragePool", "Resize")
_GATES = ("Sigmoid", "HardSigmoid")
_SMOOTH_ACTIVATIONS = ("HardSwish", "Gelu", "Mul")  # SiLU and GELU end in a Mul

Observed = Mapping[str, Channels]


def equalise(model: ModelProto, observed: Observed) -> tuple[ModelProto, dict[str, Channels]]:
    """The new graph, and what its tensors hold."""
    return _smooth_linear_layers(*_equalise_convolutions(model, observed))


def _factors(readers: Sequence[Layer], observed: Observed) -> Floats:
    def floored(values: Floats) -> Floats:
        return np.maximum(values, max(QUIETEST * np.median(values), 1e-4 * values.max(), 1e-20))

    peaks = np.max([floored(observed[layer.source].peaks) for layer in readers], axis=0)
    weights = [np.abs(layer.weight).max(axis=(2, 3)) for layer in readers if layer.groups == 1]
    if weights:
        shares = np.concatenate(weights)
        shares /= shares.max(axis=1, keepdims=True) + 1e-20
        columns = floored(np.sqrt(np.square(shares).mean(axis=0)))
        peaks = peaks**STRENGTH / columns ** (1 - STRENGTH)
    return (peaks / np.median(peaks)).astype(np.float32)


def _write(graph: Writer, layer: Layer, source: str, weight: Floats, bias: Floats) -> None:
    constants = (graph.constant(each, np.float32) for each in (layer.stored(weight), bias))
    layer.write(graph, source, *constants)


def _equalise_convolutions(
    model: ModelProto, observed: Observed
) -> tuple[ModelProto, dict[str, Channels]]:
    convs = {name: layer for name, layer in find_layers(model).items() if not layer.is_linear}
    carried, graph = _carried_inputs(model), Writer("equalised")
    factors: dict[str, Floats] = {}
    for tensors in _groups(model, convs, carried):
        readers = [each for each in convs.values() if each.source in tensors & observed.keys()]
        if readers:
            factors |= dict.fromkeys(tensors, _factors(readers, observed))

    for node in rewired(model.graph.node, {}):
        result, layer = node.output[0], convs.get(node.output[0])
        if layer and (layer.source in factors or result in factors):
            weight, bias = layer.weight, layer.bias
            if layer.source in factors:
                weight = weight * layer.by_weight(factors[layer.source])
            if result in factors:
                weight, bias = weight / factors[result][:, None, None, None], bias / factors[result]
            _write(graph, layer, layer.source, weight, bias)
            continue
        graph.nodes.append(node)
        if result in factors and result not in carried:
            node.output[0] = f"{result}/uneven"
            inverse = graph.constant(1 / factors[result].reshape(1, -1, 1, 1), np.float32)
            graph.op("Mul", node.output[0], inverse, output=result)
    scaled = {name: observed[name].divided(factors[name]) for name in factors if name in observed}
    return assemble(model, graph.nodes, graph.constants), {**observed, **scaled}


def _carried_inputs(model: ModelProto) -> dict[str, list[str]]:
    """For each result that is divided whenever certain of its inputs are: those inputs."""
    makers = {node.output[0]: node for node in model.graph.node}
    gates = {name: node.input[0] for name, node in makers.items() if node.op_type in _GATES}
    carried, pooled = {}, pooled_tensors(model)
    for result, node in makers.items():
        ungated = [name for name in node.input if name not in gates]
        is_silu = any(gates.get(name) in ungated for name in node.input)
        if node.op_type in _KEEP_FACTORS or (node.op_type == "ReduceMean" and result in pooled):
            carried[result] = list(node.input[:1])
        elif node.op_type == "Add" and all(name in makers for name in node.input):
            carried[result] = list(node.input)
        elif node.op_type == "Mul" and len(ungated) == 1 and not is_silu:
            carried[result] = ungated
    return carried


def _groups(
    model: ModelProto, convs: Mapping[str, Layer], carried: Mapping[str, list[str]]
) -> Iterator[set[str]]:
    """Tensors that must share their factors, where all that makes or reads them can take those."""
    readers, makers = readers_of(model), {node.output[0]: node for node in model.graph.node}
    outputs, seen = {each.name for each in model.graph.output}, set[str]()
    for first in (layer.source for layer in convs.values() if layer.source not in seen):
        tensors, waiting, is_closed = set[str](), [first], True
        widths = set()  # several, if a sum broadcasts
        while waiting:
            if (name := waiting.pop()) in tensors:
                continue
            tensors.add(name)
            waiting += carried.get(name, [])
            if name in convs:
                widths.add(len(convs[name].bias))
            elif name not in carried:
                is_closed &= name in makers and makers[name].op_type in _SMOOTH_ACTIVATIONS
            for result in (node.output[0] for node in readers[name]):
                if result in convs:
                    widths.add(convs[result].stored_weight.dims[1] * convs[result].groups)
                elif name in carried.get(result, []):
                    waiting.append(result)
                else:
                    is_closed = False
        seen |= tensors
        # The image's own three channels are even already.
        if is_closed and len(widths) == 1 and widths != {3} and outputs.isdisjoint(tensors):
            yield tensors


def _smooth_linear_layers(
    model: ModelProto, observed: Observed
) -> tuple[ModelProto, dict[str, Channels]]:
    """They get a divided copy of their input, so any other reader is left as it is."""
    by_source = defaultdict(list)
    for layer in find_layers(model).values():
        if layer.is_linear and layer.source in observed:
            by_source[layer.source].append(layer)
    layers = [layer for readers in by_source.values() for layer in readers]
    replaced = {node.output[0] for layer in layers for node in layer.nodes}
    graph, scaled = Writer("smoothed"), dict(observed)
    for node in model.graph.node:
        if node.output[0] not in replaced:
            graph.nodes.append(node)
        for source in (name for name in node.output if name in by_source):
            factors = _factors(by_source[source], observed)
            even = _write_divided(model, graph, node, source, factors)
            scaled[even] = observed[source].divided(factors)
            for layer in by_source[source]:
                _write(graph, layer, even, layer.weight * layer.by_weight(factors), layer.bias)
    return assemble(model, graph.nodes, graph.constants), scaled


def _write_divided(
    model: ModelProto, graph: Writer, maker: NodeProto, tensor: str, factors: Floats
) -> str:
    if maker.op_type == "LayerNormalization" and len(maker.output) == 1:
        stored = [constant_value(model, name) for name in maker.input[1:]]
        terms = [each / factors for each in stored if each is not None]
        if len(terms) == len(stored):
            constants = (graph.constant(each, np.float32) for each in terms)
            return graph.op(maker.op_type, maker.input[0], *constants, **attributes(maker))
    return graph.op("Mul", tensor, graph.constant(1 / factors, np.float32))
