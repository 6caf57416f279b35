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
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fcnkit.core.errors import CheckFailedError
from fcnkit.core.images.arrays import Floats, Pixels, own_rgb
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOID
from fcnkit.runtime.engines.base import Run, without_padding
from fcnkit.runtime.engines.gpu.arrays import ArrayPool, DeviceArray
from fcnkit.runtime.engines.gpu.cuda_graphs import Shapes
from fcnkit.runtime.engines.gpu.device import Buffer, Event, Gpu
from fcnkit.runtime.engines.gpu.onnx_graph import COARSE_SCORES
from fcnkit.runtime.enlarge import enlarge_planes
from fcnkit.runtime.score_mask import mask_from_scores

SLOT_COUNT = 8  # a slot takes memory only once it is used


class Job(NamedTuple):
    """One batch. A batch that is resized, or comes from the GPU, has one image."""

    shapes: Shapes
    size: Size  # of each image
    run_size: Size  # as the network sees it, before padding
    bgr: bool = False
    on_device: bool = False
    resample: str | None = None
    keeps_extra: bool = True  # False if the second output serves only to enlarge the mask

    @property
    def scores_shape(self) -> tuple[int, ...] | None:
        """Of the coarse scores, if they are the second output."""
        extra = self.shapes.extra
        return extra.shape if extra and extra.name == COARSE_SCORES else None

    @property
    def is_resized(self) -> bool:
        return self.size != self.run_size

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        """Of the masks in the slot and, with three channels, of the images."""
        return self.shapes.input.shape[0], *(self.size if self.is_resized else self.size.padded())


class Slot:
    def __init__(self, gpu: Gpu) -> None:
        self.lock = threading.Lock()
        self.host_in, self.host_out = Buffer(gpu, pinned=True), Buffer(gpu, pinned=True)
        self.network_in, self.network_out = Buffer(gpu), Buffer(gpu)
        self.full_frame, self.full_mask = Buffer(gpu), Buffer(gpu)  # if the frame is resized
        self.uploaded, self.computed, self.done = Event(gpu), Event(gpu), Event(gpu)
        self.borrower: weakref.ref[GpuRun] | None = None

    @property
    def run(self) -> "GpuRun | None":
        return self.borrower() if self.borrower else None

    def images(self, job: Job) -> Buffer:
        return self.full_frame if job.is_resized else self.network_in

    def masks(self, job: Job) -> Buffer:
        return self.full_mask if job.is_resized else self.network_out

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
    def __init__(self, slot: Slot, job: Job, pool: ArrayPool) -> None:
        self._slot: Slot | None = slot
        self._job, self._lock, self._gpu = job, slot.lock, slot.done.gpu
        self._engines_pool = weakref.ref(pool)  # closing the engine frees it
        self._extra: Floats | None = None
        self._masks: Pixels | None = None
        self._images: Pixels | None = None
        self._device_mask: DeviceArray | None = None
        self._is_finite = True
        slot.borrower = weakref.ref(self)

    def wait(self) -> None:
        if not self._job.on_device:
            self.masks()
            return
        with self._gpu.selected(), self._lock:
            if self._slot:
                self._slot.done.wait()

    def masks(self) -> Pixels:
        if self._masks is None:
            with self._gpu.selected(), self._lock:
                self._fetch_masks()
        assert self._masks is not None
        if not self._is_finite:
            raise CheckFailedError(
                "the model's scores for this image are not finite, so its mask would mean nothing; "
                "in fp16 they may have overflowed: use fp32"
            )
        return self._masks

    def images(self) -> Pixels:
        if self._images is None:
            with self._gpu.selected(), self._lock:
                self._fetch_images()
        assert self._images is not None
        return self._images

    def mask_at(self, size: Size) -> Pixels:
        if self.scores() is None:
            return super().mask_at(size)
        self.masks()  # which refuses scores that are not finite
        (scores,), run_size = self._second_output(), self._job.run_size
        return mask_from_scores(scores, run_size.padded().width // scores.shape[2], run_size, size)

    def extra(self) -> Floats:
        height, width = self._job.run_size
        return enlarge_planes(self._second_output()[..., :height, :width], self._job.size)

    def scores(self) -> Floats | None:
        if not (self._job.scores_shape and self._job.keeps_extra):
            return None
        return without_padding(self._second_output(), self._job.run_size)

    def device_mask(self) -> DeviceArray:
        with self._gpu.selected(), self._lock:
            return self._mask_on_device()

    def leave(self) -> None:
        self._fetch_images()
        if self._job.shapes.extra and self._job.keeps_extra:
            self._fetch_extra()
        if self._job.on_device:
            self._mask_on_device()
        else:
            self._fetch_masks()
        self._slot = None

    @property
    def _pool(self) -> ArrayPool:
        return self._engines_pool() or ArrayPool(self._gpu)

    def _second_output(self) -> Floats:
        if self._extra is None:
            with self._gpu.selected(), self._lock:
                self._fetch_extra()
        assert self._extra is not None
        return self._extra

    def _finished_slot(self) -> Slot:
        assert self._slot, "leave() copies out whatever needs the slot"
        self._slot.done.wait()
        return self._slot

    def _fetch_masks(self) -> None:
        if self._masks is not None:
            return
        job = self._job
        if not job.on_device:
            stored = self._finished_slot().host_out.memory.view(job.stored_shape, np.uint8)
        elif self._device_mask:
            stored = self._download(self._device_mask.address, (1, *job.size), np.uint8)
        else:
            address = self._finished_slot().masks(job).memory.address
            stored = self._download(address, job.stored_shape, np.uint8)
        masks = stored[:, : job.size.height, : job.size.width].copy()
        self._is_finite = masks.max() != VOID  # which the fused head writes if they are not
        self._masks = masks

    def _fetch_extra(self) -> None:
        if self._extra is None:
            shapes = self._job.shapes
            assert shapes.extra
            address = self._finished_slot().network_out.memory.address + shapes.output.bytes
            planes = self._download(address, shapes.extra.shape, np.float32)
            self._extra = planes.reshape(len(planes), -1, *planes.shape[-2:])

    def _fetch_images(self) -> None:
        if self._images is None:
            job, slot, shape = self._job, self._finished_slot(), (*self._job.stored_shape, 3)
            if job.on_device:
                stored = self._download(slot.images(job).memory.address, shape, np.uint8)
            else:
                stored = slot.host_in.memory.view(shape, np.uint8)
            self._images = own_rgb(stored[:, : job.size.height, : job.size.width], job.bgr)

    def _mask_on_device(self) -> DeviceArray:
        """The first mask, without its padding."""
        if self._device_mask is None:
            job, pool, (height, width) = self._job, self._pool, self._job.size
            mask = pool.new_array(job.size)
            if self._slot:
                source = self._finished_slot().masks(job).memory.address
                pool.stream.pack_rows(mask.address, source, job.stored_shape[2], width, height)
            else:
                assert self._masks is not None
                pool.stream.copy(mask.address, self._masks.ctypes.data, height * width)
            pool.stream.wait()
            self._device_mask = mask
        return self._device_mask

    def _download(self, address: int, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        array, stream = np.empty(shape, dtype), self._pool.stream
        stream.copy(array.ctypes.data, address, array.nbytes)
        stream.wait()
        return array
