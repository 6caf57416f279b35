"""What the GPU engines share, whichever library runs the network."""

import logging
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fcnkit.core.errors import CheckFailedError, InputError, SetupError
from fcnkit.core.images.arrays import Floats, Pixels, pad_into
from fcnkit.core.sizes import Size, check_run_size
from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import Colour
from fcnkit.runtime.engines.base import Engine, Run
from fcnkit.runtime.engines.gpu.arrays import DeviceArray, DeviceFrame
from fcnkit.runtime.engines.gpu.cuda_graphs import Shapes
from fcnkit.runtime.engines.gpu.device import Event, Gpu, Stream
from fcnkit.runtime.engines.gpu.executor import (
    Executor,
    ExecutorFactory,
    FusedHead,
    Tensor,
    coarse_scores,
)
from fcnkit.runtime.engines.gpu.kernels import RESAMPLING, KernelError, Kernels
from fcnkit.runtime.engines.gpu.onnx_graph import fusable_stride
from fcnkit.runtime.engines.gpu.pipeline import Pipeline
from fcnkit.runtime.engines.gpu.slots import GpuRun, Job
from fcnkit.runtime.graph.edit import IMAGE, LOGITS, MASK
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.parity import Parity
from fcnkit.runtime.probes import Probes

MAX_RESIZED_PIXELS = 1 << 24  # a larger host image is shrunk there: each slot would pin its size

_GpuEngine = TypeVar("_GpuEngine", bound="GpuEngine")

log = logging.getLogger("fcnkit")


