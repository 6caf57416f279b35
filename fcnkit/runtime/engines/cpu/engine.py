"""The `cpu` engine: ONNX Runtime's CPU provider up to the scores, then a head of our own."""

import copy
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import numpy as np

from fcnkit.core.cpu_count import usable_cores
from fcnkit.core.errors import ModelError
from fcnkit.core.images.arrays import Floats, Pixels, own_rgb, pad
from fcnkit.core.sizes import Size
from fcnkit.core.spec import INT8_TARGETS
from fcnkit.runtime.engines.base import (
    SIDE_BY_SIDE_PIXELS,
    Engine,
    EngineOptions,
    FinishedRun,
    Run,
    check_finite,
    without_padding,
)
from fcnkit.runtime.engines.cpu.head import CpuHead
from fcnkit.runtime.fp16.convert import at_precision
from fcnkit.runtime.graph.edit import IMAGE, assemble
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.ort import (
    ForkSafeSession,
    LoadableGraph,
    one_thread_session,
    onnxruntime,
    session_options,
    translated_errors,
)
from fcnkit.runtime.process import after_fork

MAX_SIDE_BY_SIDE = 4  # one image to a core wastes no time on sharing out each layer


class CpuEngine(Engine):
    name = "cpu"
    precisions = ("fp32", "int8")
    int8_targets = INT8_TARGETS

    @classmethod
    def needs(cls, device: int) -> list[Callable[[], object]]:
        return [onnxruntime]

    @classmethod
    def open(cls, model: ModelFile, options: EngineOptions) -> "CpuEngine":
        return cls(at_precision(model, options.precision), options.threads)

    def __init__(
        self, model: ModelFile, threads: int | None = None, *, as_written: bool = False
    ) -> None:
        """`as_written` runs the file's own head, as a C++ program would."""
        self.spec, self._name, self._threads = model.spec, model.name, threads or usable_cores()
        self.description = (
            f"ONNX Runtime {onnxruntime().__version__} on {self._threads} CPU threads"
        )
        with translated_errors(f"load {model.name}"):
            head = None if as_written else model.head
            self._graph: LoadableGraph | None = LoadableGraph(
                model.onnx, outputs=[head.scores_info()] if head else None
            )
        self._head = CpuHead(head) if head else None
        self._extra_session: Any = None
        if head and self.spec.extra:  # full-size scores are made only if a result is asked for them
            tail = assemble(
                model.onnx,
                model.onnx.graph.node,
                inputs=[head.scores_info()],
                outputs=model.onnx.graph.output[1:],
            )
            self._extra_session = one_thread_session(tail, model.name)
        self._scores_name = head.scores_info().name if head else None
        self._session: Any = self._open(self._threads)

        counts = range(1, MAX_SIDE_BY_SIDE + 1)
        self._lane_count = max(count for count in counts if self._threads % count == 0)
        self.runs_in_flight = self._lane_count + (self._lane_count > 1)  # one waits, so none idles
        self._shared_lane_session: Any = None
        self._new_lanes()
        after_fork(self._new_lanes)

    def close(self) -> None:
        self._lanes.shutdown()  # runs already started finish
        super().close()
        with self._lock:
            self._session = self._shared_lane_session = self._graph = self._extra_session = None
            self._head, self._lane = None, threading.local()

    def _new_lanes(self) -> None:
        """Again in a forked child, where the threads are gone and their locks may be held."""
        self._lanes = ThreadPoolExecutor(self._lane_count, "fcnkit")  # threads start on first use
        self._lane = threading.local()
        self._lock: threading.Lock = threading.Lock()
        self._large_run = threading.Lock()
        self._places = threading.BoundedSemaphore(self._lane_count)  # each run has its own memory

    def _start(self, images: Pixels, bgr: bool, overlap: bool) -> Run:
        rgb = own_rgb(images, bgr)
        if overlap and self._lane_count > 1 and rgb.size <= 3 * SIDE_BY_SIDE_PIXELS:
            try:
                run = self._lanes.submit(lambda: self._finish(rgb, self._lane_session()))
                return _LaneRun(run, lambda: self._finish(rgb, self._session))
            except RuntimeError:  # another thread is closing the engine
                pass
        return self._finish(rgb, self._session)

    def _logits(self, normalised: Floats) -> Floats:
        return self._run(normalised, self._session)[0]

    def _finish(self, rgb: Pixels, session: Any) -> Run:
        head, extra_session, scores_name = self._head, self._extra_session, self._scores_name
        padded = pad(rgb, self.spec.padding)
        first, *others = self._run(padded, session)
        masks, inside = first, (..., slice(rgb.shape[1]), slice(rgb.shape[2]))
        if head:
            check_finite(first)
            is_sound = first.ndim == 4 and first.shape[1] == len(self.spec.classes)
            masks = head(first.astype(np.float32, copy=False)) if is_sound else first
        if masks.shape != padded.shape[:3] or (not head and masks.max() >= len(self.spec.classes)):
            raise ModelError(
                f"{self._name} gives {masks.shape} for {padded.shape}, or classes that it does not "
                "name, so it is damaged; copy or export it again"
            )

        def extra() -> Floats:
            planes = others or extra_session.run(None, {scores_name: first})
            return planes[0].reshape(len(rgb), -1, *planes[0].shape[-2:])[inside]

        kept = None
        if head and self.keeps_scores:
            kept = without_padding(head.samples(first), Size(*rgb.shape[1:3]))
        return FinishedRun(
            np.ascontiguousarray(masks[inside]), rgb, extra if self.spec.extra else None, kept
        )

    def _run(self, tensor: Pixels | Floats, session: Any) -> Any:
        turn = self._large_run if tensor.size > 3 * SIDE_BY_SIDE_PIXELS else nullcontext()
        with turn, self._places, translated_errors(f"run an input of shape {tensor.shape}"):
            self._check_open()
            return session.run(None, {IMAGE: tensor})

    def _lane_session(self) -> Any:
        """One-thread lanes can share a session, and so its weights; wider ones need a pool each."""
        if not hasattr(self._lane, "session"):
            threads = self._threads // self._lane_count
            with self._lock:
                self._lane.session = self._shared_lane_session or self._open(threads)
                self._shared_lane_session = self._lane.session if threads == 1 else None
        return self._lane.session

    def _open(self, threads: int) -> ForkSafeSession:
        self._check_open()
        graph, name = self._graph, self._name
        assert graph
        # The `trt` form's 8-bit weights would saturate the integer kernels of x86 without VNNI.
        integers = self.spec.target != "trt"
        return ForkSafeSession(
            lambda: graph.open(name, session_options(threads, integers=integers))
        )


class _LaneRun(Run):
    def __init__(self, future: "Future[Run]", run_again: Callable[[], Run]) -> None:
        """`run_again` is for a forked child, where no lane will finish the future."""
        process = os.getpid()
        self._run: Run | Callable[[], Run] = lambda: (
            future.result() if os.getpid() == process else run_again()
        )

    def wait(self) -> None:
        self._finished()

    def masks(self) -> Pixels:
        return self._finished().masks()

    def images(self) -> Pixels:
        return self._finished().images()

    def extra(self) -> Floats:
        return self._finished().extra()

    def scores(self) -> Floats | None:
        return self._finished().scores()

    def _finished(self) -> Run:
        run = self._run
        self._run = finished = run if isinstance(run, Run) else run()
        return finished

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._finished(),)  # a Future cannot be pickled
