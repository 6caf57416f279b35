"""The values that a network would compute on the GPU, from ONNX Runtime's CPU provider."""

import ctypes
from functools import partial

import numpy as np

from checks.simulated_gpu import stubs
from fcnkit.runtime.engines.gpu.engine import GpuEngine
from fcnkit.runtime.engines.gpu.onnx_graph import fusable_stride, gpu_graph
from fcnkit.runtime.ort import open_session, session_options


def _view(tensor, address):
    memory = (ctypes.c_uint8 * tensor.bytes).from_address(address)
    return np.ndarray(tensor.shape, tensor.dtype, memory)


def cpu_session(graph):
    return open_session(graph, "the simulated network", session_options(threads=1))


class SimulatedExecutor:
    """Runs the graph on the CPU, when the simulated stream gets to it."""

    def __init__(self, session, stream, only_shape):
        self._session, self._stream = session, stream

    def enqueue(self, inputs, outputs):
        session = self._session
        for tensor, address in (inputs | outputs).items():
            assert address + tensor.bytes <= stubs.device.block_at(address)[2]

        def work():
            feed = {tensor.name: _view(tensor, address) for tensor, address in inputs.items()}
            results = session.run([tensor.name for tensor in outputs], feed)
            for (tensor, address), result in zip(outputs.items(), results, strict=True):
                assert (result.shape, result.dtype) == (tensor.shape, tensor.dtype)
                _view(tensor, address)[:] = result

        stubs.device.enqueue(self._stream.address, work)


class SimulatedEngine(GpuEngine):
    """All of a GPU engine but its library."""

    name, description = "simulated", "no real GPU"

    def __init__(self, model, gpu):
        stride = fusable_stride(model)
        session = cpu_session(gpu_graph(model, cut_head=bool(stride)).SerializeToString())
        super().__init__(model.spec, gpu, partial(SimulatedExecutor, session), stride)
