"""CUDA's driver API, with every status checked and every resource freed by its last reference.

The driver API needs no CUDA runtime to match the machine's, and can leave other devices alone.
"""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fcnkit.core.errors import InputError, SetupError, require
from fcnkit.runtime.process import native_call

NO_GPU_REMEDY = "or use the cpu engine"
BLOCK = (32, 8)  # a kernel's threads: across, down

# Synchronising a device is illegal while any of its streams captures, in any Segmenter.
CAPTURE_LOCK = threading.RLock()  # garbage collection may close an engine on the thread that has it


def cuda_driver(extra: str) -> Any:
    """The driver is looked for first: that is instant, and importing the bindings is not."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise SetupError(
            "this machine has no NVIDIA driver; install one until `nvidia-smi` works (in Docker, "
            f"run with `--gpus all`), {NO_GPU_REMEDY}"
        ) from error
    if not hasattr(driver, "cuGetProcAddress_v2"):  # through which the bindings find all else
        raise SetupError(f"the NVIDIA driver is older than CUDA 12; upgrade it, {NO_GPU_REMEDY}")
    return require("cuda.bindings.driver", extra=extra, purpose="Running on a GPU")


class Gpu:
    """One device. Opening it says exactly what is missing if there is none."""

    _process: ClassVar[int | None] = None  # that started CUDA, which does not survive a fork

    def __init__(self, index: int, extra: str = "cuda") -> None:
        self.api = cuda_driver(extra)
        self.index = index
        self._check_process()
        Gpu._process = os.getpid()
        (status,) = self.api.cuInit(0)
        count = 0 if status else self.call("cuDeviceGetCount")
        if not count:
            raise SetupError(
                f"the NVIDIA driver finds no GPU ({status.name}); check `nvidia-smi` and "
                f"CUDA_VISIBLE_DEVICES, {NO_GPU_REMEDY}"
            )
        if not isinstance(index, int) or not 0 <= index < count:
            raise InputError(f"the device is {index!r}; this machine's GPUs are 0 to {count - 1}")
        self._device = self.call("cuDeviceGet", index)
        self.name = self.call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        attributes = self.api.CUdevice_attribute
        self.capability = ".".join(
            str(self.call("cuDeviceGetAttribute", part, self._device))
            for part in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )

    def call(self, function: str, *arguments: Any) -> Any:
        """Call the driver, and return the one value, or several, that follow its status."""
        status, *values = getattr(self.api, function)(*arguments)
        if status:
            remedy = (
                "use a smaller image, batch or --max-size, or fp16"
                if status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY
                else "`fcnkit doctor` checks the set-up"
            )
            raise SetupError(f"{function} failed on GPU {self.index} with {status.name}; {remedy}")
        return values[0] if len(values) == 1 else values

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Make this the thread's device, and give the caller's own context back afterwards."""
        self._check_process()
        with native_call():
            self.call("cuCtxPushCurrent", self._context)
            try:
                yield
            finally:
                self.call("cuCtxPopCurrent")

    @property
    def is_inherited(self) -> bool:
        """From before a fork. Nothing on it may then be used, or freed."""
        return Gpu._process not in (None, os.getpid())

    def _check_process(self) -> None:
        if self.is_inherited:
            raise SetupError(
                "this process was forked after CUDA had started, so it cannot use a GPU; open the "
                'Segmenter only after the fork (no gunicorn --preload), or start it with "spawn"'
            )

    def free_bytes(self) -> int:
        with self.selected():
            return int(self.call("cuMemGetInfo")[0])

    @cached_property
    def _context(self) -> Any:
        """The one that every CUDA library in the process shares. Like them, we never release it."""
        return self.call("cuDevicePrimaryCtxRetain", self._device)


class Resource:
    def __init__(self, gpu: Gpu, handle: Any, destroy: str) -> None:
        self.gpu, self.handle = gpu, handle
        weakref.finalize(self, _destroy, gpu, destroy, handle).atexit = False


def _destroy(gpu: Gpu, function: str, handle: Any) -> None:
    if not gpu.is_inherited:
        with gpu.selected():
            gpu.call(function, handle)


