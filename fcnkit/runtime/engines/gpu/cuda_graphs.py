"""Launching a network: as a CUDA graph for the shapes that keep coming, else kernel by kernel."""

import logging
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fcnkit.core.errors import FcnkitError
from fcnkit.runtime.engines.gpu.device import CAPTURE_LOCK, Buffer, Memory, Resource, Stream
from fcnkit.runtime.engines.gpu.executor import Executor, ExecutorFactory, Tensor
from fcnkit.runtime.engines.gpu.onnx_graph import CHANNEL_ORDER

MAX_GRAPHS = 4
FRAMES_BEFORE_CAPTURE = 3  # preparing a graph costs as much as hundreds of frames
IDLE_FRAMES_BEFORE_EVICTION = 500  # so that more shapes than graphs cannot cause thrashing
_REMEMBERED_SHAPES = 64
_ORDER = Tensor(CHANNEL_ORDER, (3,), np.int32)

log = logging.getLogger("fcnkit")


class Shapes(NamedTuple):
    input: Tensor
    output: Tensor
    extra: Tensor | None = None  # a second output, which lies behind the first in its buffer

    @property
    def output_bytes(self) -> int:
        return self.output.bytes + (self.extra.bytes if self.extra else 0)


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

    def __init__(self, stream: Stream, new_executor: ExecutorFactory) -> None:
        self._stream, self._new_executor = stream, new_executor
        self._general = self._new_plan(None)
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

        stream.copy(plan.input.reserve(shapes.input.bytes).address, source, shapes.input.bytes)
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
            last_used = next(iter(self._plans.values())).last_used
            if self._frame - last_used < IDLE_FRAMES_BEFORE_EVICTION:
                return False
            self._stream.wait()
            with CAPTURE_LOCK:  # freeing cuBLAS synchronises the device
                self._plans.popitem(last=False)
        del self._sightings[shapes]
        return True

    def _dedicated_plan(self, shapes: Shapes, source: int) -> _Plan:
        """A graph is only faster, so failing to make one must not fail the frame."""
        stream = self._stream
        try:
            plan = self._new_plan(shapes.input.shape)
            stream.copy(plan.input.reserve(shapes.input.bytes).address, source, shapes.input.bytes)
            with CAPTURE_LOCK:
                self._enqueue(plan, shapes)  # the libraries allocate and tune on the first run
                self._enqueue(plan, shapes)  # and settle on the next
                stream.wait()
                plan.graph = stream.capture(lambda: self._enqueue(plan, shapes))
        except FcnkitError as error:
            log.warning("%s runs without a CUDA graph, so slower: %s", shapes.input.shape, error)
            stream.wait()
            return replace(self._general)
        return plan

    def _enqueue(self, plan: _Plan, shapes: Shapes) -> None:
        inputs = {shapes.input: plan.input.memory.address}
        outputs = {shapes.output: plan.output.reserve(shapes.output_bytes).address}
        if shapes.input.dtype is np.uint8:  # a raw graph takes floats, in its own order
            inputs[_ORDER] = self._order.address
        if shapes.extra:
            outputs[shapes.extra] = plan.output.memory.address + shapes.output.bytes
        plan.executor.enqueue(inputs, outputs)

    def _new_plan(self, only_shape: tuple[int, ...] | None) -> _Plan:
        gpu = self._stream.gpu
        with CAPTURE_LOCK:  # a new ONNX Runtime session synchronises the whole device
            return _Plan(self._new_executor(self._stream, only_shape), Buffer(gpu), Buffer(gpu))
