"""The CUDA runtime, cuBLAS and cuDNN, as far as ONNX Runtime's CUDA provider needs them.

They compute nothing. The structures and numbers are those of NVIDIA's headers.
"""

# ruff: noqa: N802, N815  (the methods have CUDA's names)
import ctypes
import re
import subprocess
from ctypes import c_char, c_int, c_size_t, c_uint64
from pathlib import Path
from threading import get_ident

from checks.simulated_gpu import stubs
from checks.simulated_gpu.driver import (
    CAPABILITY,
    DEVICE_BYTES,
    DRIVER_FUNCTIONS,
    Driver,
    int32,
    needs_no_context,
    put,
)

CUDNN_VERSION = 91200
_NO_CONTEXT = re.compile(r"__cuda|cudaGetLast|cudaPeek|cudnn\w*Descriptor|cudnnBackendFinalize")
# cudnnBackendAttributeName_t
_HEURISTIC_RESULTS, _ENGINE, _PLAN_CONFIG, _ENGINE_INDEX, _NUMERICAL_NOTES = (
    202,
    300,
    401,
    1301,
    1303,
)
_WORKSPACE_SIZES, _SHARED_MEMORY, _ENGINE_COUNT = (303, 402), 304, 802
_EMPTY_LISTS = (302, 405, 1302, 1304, 1305)  # knobs, layouts, behaviour notes, JSON
_TENSOR_CORE_NOTE = 0
_TABLE_BYTES = 8192  # of the addresses and offsets that a Concat hands its kernel
_TEXT = ctypes.create_string_buffer(b"simulated")


class _Properties(ctypes.Structure):
    """The start of cudaDeviceProp. CUDA 13 dropped the field before the processor count."""

    _fields_ = (
        ("name", c_char * 256), ("ids", c_char * 32), ("memory", c_size_t),
        ("shared_memory", c_size_t), ("registers", c_int), ("warp", c_int), ("pitch", c_size_t),
        ("threads", c_int), ("block", c_int * 3), ("grid", c_int * 3), ("clock", c_int),
        ("constants", c_size_t), ("capability", c_int * 2), ("alignments", c_size_t * 2),
        ("processors", c_int * 2), ("rest", c_char * 400),
    )  # fmt: skip


def load_stubs_for(onnxruntime_folder):
    """Every library that its CUDA provider links to, or loads by name."""
    provider = Path(onnxruntime_folder, "capi/libonnxruntime_providers_cuda.so")
    headers = subprocess.check_output(["objdump", "-p", provider], text=True)
    wanted = {name: set() for name in re.findall(r"NEEDED\s+(libcu\S+)", headers)}
    wanted["libcuda.so.1"] = set(DRIVER_FUNCTIONS)
    symbols = subprocess.check_output(["nm", "-D", "-u", provider], text=True)
    for name, library in re.findall(r" (_*cu\w+)@?(\S*)", symbols):
        wanted[library or "libcuda.so.1"].add(name)
    names = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes())
    wanted["libcudnn.so.9"] = {"cudnnGetCudartVersion", *(name.decode() for name in names)}
    loaded = {library: stubs.load_stub(library, names) for library, names in wanted.items()}
    Driver.library = loaded["libcuda.so.1"]


