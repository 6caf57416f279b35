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
    """Each session also queues its graph on the CPU, for the values that the stubs lack."""
    twin_session = lru_cache(1)(cpu_session)

    class Session(cuda.Session):
        def __init__(self, graph, *arguments):
            super().__init__(graph, *arguments)
            self._twin = SimulatedExecutor(twin_session(graph), *arguments[-2:])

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
