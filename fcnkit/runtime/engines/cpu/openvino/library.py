"""The calls into OpenVINO: importing it, reading a graph, compiling it and running it."""

import queue
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from fcnkit.core.errors import FcnkitError, SetupError, require
from fcnkit.runtime.graph.edit import tensor_info
from fcnkit.runtime.graph.weights import SplitGraph
from fcnkit.runtime.process import NO_FORK, native_call, never_free_after_fork

Shape = tuple[int, ...]
_TELEMETRY = "openvino_telemetry"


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
def has_bf16() -> bool:
    """In hardware. Without it OpenVINO emulates bf16 or ignores the request, with no error."""
    with NO_FORK, translated_errors("find the processor"):
        return "BF16" in openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Settings(NamedTuple):
    bf16: bool
    threads: int
    streams: int = 1  # how many runs share those threads
    shape: Shape | None = None  # None: any that the graph takes

    def config(self) -> dict[str, Any]:
        return {
            # Left alone, it would run fp32 in bf16 where x86 has that, and in fp16 on ARM.
            "INFERENCE_PRECISION_HINT": "bf16" if self.bf16 else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # round only what the graph says to round
            "INFERENCE_NUM_THREADS": self.threads,
            "NUM_STREAMS": self.streams,
            "ENABLE_CPU_PINNING": False,  # every process would pin itself to the same cores
        }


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
        constant = ov.op.Constant(graph.weights[value.name], shared_memory=True)
        for reader in parameter.output(0).get_target_inputs():
            reader.replace_source_output(constant.output(0))
    return ov.Model(model.get_results(), parameters[:count])


class Compiled:
    """Safe to share between threads.

    Each has a Core of its own. A shared one would keep a freed model's threads for the next model,
    and in a forked child that one would wait for them for ever.
    """

    def __init__(self, graph: SplitGraph, settings: Settings, name: str) -> None:
        with NO_FORK, translated_errors(f"compile {name}"):
            model = read_graph(graph)
            if settings.shape:
                model.reshape(list(settings.shape))
            compiled = openvino().Core().compile_model(model, "CPU", settings.config())
            self._requests = [compiled.create_infer_request() for _ in range(settings.streams)]
            never_free_after_fork(self)
        self._weights = graph.weights  # which it reads in place
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for request in self._requests:
            self._idle.put(request)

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
