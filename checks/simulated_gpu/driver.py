"""CUDA's driver, for two simulated GPUs.

Work is queued, and runs only when something waits for it, so a missing wait shows as a wrong mask.
A call that breaks one of CUDA's rules fails, and is kept in `faults`.
"""

# ruff: noqa: N802, N815  (the methods have CUDA's names)
import ctypes
import itertools
import re
import threading
import traceback
from collections import Counter, defaultdict, deque
from ctypes import c_int, c_uint64
from functools import cache
from typing import NamedTuple

import numpy as np

from checks.simulated_gpu.ptx import load_module

DEVICE_BYTES = 24 << 30
CAPABILITY = (8, 6)
INVALID_VALUE, OUT_OF_MEMORY, NOT_FOUND, ILLEGAL_IN_CAPTURE = 1, 2, 500, 900
_CONTEXTS = 8  # a context's handle is this plus its device's number
_KERNEL_NODE, _HOST_NODE = 0, 3
_ATTRIBUTES = {75: CAPABILITY[0], 76: CAPABILITY[1], 10: 32, 16: 80}  # and warp size, processors


class RefusedError(Exception):
    """CUDA's own answer to a call that a program may rightly try."""


class Block(NamedTuple):
    memory: np.ndarray
    device: int
    pinned: bool


class _Copy3D(ctypes.Structure):
    _end = ("x", "y", "z", "level", "kind", "host", "address", "array", "spare", "pitch", "rows")
    _fields_ = tuple(
        (name, c_uint64)
        for name in (
            *map("source_{}".format, _end),
            *map("target_{}".format, _end),
            "width",
            "rows",
        )
    )


def int32(word):
    return c_int(word).value


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def needs_no_context(function):
    function.needs_no_context = True
    return function


@cache
def _parameter_count(function):
    return function.__code__.co_argcount - 1


