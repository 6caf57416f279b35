"""Writing one tensor's, or one layer's, Q/DQ nodes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fcnkit.core.images.arrays import Floats
from fcnkit.runtime.graph.edit import Writer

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


def round_weights(weight: Floats, limit: int, least_scale: ArrayLike = 0) -> tuple[Floats, Floats]:
    """Whole numbers up to `limit`, and each output channel's scale.

    Neighbouring pixels are alike, so what a filter's error does to them is mostly its sum. The
    weights nearest to a half are therefore rounded the other way, until each kernel keeps its sum.
    """
    scales = np.maximum(np.abs(weight).max(axis=(1, 2, 3)) / limit, 1e-20)
    scales = np.maximum(scales, least_scale).astype(np.float32)
    exact = weight.reshape(*weight.shape[:2], -1) / scales[:, None, None]
    integers = exact.round()
    if exact.shape[2] > 1:
        excess = (integers - exact).sum(axis=2, keepdims=True).round()
        ranks = np.argsort(np.argsort((exact - integers) * np.sign(excess), axis=2), axis=2)
        integers -= np.sign(excess) * (ranks < np.abs(excess))
    return integers.clip(-limit, limit).reshape(weight.shape), scales


@dataclass(frozen=True)
class Rounded:
    """A layer's constants. The mean error that rounding the weights causes is off the bias."""

    integers: Floats
    scales: Floats
    bias: Floats

    @classmethod
    def of(
        cls, weight: Floats, bias: Floats, means: Floats, input_scale: float | None
    ) -> "Rounded":
        """For `cpu` if there is an `input_scale`, else for `trt`. `means` are of what each weight
        multiplies."""
        limit = TRT_WEIGHT_LIMIT if input_scale is None else CPU_WEIGHT_LIMIT
        # A dead filter's tiny scale would push its bias out of int32.
        floor = 0 if input_scale is None else np.abs(bias) / input_scale / 2**29
        integers, scales = round_weights(weight, limit, floor)
        errors = integers * scales[:, None, None, None] - weight
        return cls(integers, scales, bias - (errors * means).sum(axis=(1, 2, 3)))

    def write(
        self, graph: Writer, input_scale: float | None, *, is_linear: bool = False
    ) -> tuple[str, str]:
        """The weight and the bias, as a Conv takes them, or a MatMul and its Add."""
        integers = self.integers[:, :, 0, 0].T if is_linear else self.integers
        weight = _dequantised(graph, integers, self.scales, np.int8, axis=int(is_linear))
        if input_scale is None:
            return weight, graph.constant(self.bias, np.float32)
        steps = self.scales * np.float32(input_scale)
        return weight, _dequantised(graph, (self.bias / steps).round(), steps, np.int32, axis=0)


def _dequantised(
    graph: Writer, values: ArrayLike, steps: Floats, dtype: type[np.integer], axis: int
) -> str:
    zeros = graph.constant(np.zeros(len(steps)), dtype)
    stored = graph.constant(values, dtype), graph.constant(steps, np.float32), zeros
    return graph.op("DequantizeLinear", *stored, axis=axis)
