"""What runs a network on a stream, and our fused head behind it."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from fcnkit.runtime.engines.gpu.device import Buffer, Stream
from fcnkit.runtime.engines.gpu.kernels import Kernels
from fcnkit.runtime.engines.gpu.onnx_graph import COARSE_SCORES


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: type[np.generic]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


Addresses = dict[Tensor, int]  # on the device


class Executor(Protocol):
    """A TensorRT context, or an ONNX Runtime session."""

    def enqueue(self, inputs: Addresses, outputs: Addresses) -> None:
        """Launch on the compute stream. The image is the first input."""


# From the compute stream, and the image's shape if the executor will only ever see one.
ExecutorFactory = Callable[[Stream, tuple[int, ...] | None], Executor]


class FusedHead:
    """A network that ends at its coarse scores, then one kernel that writes the mask."""

    def __init__(
        self, network: Executor, stream: Stream, kernels: Kernels, classes: int, stride: int
    ) -> None:
        self._network, self._stream, self._kernels = network, stream, kernels
        self._classes, self._stride, self._scores = classes, stride, Buffer(stream.gpu)

    def enqueue(self, inputs: Addresses, outputs: Addresses) -> None:
        """The outputs are the masks and, if the caller keeps them, the coarse scores."""
        (masks, target), *kept = outputs.items()
        scores = coarse_scores(masks, self._classes, self._stride)
        address = kept[0][1] if kept else self._scores.reserve(scores.bytes).address
        self._network.enqueue(inputs, {scores: address})
        self._kernels.head(self._stream, target, address, scores.shape, self._stride)


def coarse_scores(masks: Tensor, classes: int, stride: int) -> Tensor:
    batch, height, width = masks.shape
    return Tensor(COARSE_SCORES, (batch, classes, height // stride, width // stride), np.float32)
