"""The CUDA runtime, with every status checked and every resource freed by its last reference."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fcnkit.core.errors import InputError, SetupError, require

NO_GPU_REMEDY = "or use the cpu engine"


def cuda_runtime(extra: str) -> Any:
    """The driver is looked for first: that is instant, and importing the bindings is not."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise SetupError(
            "this machine has no NVIDIA driver; install one until `nvidia-smi` works (in Docker, "
            f"run with `--gpus all`), {NO_GPU_REMEDY}"
        ) from error
    return require("cuda.bindings.runtime", extra=extra, purpose="Running on a GPU")


def version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


class Gpu:
    """One device. Opening it says exactly what is missing if there is none."""

    def __init__(self, index: int, extra: str = "cuda") -> None:
        self.api = cuda_runtime(extra)
        self.index = index
        count = self._count_devices()
        if not isinstance(index, int) or not 0 <= index < count:
            raise InputError(f"the device is {index!r}; this machine's GPUs are 0 to {count - 1}")
        properties = self.call("cudaGetDeviceProperties", index)
        self.name = properties.name.decode()
        self.capability = f"{properties.major}.{properties.minor}"

    def call(self, function: str, *arguments: Any) -> Any:
        """Call the runtime, and return the one value, or several, that follow its status."""
        status, *values = getattr(self.api, function)(*arguments)
        if status:
            self.api.cudaGetLastError()  # clear it, or another library takes it for its own
            remedy = (
                "use a smaller image, batch or --max-size, or fp16"
                if status == self.api.cudaError_t.cudaErrorMemoryAllocation
                else "`fcnkit doctor` checks the set-up"
            )
            raise SetupError(f"{function} failed on GPU {self.index} with {status.name}; {remedy}")
        return values[0] if len(values) == 1 else values

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Make this the thread's device, and give the caller's own choice back afterwards."""
        previous = self.call("cudaGetDevice")
        self.call("cudaSetDevice", self.index)
        try:
            yield
        finally:
            if previous != self.index:
                self.call("cudaSetDevice", previous)

    def _count_devices(self) -> int:
        status, count = self.api.cudaGetDeviceCount()
        if status == self.api.cudaError_t.cudaErrorInsufficientDriver:
            driver = self.call("cudaDriverGetVersion")
            raise SetupError(
                f"the NVIDIA driver supports CUDA {version_text(driver)}, which is older than the "
                f'installed cuda-bindings; upgrade the driver, or run `pip install "cuda-bindings'
                f'<{driver // 1000 + 1}"` and use engine packages built for CUDA {driver // 1000}'
            )
        if status or not count:
            raise SetupError(
                f"the NVIDIA driver finds no GPU ({status.name}); check `nvidia-smi` and "
                f"CUDA_VISIBLE_DEVICES, {NO_GPU_REMEDY}"
            )
        return int(count)


class Resource:
    def __init__(self, gpu: Gpu, handle: Any, destroy: str) -> None:
        self.gpu, self.handle = gpu, handle
        weakref.finalize(self, _destroy, gpu, destroy, handle).atexit = False


def _destroy(gpu: Gpu, function: str, handle: Any) -> None:
    with gpu.selected():
        gpu.call(function, handle)


class Memory(Resource):
    """Device memory, or page-locked host memory. Freeing either waits for the GPU."""

    def __init__(self, gpu: Gpu, size: int, *, pinned: bool = False) -> None:
        if pinned:
            address = gpu.call("cudaHostAlloc", size, gpu.api.cudaHostAllocDefault)
            self._bytes = np.asarray((ctypes.c_uint8 * size).from_address(address))
        else:
            address = gpu.call("cudaMalloc", size)
        super().__init__(gpu, address, "cudaFreeHost" if pinned else "cudaFree")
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
        handle = gpu.call("cudaEventCreateWithFlags", gpu.api.cudaEventDisableTiming)
        super().__init__(gpu, handle, "cudaEventDestroy")

    def wait(self) -> None:
        self.gpu.call("cudaEventSynchronize", self.handle)


class Stream(Resource):
    def __init__(self, gpu: Gpu) -> None:
        handle = gpu.call("cudaStreamCreateWithFlags", gpu.api.cudaStreamNonBlocking)
        super().__init__(gpu, handle, "cudaStreamDestroy")
        self.address = int(handle)
        self._any_direction = gpu.api.cudaMemcpyKind.cudaMemcpyDefault

    def copy(self, target: int, source: int, size: int) -> None:
        self.gpu.call("cudaMemcpyAsync", target, source, size, self._any_direction, self.handle)

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int
    ) -> None:
        self.gpu.call(
            "cudaMemcpy2DAsync", target, target_pitch, source, source_pitch, width, rows,
            self._any_direction, self.handle,
        )  # fmt: skip

    def record(self, event: Event) -> None:
        self.gpu.call("cudaEventRecord", event.handle, self.handle)

    def follow(self, other: "Stream | int", event: Event) -> None:
        """Hold this stream's later work until all that `other` has been given so far is done."""
        if other is not self:
            handle = other.handle if isinstance(other, Stream) else other
            self.gpu.call("cudaEventRecord", event.handle, handle)
            self.gpu.call("cudaStreamWaitEvent", self.handle, event.handle, 0)

    def wait(self) -> None:
        self.gpu.call("cudaStreamSynchronize", self.handle)

    def capture(self, enqueue: Callable[[], None]) -> Resource:
        """What `enqueue` launches, as a CUDA graph."""
        gpu, kinds = self.gpu, self.gpu.api.cudaGraphNodeType
        mode = gpu.api.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed
        gpu.call("cudaStreamBeginCapture", self.handle, mode)
        try:
            enqueue()
        finally:
            handle = gpu.call("cudaStreamEndCapture", self.handle)
            graph = Resource(gpu, handle, "cudaGraphDestroy")
        _, count = gpu.call("cudaGraphGetNodes", graph.handle, 0)
        nodes, _ = gpu.call("cudaGraphGetNodes", graph.handle, count)
        # A host callback would run again at each replay, on memory that its first run freed.
        if not count or any(
            gpu.call("cudaGraphNodeGetType", node) == kinds.cudaGraphNodeTypeHost for node in nodes
        ):
            raise SetupError("the captured work is empty, or calls back into the host")
        executable = gpu.call("cudaGraphInstantiate", graph.handle, 0)
        return Resource(gpu, executable, "cudaGraphExecDestroy")

    def replay(self, graph: Resource) -> None:
        self.gpu.call("cudaGraphLaunch", graph.handle, self.handle)
