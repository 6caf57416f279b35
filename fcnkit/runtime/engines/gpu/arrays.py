"""Taking frames from other GPU libraries and giving masks back, by DLPack or CUDA's interface."""

import ctypes
import math
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from fcnkit.core.errors import InputError
from fcnkit.core.images.arrays import check_layout
from fcnkit.core.sizes import Size
from fcnkit.runtime.engines.gpu.device import CAPTURE_LOCK, Buffer, Event, Gpu, Memory, Stream

_DL_CUDA, _DL_CUDA_MANAGED = 2, 13
_DL_TYPE_NAMES = {0: "int", 1: "uint", 2: "float"}
_LEGACY_DEFAULT_STREAM = 1
POOLED_ARRAYS = 16  # that are given back before one wait for the device makes them all free


class _DLTensor(ctypes.Structure):
    """As dlpack.h lays it out, with its nested structures flattened."""

    _fields_ = (
        ("data", ctypes.c_uint64), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32), ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16), ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)), ("byte_offset", ctypes.c_uint64),
    )  # fmt: skip


def _tensor_in(capsule: object) -> _DLTensor:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return _DLTensor.from_address(pointer)


def is_on_gpu(image: Any) -> bool:
    if hasattr(image, "__dlpack_device__"):
        return image.__dlpack_device__()[0] in (_DL_CUDA, _DL_CUDA_MANAGED)
    return hasattr(image, "__cuda_array_interface__")


@dataclass(frozen=True)
class DeviceFrame:
    """Another library's HxWx3 uint8 frame."""

    address: int
    size: Size
    pitch: int  # bytes from one row to the next
    owner: object  # keeps the memory alive

    @classmethod
    def borrow(cls, frame: Any, stream: Stream, event: Event) -> "DeviceFrame":
        """Describe the frame, and make `stream` wait for the work that is still writing it."""
        if hasattr(frame, "__dlpack__"):
            # The capsule is not consumed, so dropping it gives the tensor back to its owner.
            try:
                owner = frame.__dlpack__(stream=stream.address)
            except (BufferError, RuntimeError) as error:
                raise InputError(f"the GPU frame cannot be shared: {error}") from error
            tensor = _tensor_in(owner)
            address, shape = tensor.data + tensor.byte_offset, tensor.shape[: tensor.ndim]
            strides = tensor.strides[: tensor.ndim] if tensor.strides else None
            kind = f"{_DL_TYPE_NAMES.get(tensor.code, 'other')}{tensor.bits}"
            dtype: Any = np.uint8 if kind == "uint8" else kind
        else:
            owner, interface = frame, frame.__cuda_array_interface__
            address, shape = interface["data"][0], interface["shape"]
            strides, dtype = interface.get("strides"), np.dtype(interface["typestr"])
            # Before version 3 there was no word on streams, and work was on the default one.
            writer = (
                interface.get("stream") if interface["version"] >= 3 else _LEGACY_DEFAULT_STREAM
            )
            if writer is not None:
                stream.follow(writer, event)

        check_layout(shape, dtype)
        size = Size(*shape[:2])
        packed = (3 * size.width, 3, 1)
        # A side of length 1 may have any stride.
        steps = [
            s if n > 1 else p for s, n, p in zip(strides or packed, shape, packed, strict=False)
        ]
        if len(shape) != 3 or steps[1:] != [3, 1] or steps[0] < packed[0]:
            raise InputError(
                f"the GPU frame has shape {tuple(shape)} and strides {strides}; it must be HxWx3 "
                "with each row's pixels packed: pass a contiguous copy, and channels='bgr' for BGR"
            )
        ordinal = stream.gpu.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        holder = stream.gpu.call("cuPointerGetAttribute", ordinal, address)
        if holder != stream.gpu.index:
            raise InputError(
                f"the frame is on GPU {holder} and the Segmenter on GPU {stream.gpu.index}; "
                f"open the Segmenter with device={holder}"
            )
        return cls(address, size, steps[0], owner)


class DeviceArray:
    """A finished uint8 array in GPU memory, which lives as long as anything refers to it."""

    dtype = np.dtype(np.uint8)

    def __init__(self, memory: Memory, shape: tuple[int, ...]) -> None:
        self._memory = memory
        self.shape = tuple(shape)
        self.address = memory.address

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 3, "shape": self.shape, "typestr": "|u1", "data": data, "stream": None}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_CUDA, self._memory.gpu.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a device mask is only shared in place; use result.mask for a copy")
        # NumPy builds the capsule and keeps this object alive for it. It never reads the address.
        capsule = np.asarray(_AsIfOnHost(self)).__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule


class ArrayPool:
    """Memory for device masks, and a stream to copy results on: the engine's own may be busy.

    When a caller drops an array, work that reads it may still be queued on a stream that we do not
    know. So its memory is reused only after a wait for the whole device, which many arrays share.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.stream = Stream(gpu)
        self._free: list[Buffer] = []
        self._dropped: deque[Buffer] = deque()
        self._lock = threading.Lock()

    def new_array(self, shape: tuple[int, ...]) -> DeviceArray:
        gpu = self.stream.gpu
        with self._lock:
            if len(self._dropped) >= POOLED_ARRAYS:
                dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
                with CAPTURE_LOCK:
                    gpu.call("cuCtxSynchronize")
                self._free = [*self._free, *dropped][: 2 * POOLED_ARRAYS]
            buffer = self._free.pop() if self._free else Buffer(gpu)
        array = DeviceArray(buffer.reserve(math.prod(shape)), shape)
        weakref.finalize(array, self._dropped.append, buffer)
        return array


class _AsIfOnHost:
    def __init__(self, array: DeviceArray) -> None:
        self._array = array
        self.__array_interface__ = array.__cuda_array_interface__
