"""The calls into ONNX Runtime that every user of it makes."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from onnx import ModelProto, TensorProto, ValueInfoProto, numpy_helper

from fcnkit.core.cpu_count import usable_cores
from fcnkit.core.errors import FcnkitError, ModelError, require
from fcnkit.runtime.graph.edit import assemble
from fcnkit.runtime.process import NO_FORK, after_fork, native_call, never_free_after_fork

CPU_PROVIDER = "CPUExecutionProvider"
_LARGE_TENSOR, _PLAIN_TYPES = 1 << 14, (TensorProto.FLOAT, TensorProto.INT8, TensorProto.FLOAT16)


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


class LoadableGraph:
    """Part of a model, with its weights apart: ONNX Runtime then takes them without the costs of
    serialising and parsing, which are most of a cold start."""

    def __init__(
        self,
        model: ModelProto,
        *,
        outputs: Sequence[ValueInfoProto] | None = None,
    ) -> None:
        arrays, stubs = {}, []
        for tensor in model.graph.initializer:
            if math.prod(tensor.dims) >= _LARGE_TENSOR and tensor.data_type in _PLAIN_TYPES:
                arrays[tensor.name] = numpy_helper.to_array(tensor)
                stub = TensorProto(
                    name=tensor.name,
                    dims=tensor.dims,
                    data_type=tensor.data_type,
                    data_location=TensorProto.EXTERNAL,
                )
                stub.external_data.add(key="location", value="memory")
                stubs.append(stub)
        part = assemble(model, model.graph.node, stubs, outputs=outputs)
        self._bytes = part.SerializeToString()
        self._arrays = {
            each.name: arrays[each.name] for each in part.graph.initializer if each.name in arrays
        }

    def open(self, name: str, options: Any) -> Any:
        values = [*map(onnxruntime().OrtValue.ortvalue_from_numpy, self._arrays.values())]
        if values:
            options.add_external_initializers(list(self._arrays), values)
        session = open_session(self._bytes, name, options)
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


def one_thread_session(graph: ModelProto, name: str) -> ForkSafeSession:
    content = graph.SerializeToString()
    return ForkSafeSession(lambda: open_session(content, name, session_options(threads=1)))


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