class Libraries(Driver):
    """Offers each convolution two plans: the first on tensor cores, the second not."""

    def __init__(self, cuda_major):
        super().__init__()
        self.cuda_major = self.cudnn_cuda_major = cuda_major
        self._objects = {}  # the libraries' handles and descriptors, each with what it must recall

    def use_context(self, name):
        """The runtime gives a thread that has no context device 0's."""
        if re.match("cu[A-Z]", name):
            super().use_context(name)
        elif not self.stack and not _NO_CONTEXT.match(name):
            self.stack.append(self.context_of(0))

    def answer_unknown(self, name):
        """Success. A function that may allocate, copy or wait must have a method."""
        assert not re.search("Mem|[Aa]lloc|Sync|Launch|Query", name), "it is not simulated"
        return 0

    def _new_object(self, result):
        put(result, handle := next(self._handles))
        self._objects[handle] = None

    @needs_no_context
    def cudaRegisterFatBinary(self):
        return ctypes.addressof(_TEXT)

    @needs_no_context
    def cudaGetErrorString(self):
        return ctypes.addressof(_TEXT)

    cudaGetErrorName = cudnnGetErrorString = cudaGetErrorString

    @needs_no_context
    def cudaGetDeviceCount(self, result):
        self.cuDeviceGetCount(result)

    @needs_no_context
    def cudaDeviceGetAttribute(self, result, attribute):
        self.cuDeviceGetAttribute(result, attribute)

    @needs_no_context
    def cudaRuntimeGetVersion(self, result):
        put(result, 1000 * self.cuda_major, c_int)

    cudaDriverGetVersion = cudaRuntimeGetVersion

    @needs_no_context
    def cudaGetDeviceProperties(self, result):
        properties = _Properties(
            name=b"Simulated GPU", memory=DEVICE_BYTES, shared_memory=48 << 10, registers=1 << 16,
            warp=32, threads=1024, block=(1024, 1024, 64), grid=(2**31 - 1, 65535, 65535),
            capability=CAPABILITY, processors=(80, 80),
        )  # fmt: skip
        ctypes.memmove(result, ctypes.addressof(properties), ctypes.sizeof(properties))

    @needs_no_context
    def cudaGetDevice(self, result):
        put(result, self.device, c_int)

    @needs_no_context
    def cudaSetDevice(self, device):
        """Since CUDA 12 this makes the device's context at once."""
        self.stack[-1:] = [self.context_of(int32(device))]

    def cudaMalloc(self, result, size):
        self.allocate(result, size, pinned=False)

    def cudaMallocHost(self, result, size):
        self.allocate(result, size, pinned=True)

    def cudaFree(self, address):
        if address:
            self.cuMemFree(address)

    cudaHostAlloc, cudaFreeHost = cudaMallocHost, cudaFree
    cudaMemGetInfo, cudaDeviceSynchronize = Driver.cuMemGetInfo, Driver.cuCtxSynchronize

    def cudaMemcpy(self, target, source, size):
        self.note("wait")
        self.cudaMemcpyAsync(target, source, size)

    def cudaMemcpyAsync(self, target, source, size):
        staged = self.block_at(source)
        if size <= _TABLE_BYTES and staged and staged[0].pinned:
            self.note("table upload")
        else:
            self.note_copy(target, source, size)

    def cudaMemcpy2DAsync(self, target, target_pitch, source, source_pitch, width):
        self.note_copy(target, source, width)

    def cudaLaunchKernel(self):
        self.note("kernel")
        if stream := self._capturers.get(get_ident()):
            self.enqueue(stream, lambda: None)

    cudaMemsetAsync = cudaLaunchKernelExC = cudaLaunchKernel

    def cudaLaunchHostFunc(self, stream, function, argument):
        self.note("host callback")
        if self.is_capturing(stream):
            self.enqueue(stream, None)
        else:
            ctypes.CFUNCTYPE(None, c_uint64)(function)(argument)

    def cudaStreamIsCapturing(self, stream, result):
        put(result, self.is_capturing(stream), c_int)

    cudaStreamCreateWithFlags, cudaStreamDestroy = Driver.cuStreamCreate, Driver.cuStreamDestroy
    cudaEventCreateWithFlags, cudaEventDestroy = Driver.cuEventCreate, Driver.cuEventDestroy
    cudaStreamSynchronize, cudaEventSynchronize = (
        Driver.cuStreamSynchronize,
        Driver.cuEventSynchronize,
    )
    cudaEventRecord, cudaStreamWaitEvent = Driver.cuEventRecord, Driver.cuStreamWaitEvent
    cublasCreate = cublasLtCreate = cudnnCreate = _new_object

    def cublasDestroy(self):
        self.cuCtxSynchronize()

    def cudaPointerGetAttributes(self, result, address):
        found = self.block_at(address)
        kind, device = (1 if found[0].pinned else 2, found[0].device) if found else (0, 0)
        (c_int * 2).from_address(result)[:] = kind, device

    @needs_no_context
    def cudnnGetVersion(self):
        return CUDNN_VERSION

    @needs_no_context
    def cudnnGetCudartVersion(self):
        return 1000 * self.cudnn_cuda_major

    @needs_no_context
    def cudnnGetLastErrorString(self, result):
        put(result, b"\0", c_char)

    def cudnnSetStream(self, handle, stream):
        self._objects[handle] = stream

    def cudnnGetStream(self, handle, result):
        put(result, self._objects[handle] or 0)

    def cudnnGetReductionWorkspaceSize(self, handle, reduction, source, target, result):
        put(result, 1024)

    cudnnGetReductionIndicesSize = cudnnGetReductionWorkspaceSize

    @needs_no_context
    def cudnnBackendCreateDescriptor(self, kind, result):
        self._new_object(result)

    @needs_no_context
    def cudnnBackendDestroyDescriptor(self, descriptor):
        self._objects.pop(descriptor, None)

    @needs_no_context
    def cudnnBackendSetAttribute(self, descriptor, name, kind, count, values):
        if int32(name) == _PLAN_CONFIG:
            self._objects[descriptor] = self._objects[c_uint64.from_address(values).value]

    @needs_no_context
    def cudnnBackendGetAttribute(self, descriptor, name, kind, room, count, values):
        """An engine, its configuration and its plan all recall the engine's number."""
        name, number = int32(name), self._objects.get(descriptor)
        length = 2 if name == _HEURISTIC_RESULTS else 1
        if name in _EMPTY_LISTS or (name == _NUMERICAL_NOTES and number != 0):
            length = 0
        length = min(length, room) if values and room else length
        if count:
            put(count, length)
        for place in range(length if values and room else 0):
            if name in (_HEURISTIC_RESULTS, _ENGINE):
                filled = c_uint64.from_address(values + 8 * place).value
                self._objects[filled] = number if name == _ENGINE else place
            elif name in (_NUMERICAL_NOTES, _SHARED_MEMORY):
                put(values, _TENSOR_CORE_NOTE, c_int)
            elif name in (_ENGINE_INDEX, _ENGINE_COUNT, *_WORKSPACE_SIZES):
                put(values, {_ENGINE_INDEX: number or 0, _ENGINE_COUNT: 1}.get(name, 1 << 20))

    def cudnnBackendExecute(self, handle, plan):
        self.note("plain convolution" if self._objects[plan] else "tensor-core convolution")
