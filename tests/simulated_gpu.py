"""A stand-in for a missing GPU, so that CI runs fcnkit's buffer, stream and cache logic.

It proves nothing about a device. Each call is first made on the real bindings, which check its
arguments and then fail for want of a driver. Work is queued, and runs only when something waits
for it, so a missing wait shows as a wrong mask.
"""

# ruff: noqa: N802, N815  (the methods have CUDA's names)
import ctypes
import itertools
import threading
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np
from cuda.bindings import runtime

from fcnkit.runtime.engines.gpu.engine import GpuEngine
from fcnkit.runtime.engines.gpu.graph import CHANNEL_ORDER, gpu_graph
from fcnkit.runtime.ort import open_session

DEVICE_BYTES = 1 << 40


class SimulatedRuntime:
    def __init__(self):
        self.live = {}  # every resource not yet freed, by handle
        self.calls = defaultdict(int)
        self._handles = itertools.count(16)
        self._queues = defaultdict(deque)
        self._finished = defaultdict(int)
        self._captures = {}
        self._lock = threading.RLock()

    def __getattr__(self, name):
        real = getattr(runtime, name)
        if isinstance(real, type) or not callable(real):
            return real

        def call(*arguments):
            real(*arguments)
            with self._lock:
                self.calls[name] += 1
                value = getattr(type(self), f"_{name}")(self, *arguments)
            return runtime.cudaError_t.cudaSuccess, *(value if type(value) is tuple else (value,))

        return call

    def enqueue(self, stream, work):
        with self._lock:
            self._captures.get(stream, self._queues[stream]).append(work)

    def _run(self, stream, until=float("inf")):
        while self._queues[stream] and self._finished[stream] < until:
            self._queues[stream].popleft()()
            self._finished[stream] += 1

    def _create(self, value=None):
        handle = next(self._handles)
        self.live[handle] = value
        return handle

    def _destroy(self, handle):
        del self.live[handle]

    def _cudaMalloc(self, size, flags=None):
        memory = np.full(size, 0xEE, np.uint8)
        self.live[memory.ctypes.data] = memory
        return memory.ctypes.data

    def _cudaFree(self, address):
        for stream in list(self._queues):
            self._run(stream)
        del self.live[address]

    _cudaHostAlloc, _cudaFreeHost = _cudaMalloc, _cudaFree
    _cudaStreamCreateWithFlags = _cudaEventCreateWithFlags = lambda self, flags: self._create()
    _cudaStreamDestroy = _cudaEventDestroy = _cudaGraphDestroy = _cudaGraphExecDestroy = _destroy
    _cudaGetDevice = _cudaSetDevice = lambda self, *_: 0
    _cudaStreamSynchronize = _run

    def _cudaDriverGetVersion(self):
        return 13000

    def _cudaGetDeviceCount(self):
        return 1

    def _cudaGetDeviceProperties(self, index):
        return SimpleNamespace(name=b"Simulated GPU", major=8, minor=6)

    def _cudaPointerGetAttributes(self, address):
        return SimpleNamespace(device=0)

    def _cudaMemGetInfo(self):
        used = sum(getattr(each, "nbytes", 0) for each in list(self.live.values()))
        return DEVICE_BYTES - used, DEVICE_BYTES

    def _cudaMemcpyAsync(self, target, source, size, kind, stream):
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def _cudaMemcpy2DAsync(self, target, target_pitch, source, pitch, width, rows, kind, stream):
        assert width <= min(target_pitch, pitch)
        for row in range(rows):
            self._cudaMemcpyAsync(
                target + row * target_pitch, source + row * pitch, width, kind, stream
            )

    def _cudaEventRecord(self, event, stream):
        self.live[event] = stream, self._finished[stream] + len(self._queues[stream])

    def _cudaEventSynchronize(self, event):
        if self.live[event]:
            self._run(*self.live[event])

    def _cudaStreamWaitEvent(self, stream, event, flags):
        mark = self.live[event]
        self.enqueue(stream, lambda: self._run(*mark))

    def _cudaStreamBeginCapture(self, stream, mode):
        self._captures[stream] = []

    def _cudaStreamEndCapture(self, stream):
        return self._create(self._captures.pop(stream))

    def _cudaGraphGetNodes(self, graph, count):
        return [graph] * count, len(self.live[graph])

    def _cudaGraphNodeGetType(self, node):
        return runtime.cudaGraphNodeType.cudaGraphNodeTypeKernel

    def _cudaGraphInstantiate(self, graph, flags):
        return self._create(self.live[graph])

    def _cudaGraphLaunch(self, graph, stream):
        self._queues[stream].extend(self.live[graph])


def at_address(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_uint8 * size).from_address(address))


class SimulatedExecutor:
    """Runs a GPU engine's graph on the CPU, when the simulated stream gets to it."""

    def __init__(self, session, stream, one_shape):
        self._session, self._stream = session, stream

    def enqueue(self, shapes, image, channel_order, output):
        session = self._session

        def work():
            feed = {"image": at_address(image, shapes.input, shapes.dtype)}
            if shapes.dtype is np.uint8:
                feed[CHANNEL_ORDER] = at_address(channel_order, (3,), np.int32)
            first, *others = session.run(None, feed)
            at_address(output, shapes.output, shapes.dtype)[:] = first
            for extra in others:
                at_address(output + shapes.extra_offset, shapes.extra_shape, np.float32)[:] = extra

        self._stream.gpu.api.enqueue(self._stream.handle, work)


def cpu_session(model):
    return open_session(gpu_graph(model).SerializeToString(), model.name)


class SimulatedEngine(GpuEngine):
    name, description = "simulated", "no real GPU"

    def __init__(self, model, gpu):
        super().__init__(model.spec, gpu, partial(SimulatedExecutor, cpu_session(model)))