class Memory(Resource):
    """Device memory, or page-locked host memory. Freeing either waits for the GPU."""

    def __init__(self, gpu: Gpu, size: int, *, pinned: bool = False) -> None:
        if pinned:
            address = gpu.call("cuMemHostAlloc", size, 0)
            self._bytes = np.asarray((ctypes.c_uint8 * size).from_address(int(address)))
        else:
            address = gpu.call("cuMemAlloc", size)
        super().__init__(gpu, address, "cuMemFreeHost" if pinned else "cuMemFree")
        self.address, self.size = int(address), size

    def view(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Pinned memory as an array, which must not outlive this object."""
        return np.ndarray(shape, dtype, self._bytes)


class Buffer:
    """Memory that is reused, and replaced only to grow."""

    memory: Memory

    def __init__(self, gpu: Gpu, *, pinned: bool = False) -> None:
        self._gpu, self._pinned, self._size = gpu, pinned, 0

    def reserve(self, size: int) -> Memory:
        if size > self._size:
            self.memory, self._size = Memory(self._gpu, size, pinned=self._pinned), size
        return self.memory


class Event(Resource):
    def __init__(self, gpu: Gpu) -> None:
        flags = gpu.api.CUevent_flags.CU_EVENT_DISABLE_TIMING
        super().__init__(gpu, gpu.call("cuEventCreate", int(flags)), "cuEventDestroy")

    def wait(self) -> None:
        self.gpu.call("cuEventSynchronize", self.handle)


class Stream(Resource):
    def __init__(self, gpu: Gpu) -> None:
        flags = gpu.api.CUstream_flags.CU_STREAM_NON_BLOCKING
        super().__init__(gpu, gpu.call("cuStreamCreate", int(flags)), "cuStreamDestroy")
        self.address = int(self.handle)

    def copy(self, target: int, source: int, size: int) -> None:
        """In any direction."""
        self.gpu.call("cuMemcpyAsync", target, source, size, self.handle)

    def pack_rows(self, target: int, source: int, pitch: int, width: int, rows: int) -> None:
        """Within the device. CUDA's 2D copy may refuse a pitch that CUDA did not choose."""
        copy = self.gpu.api.CUDA_MEMCPY3D()
        copy.srcMemoryType = copy.dstMemoryType = self.gpu.api.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.srcDevice, copy.srcPitch, copy.srcHeight = source, pitch, rows
        copy.dstDevice, copy.dstPitch, copy.dstHeight = target, width, rows
        copy.WidthInBytes, copy.Height, copy.Depth = width, rows, 1
        self.gpu.call("cuMemcpy3DAsync", copy, self.handle)

    def launch(
        self, kernel: Any, threads: tuple[int, int, int], addresses: Sequence[int], *numbers: int
    ) -> None:
        """At least so many `threads`: across, down, and images. The numbers have 32 bits."""
        across, down, images = threads
        grid = (-(-across // BLOCK[0]), -(-down // BLOCK[1]), images)
        types = (ctypes.c_void_p,) * len(addresses) + (ctypes.c_int,) * len(numbers)
        arguments = ((*addresses, *map(int, numbers)), types)
        self.gpu.call("cuLaunchKernel", kernel, *grid, *BLOCK, 1, 0, self.handle, arguments, 0)

    def record(self, event: Event) -> None:
        self.gpu.call("cuEventRecord", event.handle, self.handle)

    def follow(self, other: "Stream | int", event: Event) -> None:
        """Hold this stream's later work until all that `other` has been given so far is done."""
        if other is not self:
            handle = other.handle if isinstance(other, Stream) else other
            self.gpu.call("cuEventRecord", event.handle, handle)
            self.gpu.call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def wait(self) -> None:
        self.gpu.call("cuStreamSynchronize", self.handle)

    def capture(self, enqueue: Callable[[], None]) -> Resource:
        """What `enqueue` launches, as a CUDA graph."""
        gpu, kinds = self.gpu, self.gpu.api.CUgraphNodeType
        mode = gpu.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        gpu.call("cuStreamBeginCapture", self.handle, mode)
        try:
            enqueue()
        finally:
            graph = Resource(gpu, gpu.call("cuStreamEndCapture", self.handle), "cuGraphDestroy")
        _, count = gpu.call("cuGraphGetNodes", graph.handle, 0)
        nodes, _ = gpu.call("cuGraphGetNodes", graph.handle, count)
        # A host callback would run again at each replay, on memory that its first run freed.
        if not count or any(
            gpu.call("cuGraphNodeGetType", node) == kinds.CU_GRAPH_NODE_TYPE_HOST for node in nodes
        ):
            raise SetupError("the captured work is empty, or calls back into the host")
        return Resource(gpu, gpu.call("cuGraphInstantiate", graph.handle, 0), "cuGraphExecDestroy")

    def replay(self, graph: Resource) -> None:
        self.gpu.call("cuGraphLaunch", graph.handle, self.handle)