class Driver:
    """A `cu` method gets the C function's arguments as integers, and may return a status."""

    library = None  # the stub that holds these functions

    def __init__(self):
        self.live = {}  # every resource not yet freed, by handle
        self.calls, self.events, self.captured = Counter(), Counter(), Counter()
        self.contexts = set()  # the devices that have one
        self.failures = {}  # a function's name, to the status that it is to return
        self.faults = []
        self._handles = itertools.count(16)
        self._queues, self._finished, self._captures = defaultdict(deque), Counter(), {}
        self._stacks, self._capturers = defaultdict(list), {}  # by thread
        self._lock = threading.RLock()

    def reset(self):
        """Forget what has happened, but not what is still alive."""
        for record in (self.calls, self.events, self.captured, self.contexts, self.failures):
            record.clear()
        self.faults.clear()

    def answer(self, symbol, words):
        name = re.sub(r"_v\d$", "", symbol)
        function = getattr(type(self), name.lstrip("_"), None)
        with self._lock:
            self.calls[name] += 1
            try:
                if name in self.failures:
                    return self.failures[name]
                if not hasattr(function, "needs_no_context"):
                    self.use_context(name)
                if function is None:
                    return self.answer_unknown(name)
                return function(self, *words[: _parameter_count(function)]) or 0
            except RefusedError as refusal:
                return refusal.args[0]
            except BaseException:
                self.faults.append(f"{name}: {traceback.format_exc()}")
                return INVALID_VALUE

    def answer_unknown(self, name):
        raise NotImplementedError

    def use_context(self, name):
        assert self.stack, "the thread has no context"

    @property
    def stack(self):
        return self._stacks[threading.get_ident()]

    @property
    def device(self):
        return self.stack[-1] - _CONTEXTS if self.stack else 0

    def context_of(self, device):
        self.contexts.add(device)
        return _CONTEXTS + device

    def note(self, event):
        self.events[event] += 1
        if threading.get_ident() in self._capturers:
            self.captured[event] += 1

    def bytes_in_use(self, pinned):
        blocks = (each for each in list(self.live.values()) if isinstance(each, Block))
        return sum(block.memory.size for block in blocks if block.pinned == pinned)

    def block_at(self, address):
        """With its start and its end; None for ordinary host memory."""
        for start, block in list(self.live.items()):
            if isinstance(block, Block) and start <= address < start + block.memory.size:
                return block, start, start + block.memory.size
        return None

    def adopt(self, array, device=0):
        """Take an array for another library's device memory."""
        self.live[array.ctypes.data] = Block(array.reshape(-1).view(np.uint8), device, False)
        return array

    def enqueue(self, stream, work):
        """`work` is a function, or None for a callback into the host."""
        with self._lock:
            assert self.live[stream] == self.device, "the stream is of another device"
            self._captures.get(stream, self._queues[stream]).append(work)

    def _run(self, stream, until=float("inf")):
        while self._queues[stream] and self._finished[stream] < until:
            work = self._queues[stream].popleft()
            if work:
                work()
            self._finished[stream] += 1

    def _create(self, handle_address, value=None):
        put(handle_address, handle := next(self._handles))
        self.live[handle] = value

    def _destroy(self, handle):
        del self.live[handle]

    def allocate(self, result, size, pinned):
        self.note("allocation")
        memory = np.empty(size, np.uint8)  # takes no pages until it is written
        self.live[memory.ctypes.data] = Block(memory, self.device, pinned)
        put(result, memory.ctypes.data)
        return memory

    def note_copy(self, target, source, size):
        ends = [self.block_at(address) for address in (target, source)]
        for end, address in zip(ends, (target, source), strict=True):
            assert end is None or address + size <= end[2], "the copy overruns a buffer"
        self.note("device copy" if all(end and not end[0].pinned for end in ends) else "host copy")

    @needs_no_context
    def cuGetProcAddress(self, name, result):
        function = getattr(self.library, ctypes.string_at(name).decode(), None)
        put(result, ctypes.cast(function, ctypes.c_void_p).value or 0)

    @needs_no_context
    def cuInit(self):
        pass

    @needs_no_context
    def cuDeviceGetCount(self, result):
        put(result, 2, c_int)

    @needs_no_context
    def cuDeviceGet(self, result, index):
        put(result, int32(index), c_int)

    @needs_no_context
    def cuDeviceGetName(self, result):
        ctypes.memmove(result, b"Simulated GPU\0", 14)

    @needs_no_context
    def cuDeviceGetAttribute(self, result, attribute):
        put(result, _ATTRIBUTES.get(int32(attribute), 1024), c_int)

    @needs_no_context
    def cuDevicePrimaryCtxRetain(self, result, device):
        put(result, self.context_of(int32(device)))

    @needs_no_context
    def cuCtxPushCurrent(self, context):
        self.stack.append(context)

    def cuCtxPopCurrent(self, result):
        context = self.stack.pop()
        if result:
            put(result, context)

    def cuCtxSynchronize(self):
        self.note("wait")
        assert not self._captures, "the device is synchronised while a stream captures"
        for stream in list(self._queues):
            self._run(stream)

    def cuMemGetInfo(self, free, total):
        put(free, DEVICE_BYTES - self.bytes_in_use(pinned=False))
        put(total, DEVICE_BYTES)

    def cuMemAlloc(self, result, size):
        self.allocate(result, size, pinned=False).fill(0xEE)

    def cuMemHostAlloc(self, result, size):
        self.allocate(result, size, pinned=True).fill(0xEE)

    def cuMemFree(self, address):
        self.note("free")
        for stream in list(self._queues):
            self._run(stream)
        del self.live[address]

    cuMemFreeHost = cuMemFree

    def cuPointerGetAttribute(self, result, attribute, address):
        if not (found := self.block_at(address)):
            return INVALID_VALUE
        return put(result, found[0].device, c_int)

    def cuMemcpyAsync(self, target, source, size, stream):
        self.note_copy(target, source, size)
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def cuMemcpy3DAsync(self, description, stream):
        copy = _Copy3D.from_buffer_copy(_Copy3D.from_address(description))
        assert copy.width <= min(copy.target_pitch, copy.source_pitch)
        last_rows = (
            copy.target_address + (copy.rows - 1) * copy.target_pitch,
            copy.source_address + (copy.rows - 1) * copy.source_pitch,
        )
        self.note_copy(*last_rows, copy.width)

        def work():
            for row in range(copy.rows):
                target = copy.target_address + row * copy.target_pitch
                ctypes.memmove(target, copy.source_address + row * copy.source_pitch, copy.width)

        self.enqueue(stream, work)

    def cuModuleLoadData(self, result, ptx):
        self._create(result, load_module(ctypes.string_at(ptx).decode()))

    def cuModuleGetFunction(self, result, module, name):
        place = list(self.live[module]).index(ctypes.string_at(name).decode())
        put(result, module << 8 | place)

    def cuLaunchKernel(self, kernel, x, y, z, across, down, deep, shared, stream, parameters):
        self.note("our kernel")
        function, sizes = list(self.live[kernel >> 8].values())[kernel & 255]
        shape = (ctypes.c_uint32 * 6)(x, y, z, across, down, deep)
        assert min(shape) > 0 and max(shape[1:3]) < 1 << 16 and np.prod(shape[3:]) <= 1024  # noqa: PT018
        given = (c_uint64 * len(sizes)).from_address(parameters)
        values = [
            int.from_bytes(ctypes.string_at(*each), "little")
            for each in zip(given, sizes, strict=True)
        ]
        bounds = (c_uint64 * 4)(*self.block_at(values[0])[1:], *self.block_at(values[1])[1:])

        def work():
            cells = [c_uint64(value) for value in values]
            addresses = (c_uint64 * len(cells))(*map(ctypes.addressof, cells))
            assert not function(addresses, shape, bounds), "a kernel reaches outside its buffers"

        self.enqueue(stream, work)

    def cuStreamCreate(self, result):
        self.note("new stream")
        self._create(result, self.device)

    def cuStreamSynchronize(self, stream):
        self.note("wait")
        if stream in self._captures:
            raise RefusedError(ILLEGAL_IN_CAPTURE)
        self._run(stream)

    def cuEventCreate(self, result):
        self._create(result)

    def cuEventRecord(self, event, stream):
        self.live[event] = stream, self._finished[stream] + len(self._queues[stream])

    def cuEventSynchronize(self, event):
        self.note("wait")
        if self.live[event]:
            if self.live[event][0] in self._captures and threading.get_ident() in self._capturers:
                raise RefusedError(ILLEGAL_IN_CAPTURE)
            self._run(*self.live[event])

    def cuStreamWaitEvent(self, stream, event):
        if mark := self.live[event]:
            self.enqueue(stream, lambda: self._run(*mark))

    def cuStreamBeginCapture(self, stream):
        self._captures[stream] = []
        self._capturers[threading.get_ident()] = stream

    def is_capturing(self, stream):
        return stream in self._captures

    def cuStreamEndCapture(self, stream, result):
        del self._capturers[threading.get_ident()]
        self._create(result, self._captures.pop(stream))

    def cuGraphGetNodes(self, graph, nodes, count):
        """A node's handle is its type, and a bit that keeps it from being null."""
        for place, work in enumerate(self.live[graph] if nodes else ()):
            put(nodes + 8 * place, 256 | (_KERNEL_NODE if work else _HOST_NODE))
        put(count, len(self.live[graph]))

    def cuGraphNodeGetType(self, node, result):
        put(result, node & 255, c_int)

    def cuGraphInstantiateWithFlags(self, result, graph):
        self._create(result, self.live[graph])

    def cuGraphLaunch(self, graph, stream):
        self._queues[stream].extend(self.live[graph])

    cuStreamDestroy = cuEventDestroy = cuModuleUnload = _destroy
    cuGraphDestroy = cuGraphExecDestroy = _destroy


DRIVER_FUNCTIONS = {"cuGetProcAddress_v2", *(name for name in vars(Driver) if name[:2] == "cu")}
