"""Writing one tensor's, or one convolution's, Q/DQ nodes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto

from fcnkit.core.images.arrays import Floats
from fcnkit.runtime.graph.edit import Writer, constant_value

CPU_WEIGHT_LIMIT = 64  # larger weights saturate on x86 without VNNI
TRT_WEIGHT_LIMIT = 127


@dataclass(frozen=True)
class Quantiser:
    """real value = (integer - zero_point) * scale"""

    scale: float
    zero_point: int
    dtype: type[np.integer]

    @classmethod
    def covering(cls, low: float, high: float, *, signed: bool) -> "Quantiser":
        if signed:
            return cls(high / 127, 0, np.int8)
        scale = (high - low) / 255
        return cls(scale, round(-low / scale), np.uint8)

    def write_q(self, graph: Writer, tensor: str) -> str:
        return graph.op("QuantizeLinear", tensor, *self._constants(graph))

    def write_dq(self, graph: Writer, tensor: str) -> str:
        return graph.op("DequantizeLinear", tensor, *self._constants(graph))

    def _constants(self, graph: Writer) -> tuple[str, str]:
        return graph.constant(self.scale, np.float32), graph.constant(self.zero_point, self.dtype)


def conv_constants(model: ModelProto, conv: NodeProto) -> tuple[Floats, Floats]:
    weight = constant_value(model, conv.input[1])
    assert weight is not None
    bias = constant_value(model, conv.input[2]) if len(conv.input) > 2 else None
    return weight, np.zeros(len(weight), np.float32) if bias is None else bias


def round_weights(weight: Floats, limit: int, least_scale: ArrayLike = 0) -> tuple[Floats, Floats]:
    """Whole numbers up to `limit`, and each output channel's scale.

    Neighbouring pixels are alike, so what a filter's error does to them is mostly its sum. The
    weights nearest to a half are therefore rounded the other way, until each kernel keeps its sum.
    """
    scales = np.maximum(np.abs(weight).max(axis=(1, 2, 3)) / limit, 1e-20)
    scales = np.maximum(scales, least_scale).astype(np.float32)
    exact = weight.reshape(*weight.shape[:2], -1) / scales[:, None, None]
    integers = exact.round()
    excess = (integers - exact).sum(axis=2, keepdims=True).round()
    ranks = np.argsort(np.argsort((exact - integers) * np.sign(excess), axis=2), axis=2)
    integers -= np.sign(excess) * (ranks < np.abs(excess))
    return integers.clip(-limit, limit).reshape(weight.shape), scales


def write_weights(
    graph: Writer, weight: Floats, bias: Floats, input_means: Floats, input_scale: float | None
) -> list[str]:
    """A Conv's second and third inputs: for `cpu` if there is an `input_scale`, else for `trt`."""
    limit = TRT_WEIGHT_LIMIT if input_scale is None else CPU_WEIGHT_LIMIT
    # A dead filter's tiny scale would push its bias out of int32.
    floor = 0 if input_scale is None else np.abs(bias) / input_scale / 2**29
    integers, scales = round_weights(weight, limit, floor)
    errors = (integers * scales[:, None, None, None] - weight).sum(axis=(2, 3))
    group_means = input_means.reshape(-1, weight.shape[1])
    bias = bias - (errors * group_means.repeat(len(weight) // len(group_means), 0)).sum(axis=1)

    def dequantised(values: Floats, steps: Floats, dtype: type[np.integer]) -> str:
        zeros = graph.constant(np.zeros(len(steps)), dtype)
        stored = graph.constant(values, dtype), graph.constant(steps, np.float32), zeros
        return graph.op("DequantizeLinear", *stored, axis=0)

    weights = dequantised(integers, scales, np.int8)
    if input_scale is None:
        return [weights, graph.constant(bias, np.float32)]
    steps = scales * np.float32(input_scale)
    return [weights, dequantised(np.round(bias / steps), steps, np.int32)]
