"""The `cuda` engine: ONNX Runtime's CUDA provider, bound to fcnkit's own buffers and stream."""

import contextlib
import ctypes
import io
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from typing import Any, NamedTuple

from fcnkit.core.errors import ModelError, SetupError, install_command, require
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.gpu.device import Gpu, Stream
from fcnkit.runtime.engines.gpu.engine import GpuEngine, open_with_best_head
from fcnkit.runtime.engines.gpu.executor import Addresses
from fcnkit.runtime.engines.gpu.onnx_graph import gpu_graph
from fcnkit.runtime.fp16.convert import at_precision
from fcnkit.runtime.graph.edit import sides
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.ort import open_session, session_options

PROVIDER = "CUDAExecutionProvider"
CUDNN = "cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9"
CUDNN_PACKAGES = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13")  # which install to the same path
RUNS_BETWEEN_WAITS = 32  # ONNX Runtime frees its pinned staging buffers only in a run that waits


def cuda_library() -> Any:
    """ONNX Runtime, if it is the GPU build."""
    library = require("onnxruntime", extra="cuda", purpose="The cuda engine")
    if PROVIDER in library.get_available_providers():
        return library
    shadowed = _is_installed("onnxruntime-gpu")
    raise SetupError(
        "the cuda engine needs onnxruntime-gpu, "
        + ("whose files onnxruntime has overwritten" if shadowed else "and this is the CPU build")
        + f"; run `pip uninstall -y onnxruntime onnxruntime-gpu`, then {install_command('cuda')}"
    )


def check_cudnn() -> None:
    """Later releases of ONNX Runtime open a session without it, and fail at the first Conv."""
    wanted = cuda_library().cuda_version.partition(".")[0]
    _preload_libraries()
    try:
        cudnn = ctypes.CDLL(CUDNN)
    except OSError as error:
        raise SetupError(
            f"the cuda engine needs cuDNN 9 ({error}); run `pip install nvidia-cudnn-cu{wanted}`"
        ) from error
    found = str(cudnn.cudnnGetCudartVersion() // 1000)
    if found != wanted and all(map(_is_installed, CUDNN_PACKAGES)):
        raise SetupError(
            f"onnxruntime-gpu needs cuDNN for CUDA {wanted}, and nvidia-cudnn-cu{found} has "
            f"overwritten it; install the cuda extra in an environment without PyTorch, or with a "
            f"PyTorch that is built for CUDA {wanted}"
        )


class CudaEngine(GpuEngine):
    name = "cuda"
    precisions = ("fp32", "fp16")

    def __init__(
        self, model: ModelFile, gpu: Gpu, head_stride: int | None, check_probes: bool
    ) -> None:
        self.description = f"ONNX Runtime {cuda_library().__version__} on {gpu.name}"
        graph = gpu_graph(model, cut_head=head_stride is not None)
        network = Network(
            graph.SerializeToString(),
            model.name,
            sides(graph.graph.input[0]),
            is_half=model.spec.precision == "fp16",
            computes_shapes=any(node.op_type == "Shape" for node in graph.graph.node),
        )
        super().__init__(model.spec, gpu, partial(Session, network), head_stride)
        if check_probes:
            self.require_probes(model.probes, model.name)

    @classmethod
    def needs(cls, device: int) -> list[Callable[[], object]]:
        return [partial(Gpu, device, "cuda"), check_cudnn]

    @classmethod
    def open(cls, model: ModelFile, options: EngineOptions) -> "CudaEngine":
        model = at_precision(model, options.precision)
        open_probed = partial(cls, model, Gpu(options.device))
        return open_with_best_head(model, open_probed, options.check_probes)


class Network(NamedTuple):
    graph: bytes
    name: str
    input_sides: list[int | str]
    is_half: bool
    computes_shapes: bool


class Session:
    """A session plans its convolutions anew whenever the shape changes, so hot shapes get one each.

    The launcher captures the CUDA graph, not ONNX Runtime, whose own graphs belong to one thread.
    """

    def __init__(
        self, network: Network, stream: Stream, only_shape: tuple[int, ...] | None
    ) -> None:
        graph, name, input_sides, is_half, computes_shapes = network
        options = session_options(threads=1)  # the CPU does only arithmetic on shapes
        options.enable_mem_pattern = False  # its block would come on top of the first run's memory
        # With one shape that arithmetic is done once, here, and leaves no copy or wait to capture.
        for side, length in zip(input_sides, only_shape or (), strict=False):
            if isinstance(side, str):
                options.add_free_dimension_override_by_name(side, length)
        provider = {
            "device_id": stream.gpu.index,
            "user_compute_stream": str(stream.address),
            "cudnn_conv_algo_search": "EXHAUSTIVE" if only_shape else "HEURISTIC",
            # In NHWC it reorders computed shapes on the GPU, and then waits to read them back.
            "prefer_nhwc": int(is_half and (only_shape is not None or not computes_shapes)),
            # Without it no convolution gets tensor cores, even in fp16, whose digits TF32 has.
            "use_tf32": int(is_half),
        }
        try:
            self._session = open_session(graph, name, options, [(PROVIDER, provider)])
            cause = f"it chose {self._session.get_providers()[0]}"
            on_gpu = self._session.get_providers()[0] == PROVIDER
        except ModelError as error:
            cause, on_gpu = str(error.__cause__).strip()[:400], False
        if not on_gpu:
            raise SetupError(
                f"ONNX Runtime cannot run {name} on the GPU ({cause}{_preload_libraries()}); "
                f"{install_command('cuda')} brings the CUDA and cuDNN libraries that it was built "
                "for, and `nvidia-smi` must show that CUDA version or a later one"
            )
        self._binding = self._session.io_binding()
        self._no_wait = cuda_library().RunOptions()
        self._no_wait.add_run_config_entry("disable_synchronize_execution_providers", "1")
        # A CUDA graph goes on reading the staging buffers of the run that it captured.
        self._may_wait, self._runs = only_shape is None, 0
        self._stream = stream  # last, so that it is freed after the session that uses it

    def enqueue(self, inputs: Addresses, outputs: Addresses) -> None:
        binding, device = self._binding, self._stream.gpu.index
        self._runs += 1
        waits = self._may_wait and self._runs % RUNS_BETWEEN_WAITS == 0
        try:
            for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
                for tensor, address in tensors.items():
                    bind(tensor.name, "cuda", device, tensor.dtype, tensor.shape, address)
            self._session.run_with_iobinding(binding, None if waits else self._no_wait)
        except Exception as error:  # ONNX Runtime's share no other base class
            raise SetupError(
                f"ONNX Runtime could not run an input of shape {next(iter(inputs)).shape} on the "
                f"GPU: {str(error).strip()[:500]}. If memory ran out, use a smaller image or fp16; "
                "`fcnkit doctor` checks the set-up"
            ) from error


@cache
def _preload_libraries() -> str:
    """Load CUDA and cuDNN from their pip packages. Failures are printed, so catch the text."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cuda_library().preload_dlls()
    failures = [line for line in printed.getvalue().splitlines() if line.startswith("Failed")]
    return "".join(f"; {line}" for line in failures[:2])


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))
