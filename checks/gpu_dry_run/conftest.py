"""Puts the stub libraries in place. Nothing here may import torch, which loads the real ones."""

import gc
import os
from functools import lru_cache
from pathlib import Path

import pytest

from checks.simulated_gpu import stubs
from checks.simulated_gpu.libraries import Libraries, load_stubs_for
from checks.simulated_gpu.network import SimulatedExecutor, cpu_session
from fcnkit.runtime.engines import cuda
from fcnkit.runtime.engines.gpu.onnx_graph import COARSE_SCORES, gpu_graph
from fcnkit.workflows.tiny_model import tiny_model


def pytest_generate_tests(metafunc):
    if "model" in metafunc.fixturenames:
        models = sorted(Path(os.environ["DRY_RUN_MODELS"]).glob("*.onnx"))
        assert models
        metafunc.parametrize("model", models, ids=[path.stem for path in models])


@pytest.fixture(scope="session")
def _simulated():
    library = cuda.cuda_library()
    stubs.device = Libraries(int(library.cuda_version.partition(".")[0]))
    load_stubs_for(Path(library.__file__).parent)
    return stubs.device


@pytest.fixture(autouse=True)
def gpu(_simulated, monkeypatch):
    """Each session also queues its graph on the CPU, for the values that the stubs lack.

    That twin is in fp32: an untrained network magnifies rounding as no trained one does.
    """
    opened, convert = [], cuda.at_precision
    monkeypatch.setattr(
        cuda, "at_precision", lambda *both: opened.append(both[0]) or convert(*both)
    )

    @lru_cache(1)
    def twin_session(graph):
        twin = gpu_graph(opened[-1], cut_head=COARSE_SCORES.encode() in graph)
        return cpu_session(twin.SerializeToString())

    class Session(cuda.Session):
        def __init__(self, network, stream, only_shape):
            super().__init__(network, stream, only_shape)
            self._twin = SimulatedExecutor(twin_session(network.graph), stream, only_shape)

        def enqueue(self, inputs, outputs):
            super().enqueue(inputs, outputs)
            if _simulated.computes:
                self._twin.enqueue(inputs, outputs)

    monkeypatch.setattr(cuda, "Session", Session)
    gc.collect()
    _simulated.reset()
    _simulated.computes = True
    yield _simulated
    assert _simulated.faults == []


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "tiny.onnx"
    tiny_model().save(path)
    return path
