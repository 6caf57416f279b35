"""The calls into ONNX Runtime that every user of it makes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fcnkit.runtime.cores import usable_cores
from fcnkit.runtime.errors import FcnkitError, ModelError, require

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


def open_session(
    graph: bytes, name: str, options: Any = None, providers: Sequence[Any] = (CPU_PROVIDER,)
) -> Any:
    with translated_errors(f"load {name}"):
        return onnxruntime().InferenceSession(
            graph, options or session_options(), providers=list(providers), enable_fallback=False
        )


@contextmanager
def translated_errors(action: str) -> Iterator[None]:
    """ONNX Runtime's errors share no base class but Exception."""
    try:
        yield
    except FcnkitError:
        raise
    except Exception as error:
        raise ModelError(
            f"ONNX Runtime could not {action}: {str(error).strip()[:500]}. If memory ran out, "
            "use a smaller image; otherwise export the model again"
        ) from error
