"""Launching a network: as a CUDA graph for the shapes that keep coming, else kernel by kernel."""

import logging
import math
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from fcnkit.core.errors import FcnkitError
from fcnkit.runtime.engines.gpu.device import Buffer, Memory, Resource, Stream

MAX_GRAPHS = 4
FRAMES_BEFORE_CAPTURE = 3  # preparing a graph costs as much as hundreds of frames
IDLE_FRAMES_BEFORE_EVICTION = 500  # so that more shapes than graphs cannot cause thrashing
_REMEMBERED_SHAPES = 64

# Synchronising a device is illegal while any of its streams captures, in any Segmenter.
CAPTURE_LOCK = threading.Lock()

log = logging.getLogger("fcnkit")


class Shapes(NamedTuple):
    input: tuple[int, ...]
    output: tuple[int, ...]
    dtype: type[np.generic]  # of both
    extra: str | None = None  # a float32 output, which lies behind the first in its buffer
    extra_shape: tuple[int, ...] = (0,)

    @property
    def input_bytes(self) -> int:
        return math.prod(self.input) * np.dtype(self.dtype).itemsize

    @property
    def extra_offset(self) -> int:
        return math.prod(self.output) * np.dtype(self.dtype).itemsize

    @property
    def output_bytes(self) -> int:
        return self.extra_offset + 4 * math.prod(self.extra_shape)


class Executor(Protocol):
    """What runs the network: a TensorRT context, an ONNX Runtime session."""

    def enqueue(self, shapes: Shapes, image: int, channel_order: int, output: int) -> None:
        """Launch on the compute stream, reading and writing these device addresses."""


@dataclass
class _Plan:
    executor: Executor
    input: Buffer
    output: Buffer
    graph: Resource | None = None
    last_used: int = 0


class Launcher:
    """Not thread-safe: the engine holds one lock for all work on the compute stream.

    A CUDA graph freezes its executor's state, shapes and addresses. So each graph has an executor
    and buffers to itself, and one general executor runs every other shape.
    """

    def __init__(self, stream: Stream, new_executor: Callable[[bool], Executor]) -> None:
        """`new_executor` is told whether the executor will only ever see one shape."""
        self._stream, self._new_executor = stream, new_executor
        self._general = self._new_plan(one_shape=False)
        self._plans: OrderedDict[Shapes, _Plan] = OrderedDict()  # least recently used first
        self._sightings: OrderedDict[Shapes, int] = OrderedDict()
        self._frame = 0
        self._orders = Memory(stream.gpu, 24, pinned=True)
        self._orders.view((2, 3), np.int32)[:] = [[0, 1, 2], [2, 1, 0]]
        self._order = Memory(stream.gpu, 12)
        self._bgr: bool | None = None

    @property
    def graphs(self) -> dict[Shapes, Resource]:
        return {shapes: plan.graph for shapes, plan in self._plans.items() if plan.graph}

    def launch(self, shapes: Shapes, source: int, target: int, bgr: bool, counts: bool) -> None:
        """Queue the network. `counts` is False for a run that says nothing of later frames."""
        stream = self._stream
        if bgr != self._bgr:
            stream.copy(self._order.address, self._orders.address + 12 * bgr, 12)
            self._bgr = bgr
        plan = self._plans.get(shapes)
        if plan is None and counts and self._earns_a_graph(shapes):
            plan = self._plans[shapes] = self._dedicated_plan(shapes, source)
        if plan is not None:
            self._plans.move_to_end(shapes)
        plan = plan or self._general
        self._frame = plan.last_used = self._frame + 1

        stream.copy(plan.input.reserve(shapes.input_bytes).address, source, shapes.input_bytes)
        if plan.graph:
            stream.replay(plan.graph)
        else:
            self._enqueue(plan, shapes)
        stream.copy(target, plan.output.memory.address, shapes.output_bytes)

    def _earns_a_graph(self, shapes: Shapes) -> bool:
        seen = self._sightings[shapes] = self._sightings.pop(shapes, 0) + 1
        if len(self._sightings) > _REMEMBERED_SHAPES:
            self._sightings.popitem(last=False)
        if seen < FRAMES_BEFORE_CAPTURE:
            return False
        if len(self._plans) == MAX_GRAPHS:
            oldest = next(iter(self._plans.values()))
            if self._frame - oldest.last_used < IDLE_FRAMES_BEFORE_EVICTION:
                return False
            self._stream.wait()
            self._plans.popitem(last=False)
        del self._sightings[shapes]
        return True

    def _dedicated_plan(self, shapes: Shapes, source: int) -> _Plan:
        """A graph is only faster, so failing to make one must not fail the frame."""
        stream, plan = self._stream, replace(self._general)
        try:
            own = self._new_plan(one_shape=True)
            stream.copy(own.input.reserve(shapes.input_bytes).address, source, shapes.input_bytes)
            with CAPTURE_LOCK:
                for _ in range(2):  # the libraries tune on the first run, and settle on the next
                    self._enqueue(own, shapes)
                stream.wait()
                plan = own
                plan.graph = stream.capture(lambda: self._enqueue(own, shapes))
        except FcnkitError as error:
            log.warning("%s runs without a CUDA graph, so more slowly: %s", shapes.input, error)
            stream.wait()
        return plan

    def _enqueue(self, plan: _Plan, shapes: Shapes) -> None:
        output = plan.output.reserve(shapes.output_bytes)
        plan.executor.enqueue(
            shapes, plan.input.memory.address, self._order.address, output.address
        )

    def _new_plan(self, one_shape: bool) -> _Plan:
        gpu = self._stream.gpu
        with CAPTURE_LOCK:  # a new ONNX Runtime session synchronises the whole device
            return _Plan(self._new_executor(one_shape), Buffer(gpu), Buffer(gpu))
