"""The calls into OpenVINO: importing it, reading a graph, compiling it and running it."""

import queue
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, checker

from fcnkit.core.errors import FcnkitError, ModelError, SetupError, first_line, require
from fcnkit.runtime.graph.edit import tensor_info
from fcnkit.runtime.graph.weights import SplitGraph
from fcnkit.runtime.process import NO_FORK, native_call, never_free_after_fork

Shape = tuple[int, ...]
_TELEMETRY = "openvino_telemetry"
_PRECISION = "INFERENCE_PRECISION_HINT"
_KERNELS_KEPT = 500  # of each kind, which serves some 20 shapes; each shape adds megabytes


@cache
def openvino() -> Any:
    """Importing it sends an event to Google Analytics, and writes an id under the home folder.

    Only the newest telemetry package has a switch. Without that package, OpenVINO uses a stub.
    """
    with NO_FORK:
        loaded = sys.modules.get(_TELEMETRY)
        sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
        try:
            return require("openvino", extra="openvino", purpose="The openvino engine")
        finally:
            del sys.modules[_TELEMETRY]
            if loaded:
                sys.modules[_TELEMETRY] = loaded


def version() -> str:
    return openvino().__version__.partition("-")[0]


@cache
def processor() -> tuple[str, list[str]]:
    """Its name, and the kinds of arithmetic that it has in hardware."""
    with NO_FORK, translated_errors("find the processor"):
        ask = partial(openvino().Core().get_property, "CPU")
        return ask("FULL_DEVICE_NAME"), ask("OPTIMIZATION_CAPABILITIES")


def has_bf16() -> bool:
    """Without it OpenVINO emulates bf16 or ignores the request, with no error."""
    return "BF16" in processor()[1]


class Settings(NamedTuple):
    bf16: bool
    threads: int
    streams: int = 1  # how many runs share those threads
    shape: Shape | None = None  # None: any that the graph takes

    def config(self) -> dict[str, Any]:
        return {
            # Left alone, it would run fp32 in bf16 where x86 has that, and in fp16 on ARM.
            _PRECISION: "bf16" if self.bf16 else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # round only what the graph says to round
            "INFERENCE_NUM_THREADS": self.threads,
            "NUM_STREAMS": self.streams,
            "ENABLE_CPU_PINNING": False,  # every process would pin itself to the same cores
            "CPU_RUNTIME_CACHE_CAPACITY": str(_KERNELS_KEPT),
        }


def check_nodes(model: ModelProto, name: str) -> None:
    """OpenVINO crashes the process on a node that lacks an input."""
    context = checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = {each.domain: each.version for each in model.opset_import}
    try:
        for node in model.graph.node:
            if not any(each.HasField("g") for each in node.attribute):  # it reads outer names
                checker.check_node(node, context)
    except checker.ValidationError as error:
        raise ModelError(f"{name} is damaged ({first_line(error)}); export it again") from error


def read_graph(graph: SplitGraph) -> Any:
    """The weights go in as inputs, which then become constants over the same memory."""
    ov, bare = openvino(), ModelProto()
    bare.CopyFrom(graph.onnx)
    tensors = bare.graph.initializer
    for place in reversed(range(len(tensors))):
        if (stub := tensors[place]).name in graph.weights:
            bare.graph.input.append(tensor_info(stub.name, stub.data_type, stub.dims))
            del tensors[place]
    model = ov.Core().read_model(bare.SerializeToString())
    parameters, count = model.get_parameters(), len(graph.onnx.graph.input)
    for parameter, value in zip(parameters[count:], bare.graph.input[count:], strict=True):
        # It shares only writable memory. The copy replaces the original, so it is made once.
        weight = graph.weights[value.name] = np.require(graph.weights[value.name], None, ["W"])
        constant = ov.op.Constant(weight, shared_memory=True)
        for reader in parameter.output(0).get_target_inputs():
            reader.replace_source_output(constant.output(0))
    return ov.Model(model.get_results(), parameters[:count])


def compile_graph(graph: SplitGraph, settings: Settings) -> Any:
    """With a Core of its own. A shared one would keep a freed model's threads for the next model,
    and in a forked child that one would wait for them for ever."""
    model = read_graph(graph)
    if settings.shape:
        model.reshape(list(settings.shape))
    return openvino().Core().compile_model(model, "CPU", settings.config())


def import_compiled(exported: bytearray, settings: Settings) -> Any:
    """From what `export_model` gave, which the result goes on reading."""
    tensor = openvino().Tensor(np.frombuffer(exported, np.uint8), shared_memory=True)
    return openvino().Core().import_model(tensor, "CPU", settings.config())


class Compiled:
    """Safe to share between threads."""

    def __init__(
        self, graph: SplitGraph, settings: Settings, name: str, exported: bytearray | None = None
    ) -> None:
        """`exported` is an earlier `export` of the same graph, with the same settings."""
        self._read_in_place = exported or graph.weights
        with NO_FORK, translated_errors(f"compile {name}"):
            never_free_after_fork(self)
            self._model = (
                import_compiled(exported, settings) if exported else compile_graph(graph, settings)
            )
            self._requests = [self._model.create_infer_request() for _ in range(settings.streams)]
            taken = self._model.get_property(_PRECISION).get_type_name()
        if taken != settings.config()[_PRECISION]:
            raise SetupError(f"OpenVINO would run {name} in {taken}, which was not asked for")
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for request in self._requests:
            self._idle.put(request)

    def export(self) -> bytes:
        with translated_errors("export a compiled model"):
            return self._model.export_model().getvalue()

    def __call__(self, *tensors: NDArray[Any]) -> list[NDArray[Any]]:
        request = self._idle.get()
        try:
            with translated_errors(f"run an input of shape {tensors[0].shape}"):
                arrays = [np.require(each, requirements=("C", "W")) for each in tensors]
                for place, array in enumerate(arrays):
                    request.set_input_tensor(place, openvino().Tensor(array, shared_memory=True))
                if len(self._requests) == 1:
                    return list(request.infer().values())
                request.start_async()  # which takes a free stream; `infer` may wait for a busy one
                request.wait()
                return [output.data.copy() for output in request.output_tensors]
        finally:
            self._idle.put(request)


@contextmanager
def translated_errors(action: str) -> Iterator[None]:
    try:
        with native_call():
            yield
    except FcnkitError:
        raise
    except Exception as error:  # its front ends' errors share no other base class
        lines = (line for line in str(error).splitlines() if not line.startswith("Exception from"))
        raise SetupError(
            f"OpenVINO could not {action}: {' '.join(' '.join(lines).split())[:500]}. If memory "
            "ran out, use a smaller image; otherwise try the cpu engine"
        ) from error
