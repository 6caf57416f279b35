"""The calls into ONNX Runtime that every user of it makes."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from onnx import ModelProto

from fcnkit.core.cpu_count import usable_cores
from fcnkit.core.errors import FcnkitError, ModelError, require
from fcnkit.runtime.graph.weights import SplitGraph
from fcnkit.runtime.process import NO_FORK, after_fork, native_call, never_free_after_fork

CPU_PROVIDER = "CPUExecutionProvider"


def onnxruntime() -> Any:
    return require("onnxruntime", extra="cpu", purpose="Running a model on the CPU")


def session_options(threads: int | None = None, *, integers: bool = True) -> Any:
    """Without `integers`, an INT8 graph is rounded as written but computed in float."""
    options = onnxruntime().SessionOptions()
    options.log_severity_level = 4  # what matters is raised; the log would say it twice
    options.intra_op_num_threads = threads or usable_cores()
    # Threads spin between a run's layers, which is fast, and sleep as soon as it ends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "0" if integers else "1")
    return options


def open_split(graph: SplitGraph, name: str, options: Any) -> Any:
    values = [*map(onnxruntime().OrtValue.ortvalue_from_numpy, graph.weights.values())]
    if values:
        options.add_external_initializers(list(graph.weights), values)
    session = open_session(graph.onnx.SerializeToString(), name, options)
    session.kept_alive = values  # ONNX Runtime does not promise to copy them
    return session


def open_session(
    graph: bytes, name: str, options: Any = None, providers: Sequence[Any] = (CPU_PROVIDER,)
) -> Any:
    with NO_FORK, translated_errors(f"load {name}"):
        session = onnxruntime().InferenceSession(
            graph, options or session_options(), providers=list(providers), enable_fallback=False
        )
        never_free_after_fork(session)
    return session


class ForkSafeSession:
    """A CPU session that a forked child opens again on first use: its threads are not forked."""

    def __init__(self, opener: Callable[[], Any]) -> None:
        self._opener, self._lock = opener, threading.Lock()
        after_fork(self._forget)
        self._session = opener()

    def run(self, outputs: list[str] | None, inputs: dict[str, Any]) -> Any:
        with self._lock:
            self._session = self._session or self._opener()
        with native_call():
            return self._session.run(outputs, inputs)

    def _forget(self) -> None:
        self._session, self._lock = None, threading.Lock()


def one_thread_call(graph: ModelProto, name: str) -> Callable[..., Any]:
    """From a graph's inputs, in their order, to its outputs."""
    content, names = graph.SerializeToString(), [each.name for each in graph.graph.input]
    session = ForkSafeSession(lambda: open_session(content, name, session_options(threads=1)))
    return lambda *tensors: session.run(None, dict(zip(names, tensors, strict=True)))


@contextmanager
def translated_errors(action: str) -> Iterator[None]:
    """ONNX Runtime's errors share no base class but Exception."""
    try:
        with native_call():
            yield
    except FcnkitError:
        raise
    except Exception as error:
        raise ModelError(
            f"ONNX Runtime could not {action}: {str(error).strip()[:500]}. If memory ran out, "
            "use a smaller image; otherwise export the model again"
        ) from error
