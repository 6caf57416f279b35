"""What the GPU engines share: upload, launch and download, on streams of their own."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from fcnkit.core.errors import CheckFailedError, InputError
from fcnkit.core.images import Floats, Pixels, pad_into
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.runtime.engines.base import Engine, Run
from fcnkit.runtime.engines.gpu.arrays import DeviceFrame
from fcnkit.runtime.engines.gpu.device import Gpu, Stream
from fcnkit.runtime.engines.gpu.launcher import Executor, Launcher, Shapes
from fcnkit.runtime.engines.gpu.slots import GpuRun, Slot, Slots
from fcnkit.runtime.parity import Parity
from fcnkit.runtime.probes import Probes

ExecutorFactory = Callable[[Stream, bool], Executor]


class Pipeline:
    """All that an engine holds on the GPU. Dropping the last reference frees it."""

    def __init__(self, gpu: Gpu, new_executor: ExecutorFactory) -> None:
        self.upload, self.download = Stream(gpu), Stream(gpu)
        self.compute = compute = Stream(gpu)
        self.launcher = Launcher(compute, lambda one_shape: new_executor(compute, one_shape))
        self.slots = Slots(gpu)
        self._lock = threading.Lock()

    def submit(
        self, slot: Slot, shapes: Shapes, *, bgr: bool, overlap: bool, on_device: bool, counts: bool
    ) -> None:
        """Queue the slot's input. A lone frame stays on one stream, which saves two hand-overs."""
        upload = self.upload if overlap or on_device else self.compute
        download = self.download if overlap else self.compute
        source = slot.device_in.reserve(shapes.input_bytes).address
        target = slot.device_out.reserve(shapes.output_bytes).address
        with self._lock:
            try:
                if not on_device:
                    upload.copy(source, slot.host_in.memory.address, shapes.input_bytes)
                self.compute.follow(upload, slot.uploaded)
                self.launcher.launch(shapes, source, target, bgr, counts)
                download.follow(self.compute, slot.computed)
                if not on_device:
                    pinned = slot.host_out.reserve(shapes.extra_offset)  # the rest only if asked
                    download.copy(pinned.address, target, shapes.extra_offset)
                download.record(slot.done)
            except BaseException:
                self.compute.record(slot.done)  # the slot is free only when what was queued has run
                raise

    def __del__(self) -> None:
        if hasattr(self, "compute"):
            self.compute.wait()  # the libraries' state must outlive the work that uses it


class GpuEngine(Engine):
    runs_in_flight = 3

    def __init__(self, spec: ModelSpec, gpu: Gpu, new_executor: ExecutorFactory) -> None:
        self.spec, self.gpu = spec, gpu
        self._probing = False  # such runs do not count towards a CUDA graph
        with gpu.selected():
            self._pipeline: Pipeline | None = Pipeline(gpu, new_executor)

    @property
    def pipeline(self) -> Pipeline:
        pipeline = self._pipeline
        self._check_open()
        assert pipeline
        return pipeline

    def probe(self, probes: Probes) -> Parity:
        self._probing = True
        try:
            return super().probe(probes)
        finally:
            self._probing = False

    def require_probes(self, probes: Probes, model_name: str) -> None:
        """Close the engine, and fail, unless it gives PyTorch's answers."""
        if faults := self.probe(probes).faults:
            self.close()
            remedy = "use fp32" if self.spec.precision == "fp16" else "try another engine"
            raise CheckFailedError(
                f"{model_name} fails its probes on {self.description}: {'; '.join(faults)}. If "
                f"`fcnkit verify --engine cpu` passes on the .onnx, {remedy}; if not, export again"
            )

    def start_on_device(
        self, frame: Any, bgr: bool, overlap: bool, runs_whole: Callable[[Size], bool]
    ) -> Run:
        if self.spec.raw:
            raise InputError("a raw model is normalised on the host; for GPU frames, drop --raw")
        pipeline = self.pipeline
        with self.gpu.selected(), pipeline.slots.claim() as slot:
            source = DeviceFrame.borrow(frame, pipeline.upload, slot.uploaded)
            if not runs_whole(source.size):
                raise InputError(
                    f"the GPU frame is {source.size.spelled_out()}, which must be resized or "
                    "tiled, "
                    "and only host images are; resize it on the GPU, or drop max_side and tile"
                )
            self._check((1, *source.size))
            shapes = mask_shapes(1, source.size, self.spec)
            source.pad_into(slot.device_in.reserve(shapes.input_bytes).address, pipeline.upload)
            pipeline.submit(slot, shapes, bgr=bgr, overlap=overlap, on_device=True, counts=True)
            slot.uploaded.wait()  # the caller may now reuse its frame
            return GpuRun(slot, shapes, source.size, bgr, on_device=True)

    def close(self) -> None:
        super().close()
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            with self.gpu.selected():
                pipeline.slots.vacate()
                del pipeline

    def _start(self, images: Pixels, bgr: bool, overlap: bool) -> Run:
        pipeline, size = self.pipeline, Size(*images.shape[1:3])
        shapes = mask_shapes(len(images), size, self.spec)
        with self.gpu.selected(), pipeline.slots.claim() as slot:
            pad_into(slot.host_in.reserve(shapes.input_bytes).view(shapes.input, np.uint8), images)
            pipeline.submit(
                slot, shapes, bgr=bgr, overlap=overlap, on_device=False, counts=not self._probing
            )
            return GpuRun(slot, shapes, size, bgr, on_device=False)

    def _logits(self, normalised: Floats) -> Floats:
        pipeline, (batch, _, height, width) = self.pipeline, normalised.shape
        shapes = Shapes(
            normalised.shape, (batch, len(self.spec.classes), height, width), np.float32
        )
        with self.gpu.selected(), pipeline.slots.claim() as slot:
            slot.host_in.reserve(shapes.input_bytes).view(shapes.input, np.float32)[:] = normalised
            pipeline.submit(
                slot, shapes, bgr=False, overlap=False, on_device=False, counts=not self._probing
            )
            slot.done.wait()
            return slot.host_out.memory.view(shapes.output, np.float32).copy()


def mask_shapes(batch: int, size: Size, spec: ModelSpec) -> Shapes:
    padded = (batch, *size.padded())
    planes = padded if spec.extra == "confidence" else (batch, spec.extra_planes, *size.padded())
    return Shapes((*padded, 3), padded, np.uint8, spec.extra, planes)
