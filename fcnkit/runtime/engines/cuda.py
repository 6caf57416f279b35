"""The `cuda` engine: ONNX Runtime's CUDA provider, bound to fcnkit's own buffers and stream."""

import contextlib
import io
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from typing import Any

import numpy as np

from fcnkit.core.errors import ModelError, SetupError, install_command, require
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.gpu.device import Gpu, Stream
from fcnkit.runtime.engines.gpu.engine import GpuEngine
from fcnkit.runtime.engines.gpu.graph import CHANNEL_ORDER, gpu_graph
from fcnkit.runtime.engines.gpu.launcher import Shapes
from fcnkit.runtime.fp16.convert import at_precision
from fcnkit.runtime.graph.edit import IMAGE, LOGITS, MASK
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.ort import open_session, session_options, translated_errors

PROVIDER = "CUDAExecutionProvider"


def cuda_library() -> Any:
    """ONNX Runtime, if it is the GPU build."""
    library = require("onnxruntime", extra="cuda", purpose="The cuda engine")
    if PROVIDER in library.get_available_providers():
        return library
    shadowed = any(metadata.distributions(name="onnxruntime-gpu"))
    raise SetupError(
        "the cuda engine needs onnxruntime-gpu, "
        + ("whose files onnxruntime has overwritten" if shadowed else "and this is the CPU build")
        + f"; run `pip uninstall -y onnxruntime onnxruntime-gpu`, then {install_command('cuda')}"
    )


class CudaEngine(GpuEngine):
    name = "cuda"
    precisions = ("fp32", "fp16")

    @classmethod
    def needs(cls, device: int) -> list[Callable[[], object]]:
        return [partial(Gpu, device, "cuda"), cuda_library]

    @classmethod
    def open(cls, model: ModelFile, options: EngineOptions) -> "CudaEngine":
        return cls(at_precision(model, options.precision), Gpu(options.device), options)

    def __init__(self, model: ModelFile, gpu: Gpu, options: EngineOptions) -> None:
        self.description = f"ONNX Runtime {cuda_library().__version__} on {gpu.name}"
        graph = gpu_graph(model).SerializeToString()
        tensor_cores = model.spec.precision == "fp16"
        super().__init__(model.spec, gpu, partial(Session, graph, model.name, tensor_cores))
        if options.check_probes:
            self.require_probes(model.probes, model.name)


class Session:
    """A session plans its convolutions anew whenever the shape changes, so hot shapes get one each.

    The launcher captures the CUDA graph, not ONNX Runtime, whose own graphs belong to one thread.
    """

    def __init__(
        self, graph: bytes, name: str, tensor_cores: bool, stream: Stream, one_shape: bool
    ) -> None:
        preload_report = _preload_libraries()
        options = session_options(threads=1)  # nothing runs on the CPU
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.enable_mem_pattern = one_shape  # a block for every shape seen would only grow
        provider = {
            "device_id": stream.gpu.index,
            "user_compute_stream": str(stream.address),
            "cudnn_conv_algo_search": "EXHAUSTIVE" if one_shape else "HEURISTIC",
            "prefer_nhwc": int(tensor_cores),
            "use_tf32": 0,
        }
        try:
            self._session = open_session(graph, name, options, [(PROVIDER, provider)])
            cause = f"it chose {self._session.get_providers()[0]}"
            on_gpu = self._session.get_providers()[0] == PROVIDER
        except ModelError as error:
            cause, on_gpu = str(error.__cause__).strip()[:400], False
        if not on_gpu:
            raise SetupError(
                f"ONNX Runtime cannot run all of {name} on the GPU ({cause}{preload_report}); "
                f"{install_command('cuda')} brings the CUDA and cuDNN libraries that it was built "
                "for, and `nvidia-smi` must show that CUDA version or a later one"
            )
        self._binding = self._session.io_binding()
        self._run_options = cuda_library().RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._stream = stream  # last, so that it is freed after the session that uses it

    def enqueue(self, shapes: Shapes, image: int, channel_order: int, output: int) -> None:
        binding, device, raw = self._binding, self._stream.gpu.index, shapes.dtype is np.float32
        with translated_errors(f"run an input of shape {shapes.input}"):
            binding.bind_input(IMAGE, "cuda", device, shapes.dtype, shapes.input, image)
            if not raw:
                binding.bind_input(CHANNEL_ORDER, "cuda", device, np.int32, (3,), channel_order)
            name = LOGITS if raw else MASK
            binding.bind_output(name, "cuda", device, shapes.dtype, shapes.output, output)
            if shapes.extra:
                behind = output + shapes.extra_offset
                binding.bind_output(
                    shapes.extra, "cuda", device, np.float32, shapes.extra_shape, behind
                )
            self._session.run_with_iobinding(binding, self._run_options)


@cache
def _preload_libraries() -> str:
    """Load CUDA and cuDNN from their pip packages. Failures are printed, so catch the text."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cuda_library().preload_dlls()
    failures = [line for line in printed.getvalue().splitlines() if line.startswith("Failed")]
    return "".join(f"; {line}" for line in failures[:2])