class GpuEngine(Engine):
    runs_in_flight = 3

    def __init__(
        self, spec: ModelSpec, gpu: Gpu, new_executor: ExecutorFactory, head_stride: int | None
    ) -> None:
        """With a `head_stride`, the executors give coarse scores, for the fused head."""
        self.spec, self.gpu, self.head_stride = spec, gpu, head_stride
        self.enlarges_scores = bool(head_stride)
        self._probing = False  # such runs do not count towards a CUDA graph
        with gpu.selected():
            kernels = None
            try:
                kernels = Kernels(gpu)
            except KernelError as error:
                if head_stride:
                    raise
                log.warning("%s, so images are resized on the host", error)

            def with_head(stream: Stream, only_shape: tuple[int, ...] | None) -> Executor:
                network = new_executor(stream, only_shape)
                if not (kernels and head_stride):
                    return network
                return FusedHead(network, stream, kernels, len(spec.classes), head_stride)

            self._pipeline: Pipeline | None = Pipeline(gpu, with_head, kernels)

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

    def resizes(self, size: Size) -> bool:
        is_able = self.pipeline.kernels is not None and not self.spec.raw
        return (
            is_able and self.spec.resample in RESAMPLING and math.prod(size) <= MAX_RESIZED_PIXELS
        )

    def start_resized(self, image: Pixels, run_size: Size, *, bgr: bool, overlap: bool) -> Run:
        self._check((1, *run_size))
        return self._start_job(image[None], run_size, bgr, overlap)

    def start_on_device(
        self, frame: Any, bgr: bool, overlap: bool, run_size_of: Callable[[Size], Size]
    ) -> Run:
        if self.spec.raw:
            raise InputError("a raw model is normalised on the host; for GPU frames, drop --raw")
        pipeline = self.pipeline
        if not pipeline.kernels:
            raise SetupError(
                f"a GPU frame needs fcnkit's kernels, which fail on {self.gpu.name}; copy it to a "
                "NumPy array"
            )
        with self.gpu.selected(), pipeline.slots.claim() as slot:
            source = DeviceFrame.borrow(frame, pipeline.upload, slot.uploaded)
            check_run_size(1, source.size)
            run_size = run_size_of(source.size)
            self._check((1, *run_size))
            if run_size != source.size and self.spec.resample not in RESAMPLING:
                raise InputError(
                    f"this model resizes with a {self.spec.resample} filter, which only the host "
                    f"has; copy the frame to a NumPy array, or resize it to {run_size}"
                )
            job = self._job(1, source.size, run_size, bgr)._replace(on_device=True)
            pipeline.submit(slot, job, self._padding(bgr), frame=source, overlap=overlap)
            slot.uploaded.wait()  # the caller may now reuse its frame
            return GpuRun(slot, job, pipeline.pool)

    def copy_on_device(self, frame: Any) -> DeviceArray:
        """Its own library would copy it on this thread's stream, which we do not wait for."""
        pool = self.pipeline.pool
        with self.gpu.selected():
            source = DeviceFrame.borrow(frame, pool.stream, Event(self.gpu))
            (height, width), copy = source.size, pool.new_array((*source.size, 3))
            pool.stream.pack_rows(copy.address, source.address, source.pitch, 3 * width, height)
            pool.stream.wait()
        return copy

    def close(self) -> None:
        super().close()
        pipeline, self._pipeline = self._pipeline, None
        if pipeline and not self.gpu.is_inherited:
            with self.gpu.selected():
                pipeline.slots.vacate()

    def _start(self, images: Pixels, bgr: bool, overlap: bool) -> Run:
        return self._start_job(images, Size(*images.shape[1:3]), bgr, overlap)

    def _start_job(self, images: Pixels, run_size: Size, bgr: bool, overlap: bool) -> Run:
        pipeline, padding, size = self.pipeline, self._padding(bgr), Size(*images.shape[1:3])
        job = self._job(len(images), size, run_size, bgr)
        shape = (*job.stored_shape, 3)
        with self.gpu.selected(), pipeline.slots.claim() as slot:
            pad_into(slot.host_in.reserve(math.prod(shape)).view(shape, np.uint8), images, padding)
            pipeline.submit(slot, job, padding, overlap=overlap, counts=not self._probing)
            return GpuRun(slot, job, pipeline.pool)

    def _logits(self, normalised: Floats) -> Floats:
        pipeline, size = self.pipeline, Size(*normalised.shape[2:])
        image = Tensor(IMAGE, normalised.shape, np.float32)
        logits = Tensor(LOGITS, (len(normalised), len(self.spec.classes), *size), np.float32)
        with self.gpu.selected(), pipeline.slots.claim() as slot:
            slot.host_in.reserve(image.bytes).view(image.shape, np.float32)[:] = normalised
            job = Job(Shapes(image, logits), size, size)
            pipeline.submit(slot, job, self.spec.padding, counts=not self._probing)
            slot.done.wait()
            return slot.host_out.memory.view(logits.shape, np.float32).copy()

    def _job(self, batch: int, size: Size, run_size: Size, bgr: bool) -> Job:
        shapes, is_resized = mask_shapes(batch, run_size, self.spec), size != run_size
        # The host resizes with a filter that no kernel has, and then enlarges the mask too.
        keeps_scores = self.keeps_scores or self.spec.resample not in RESAMPLING
        keeps_extra = keeps_scores or bool(shapes.extra)
        if self.head_stride and (keeps_scores or is_resized):
            scores = coarse_scores(shapes.output, len(self.spec.classes), self.head_stride)
            shapes = shapes._replace(extra=scores)
        resample = self.spec.resample if is_resized else None
        return Job(shapes, size, run_size, bgr, resample=resample, keeps_extra=keeps_extra)

    def _padding(self, bgr: bool) -> Colour:
        """In the image's own order: the graph swaps the channels after the padding."""
        return self.spec.padding[::-1] if bgr else self.spec.padding


def open_with_best_head(
    model: ModelFile, open_probed: Callable[[int | None, bool], _GpuEngine], check_probes: bool
) -> _GpuEngine:
    """With the fused head, if the model's head is known and it then passes the probes.

    `open_probed` is given the fused head's stride or None, and whether to require the probes.
    """
    if stride := fusable_stride(model):
        try:
            return open_probed(stride, True)
        except (CheckFailedError, KernelError) as error:
            cause = str(error).partition(". If ")[0]
            log.warning("the head runs as written, which is slower; with the fused one, %s", cause)
    return open_probed(None, check_probes)


def mask_shapes(batch: int, size: Size, spec: ModelSpec) -> Shapes:
    padded = (batch, *size.padded())
    planes = padded if spec.extra == "confidence" else (batch, spec.extra_planes, *size.padded())
    return Shapes(
        Tensor(IMAGE, (*padded, 3), np.uint8),
        Tensor(MASK, padded, np.uint8),
        Tensor(spec.extra, planes, np.float32) if spec.extra else None,
    )
