"""The `cpu` engine: ONNX Runtime's CPU provider up to the scores, then a head of our own."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from fcnkit.runtime.cores import usable_cores
from fcnkit.runtime.engines.base import Engine, FinishedRun, Run, check_finite
from fcnkit.runtime.engines.cpu_head import CpuHead
from fcnkit.runtime.graph.edit import IMAGE, assemble
from fcnkit.runtime.images import Floats, Pixels, own_rgb, pad
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.ort import onnxruntime, open_session, session_options, translated_errors

# One image to a core wastes no time on sharing out each layer, but each needs its own activations.
MAX_SIDE_BY_SIDE = 4
MAX_PIXELS_SIDE_BY_SIDE = 1 << 20


class CpuEngine(Engine):
    name = "cpu"

    def __init__(
        self, model: ModelFile, threads: int | None = None, *, as_written: bool = False
    ) -> None:
        """`as_written` runs the file's own head, as a C++ program would."""
        self.spec, self._name, self._threads = model.spec, model.name, threads or usable_cores()
        self.description = (
            f"ONNX Runtime {onnxruntime().__version__} on {self._threads} CPU threads"
        )
        graph, head = model.onnx, None if as_written else model.head
        if head:
            graph = assemble(graph, graph.graph.node, outputs=[head.scores_info()])
        self._graph, self._head = graph.SerializeToString(), CpuHead(head) if head else None
        del graph  # a copy of all the weights, which would add to the peak
        self._session = self._open(self._threads)

        counts = range(1, MAX_SIDE_BY_SIDE + 1)
        self._lane_count = max(count for count in counts if self._threads % count == 0)
        self.runs_in_flight = self._lane_count + (self._lane_count > 1)  # one waits, so none idles
        self._lanes = ThreadPoolExecutor(self._lane_count, "fcnkit")  # threads start on first use
        self._lane = threading.local()
        self._shared_lane_session: Any = None
        self._lock = threading.Lock()

    def close(self) -> None:
        self._lanes.shutdown()  # runs already started finish
        super().close()
        self._session = self._shared_lane_session = None
        self._graph = b""

    def _start(self, images: Pixels, bgr: bool, overlap: bool) -> Run:
        rgb = own_rgb(images, bgr)
        if overlap and self._lane_count > 1 and rgb.size <= 3 * MAX_PIXELS_SIDE_BY_SIDE:
            return _LaneRun(self._lanes.submit(lambda: self._masks(rgb, self._lane_session())), rgb)
        return FinishedRun(self._masks(rgb, self._session), rgb)

    def _logits(self, normalised: Floats) -> Floats:
        return self._run(normalised, self._session)

    def _masks(self, rgb: Pixels, session: Any) -> Pixels:
        output = self._run(pad(rgb), session)
        if self._head:
            check_finite(output)
            output = self._head(output.astype(np.float32, copy=False))
        return np.ascontiguousarray(output[:, : rgb.shape[1], : rgb.shape[2]])

    def _run(self, tensor: Pixels | Floats, session: Any) -> Any:
        self._check_open()
        with translated_errors(f"run an input of shape {tensor.shape}"):
            return session.run(None, {IMAGE: tensor})[0]

    def _lane_session(self) -> Any:
        """One-thread lanes can share a session, and so its weights; wider ones need a pool each."""
        if not hasattr(self._lane, "session"):
            threads = self._threads // self._lane_count
            with self._lock:
                self._lane.session = self._shared_lane_session or self._open(threads)
                self._shared_lane_session = self._lane.session if threads == 1 else None
        return self._lane.session

    def _open(self, threads: int) -> Any:
        # The `trt` form's 8-bit weights would saturate the integer kernels of x86 without VNNI.
        options = session_options(threads, integers=self.spec.target != "trt")
        return open_session(self._graph, self._name, options)


class _LaneRun(Run):
    def __init__(self, masks: "Future[Pixels]", images: Pixels) -> None:
        self._masks, self._images = masks, images

    def wait(self) -> None:
        self._masks.result()

    def masks(self) -> Pixels:
        return self._masks.result()

    def images(self) -> Pixels:
        return self._images
