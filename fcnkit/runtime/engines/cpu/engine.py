"""The `cpu` engine: ONNX Runtime's CPU provider."""

import threading
from collections.abc import Callable
from typing import Any

from onnx import ModelProto

from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.spec import INT8_TARGETS
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.cpu.base import BaseCpuEngine
from fcnkit.runtime.fp16.convert import at_precision
from fcnkit.runtime.graph.edit import IMAGE
from fcnkit.runtime.graph.weights import SplitGraph
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.ort import (
    ForkSafeSession,
    one_thread_call,
    onnxruntime,
    open_split,
    session_options,
    translated_errors,
)


class CpuEngine(BaseCpuEngine):
    name = "cpu"
    precisions = ("fp32", "int8")
    int8_targets = INT8_TARGETS

    @classmethod
    def needs(cls, device: int) -> list[Callable[[], object]]:
        return [onnxruntime]

    @classmethod
    def open(cls, model: ModelFile, options: EngineOptions) -> "CpuEngine":
        return cls(at_precision(model, options.precision), options.threads)

    def _load(self, graph: SplitGraph) -> None:
        self.description = (
            f"ONNX Runtime {onnxruntime().__version__} on {self._threads} CPU threads"
        )
        self._graph: SplitGraph | None = graph
        self._session: Any = self._open(self._threads)
        self._shared_lane_session: Any = None

    def _load_tail(self, graph: ModelProto) -> Callable[..., Any]:
        return one_thread_call(graph, self._name)

    def _infer(self, tensor: Pixels | Floats, in_lane: bool) -> Any:
        session = self._lane_session() if in_lane else self._session
        self._check_open()
        with translated_errors(f"run an input of shape {tensor.shape}"):
            return session.run(None, {IMAGE: tensor})

    def _unload(self) -> None:
        with self._lock:
            self._session = self._shared_lane_session = self._graph = None
            self._lane = threading.local()

    def _new_lanes(self) -> None:
        super()._new_lanes()
        self._lane = threading.local()
        self._lock: threading.Lock = threading.Lock()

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
            lambda: open_split(graph, name, session_options(threads, integers=integers))
        )
