"""The reusable buffers that a frame travels through, and the result that is read out of them.

A result borrows its slot: the image for `overlay()` and a mask on the GPU stay there until asked
for. If the slot is needed while the result is still alive, they are first copied out. So a frame
costs no copy that nobody wants, and a result is never overwritten.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle

import numpy as np

from fcnkit.core.images import Floats, Pixels, own_rgb
from fcnkit.core.sizes import Size
from fcnkit.runtime.engines.base import Run
from fcnkit.runtime.engines.gpu.arrays import DeviceArray
from fcnkit.runtime.engines.gpu.device import Buffer, Event, Gpu, Memory, Stream
from fcnkit.runtime.engines.gpu.launcher import Shapes

SLOT_COUNT = 8  # a slot takes memory only once it is used


class Slot:
    def __init__(self, gpu: Gpu) -> None:
        self.lock = threading.Lock()
        self.host_in, self.host_out = Buffer(gpu, pinned=True), Buffer(gpu, pinned=True)
        self.device_in, self.device_out = Buffer(gpu), Buffer(gpu)
        self.uploaded, self.computed, self.done = Event(gpu), Event(gpu), Event(gpu)
        self.borrower: weakref.ref[GpuRun] | None = None

    @property
    def run(self) -> "GpuRun | None":
        return self.borrower() if self.borrower else None

    def vacate(self) -> None:
        """With the lock held: finish the last frame, and let its result take what it may need."""
        self.done.wait()
        if run := self.run:
            run.leave()
        self.borrower = None


class Slots:
    def __init__(self, gpu: Gpu) -> None:
        self._slots = [Slot(gpu) for _ in range(SLOT_COUNT)]
        self._in_turn = cycle(self._slots)

    @contextmanager
    def claim(self) -> Iterator[Slot]:
        """The first slot that no result uses, or else each in turn."""
        for slot in self._slots:
            if slot.run is None and slot.lock.acquire(blocking=False):
                break
        else:
            slot = next(self._in_turn)
            slot.lock.acquire()
        try:
            slot.vacate()
            yield slot
        finally:
            slot.lock.release()

    def vacate(self) -> None:
        for slot in self._slots:
            with slot.lock:
                slot.vacate()


class GpuRun(Run):
    def __init__(self, slot: Slot, shapes: Shapes, size: Size, bgr: bool, on_device: bool) -> None:
        self._slot: Slot | None = slot
        self._lock, self._gpu = slot.lock, slot.done.gpu
        self._shapes, self._batch, self._size = shapes, shapes.input[0], size
        self._bgr, self._on_device = bgr, on_device
        self._extra: Floats | None = None
        self._masks: Pixels | None = None
        self._images: Pixels | None = None
        self._device_mask: DeviceArray | None = None
        slot.borrower = weakref.ref(self)

    def wait(self) -> None:
        with self._lock:
            if self._slot:
                self._slot.done.wait()
                if not self._on_device:
                    self._host_masks()

    def masks(self) -> Pixels:
        with self._lock:
            return self._host_masks()

    def images(self) -> Pixels:
        with self._lock:
            return self._host_images()

    def extra(self) -> Floats:
        with self._lock:
            return self._host_extra()

    def device_mask(self) -> DeviceArray:
        with self._lock:
            return self._mask_on_device()

    def leave(self) -> None:
        self._host_images()
        if self._shapes.extra:
            self._host_extra()
        if self._on_device:
            self._mask_on_device()
        else:
            self._host_masks()
        self._slot = None

    def _finished_slot(self) -> Slot:
        assert self._slot, "leave() copies out whatever needs the slot"
        self._slot.done.wait()
        return self._slot

    def _host_masks(self) -> Pixels:
        if self._masks is None:
            height, width = self._size
            if self._on_device:
                masks = np.empty((1, height, width), np.uint8)
                self._copy_mask(masks.ctypes.data)
            else:
                padded = (self._batch, *self._size.padded())
                pinned = self._finished_slot().host_out.memory.view(padded, np.uint8)
                masks = pinned[:, :height, :width].copy()
            self._masks = masks
        return self._masks

    def _host_extra(self) -> Floats:
        if self._extra is None:
            planes = np.empty(self._shapes.extra_shape, np.float32)
            address = self._finished_slot().device_out.memory.address + self._shapes.extra_offset
            with self._transfer() as stream:
                stream.copy(planes.ctypes.data, address, planes.nbytes)
            planes = planes.reshape(self._batch, -1, *planes.shape[-2:])
            self._extra = planes[..., : self._size.height, : self._size.width]
        return self._extra

    def _host_images(self) -> Pixels:
        if self._images is None:
            slot, shape = self._finished_slot(), (self._batch, *self._size.padded(), 3)
            if self._on_device:
                padded = np.empty(shape, np.uint8)
                with self._transfer() as stream:
                    stream.copy(padded.ctypes.data, slot.device_in.memory.address, padded.nbytes)
            else:
                padded = slot.host_in.memory.view(shape, np.uint8)
            self._images = own_rgb(padded[:, : self._size.height, : self._size.width], self._bgr)
        return self._images

    def _mask_on_device(self) -> DeviceArray:
        if self._device_mask is None:
            with self._gpu.selected():
                memory = Memory(self._gpu, self._size.height * self._size.width)
            self._copy_mask(memory.address)
            self._device_mask = DeviceArray(memory, self._size)
        return self._device_mask

    def _copy_mask(self, target: int) -> None:
        """The first mask, without its padding, from wherever it is now."""
        height, width = self._size
        if self._slot:
            source = self._finished_slot().device_out.memory.address
            pitch = self._size.padded().width
        elif self._device_mask:
            source, pitch = self._device_mask.address, width
        else:
            source, pitch = self._host_masks().ctypes.data, width
        with self._transfer() as stream:
            stream.copy_rows(target, width, source, pitch, width, height)

    @contextmanager
    def _transfer(self) -> Iterator[Stream]:
        """A stream of its own: the engine's are busy with later frames, or gone."""
        with self._gpu.selected():
            stream = Stream(self._gpu)
            yield stream
            stream.wait()
