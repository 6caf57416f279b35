"""A frame's way through the GPU: upload, resize, network, enlarge and download."""

import math
import threading

from fcnkit.core.voc import Colour
from fcnkit.runtime.engines.gpu.arrays import ArrayPool, DeviceFrame
from fcnkit.runtime.engines.gpu.cuda_graphs import Launcher
from fcnkit.runtime.engines.gpu.device import CAPTURE_LOCK, Gpu, Stream
from fcnkit.runtime.engines.gpu.executor import ExecutorFactory
from fcnkit.runtime.engines.gpu.kernels import Kernels
from fcnkit.runtime.engines.gpu.slots import Job, Slot, Slots
from fcnkit.runtime.process import never_free_after_fork


class Pipeline:
    """All that an engine holds on the GPU. Dropping the last reference frees it."""

    def __init__(self, gpu: Gpu, new_executor: ExecutorFactory, kernels: Kernels | None) -> None:
        self.upload, self.compute, self.download = Stream(gpu), Stream(gpu), Stream(gpu)
        self.kernels, self.slots, self.pool = kernels, Slots(gpu), ArrayPool(gpu)
        self._lock = threading.Lock()
        self.launcher = Launcher(self.compute, new_executor)
        never_free_after_fork(self)

    def submit(
        self,
        slot: Slot,
        job: Job,
        padding: Colour,
        *,
        frame: DeviceFrame | None = None,
        overlap: bool = False,
        counts: bool = True,
    ) -> None:
        """Queue a frame on the GPU, or else the slot's pinned input.

        A lone frame stays on one stream, which saves two hand-overs.
        """
        upload = self.upload if overlap or frame else self.compute
        download = self.download if overlap else self.compute
        source = slot.network_in.reserve(job.shapes.input.bytes).address
        target = slot.network_out.reserve(job.shapes.output_bytes).address
        size = math.prod(job.size) if job.is_resized else job.shapes.output.bytes
        with self._lock:
            try:
                self._feed(slot, job, frame, padding, upload)
                self.compute.follow(upload, slot.uploaded)
                self.launcher.launch(job.shapes, source, target, job.bgr, counts)
                if job.is_resized:
                    assert self.kernels
                    small, target = target, slot.full_mask.reserve(size).address
                    scores = job.scores_shape
                    self.kernels.enlarge(
                        self.compute, target, job.size, small, job.run_size, scores
                    )
                download.follow(self.compute, slot.computed)
                if not frame:  # a second output comes down only if it is asked for
                    download.copy(slot.host_out.reserve(size).address, target, size)
                download.record(slot.done)
            except BaseException:
                self.compute.follow(upload, slot.uploaded)
                self.compute.record(slot.done)  # the slot is free only when what was queued has run
                raise

    def _feed(
        self, slot: Slot, job: Job, frame: DeviceFrame | None, padding: Colour, stream: Stream
    ) -> None:
        """Fill the network's input. A host image that is not resized is already padded."""
        target, (height, width) = slot.network_in.memory.address, job.size
        if job.is_resized:
            address, pitch = slot.full_frame.reserve(3 * height * width).address, 3 * width
            if frame:  # overlay() may need it after the caller has reused its own
                stream.pack_rows(address, frame.address, frame.pitch, pitch, height)
            else:
                stream.copy(address, slot.host_in.memory.address, pitch * height)
        elif frame:
            address, pitch = frame.address, frame.pitch
        else:
            stream.copy(target, slot.host_in.memory.address, job.shapes.input.bytes)
            return
        assert self.kernels
        self.kernels.resize_and_pad(
            stream, target, job.run_size, address, job.size, pitch, padding, job.resample
        )

    def __del__(self) -> None:
        if hasattr(self, "launcher"):
            with self.compute.gpu.selected():  # or a library would free its state on device 0
                self.compute.wait()  # that state must outlive the work that uses it
                with CAPTURE_LOCK:  # freeing cuBLAS synchronises the device
                    del self.launcher
