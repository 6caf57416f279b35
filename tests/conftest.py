import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from checks.simulated_gpu import stubs
from checks.simulated_gpu.driver import DRIVER_FUNCTIONS, Driver
from fcnkit.core.sizes import Size
from fcnkit.data.shapes import draw_shapes
from fcnkit.export import export
from fcnkit.models import Architecture
from fcnkit.runtime.engines.gpu import device
from fcnkit.workflows.tiny_model import tiny_model
from tests.helpers import (
    CHECKOUT,
    CPU_ENGINES,
    lively_checkpoint,
    run,
    skip_with_a_gpu,
    skip_without,
)

# Each parallel worker keeps to its own cores, or their libraries' threads would fight over them.
if (WORKER := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    step = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    if cores := sorted(os.sched_getaffinity(0))[int(WORKER[2:]) :: step]:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(len(cores))

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["FCNKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "fcn8s.pt"
    lively_checkpoint(Architecture()).save(path)
    return path


@pytest.fixture(scope="session")
def exported(checkpoint):
    return export(checkpoint).path


@pytest.fixture(scope="session")
def exported_raw(checkpoint):
    return export(checkpoint, raw=True).path


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "tiny.onnx"
    tiny_model().save(path)
    return path


@pytest.fixture(params=CPU_ENGINES)
def cpu_engine(request):
    skip_without(request.param)
    return request.param


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """Where `fcnkit demo` ran, and what it printed. Parallel workers share one run."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if WORKER else base) / "a folder with spaces"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (shown := folder / "shown.txt").exists():
            shown.write_text(run(sys.executable, CHECKOUT / "cli.py", "demo", folder=folder))
    return folder, shown.read_text()


@pytest.fixture(scope="session")
def demo_checkpoint(demo):
    """A model that has really been trained."""
    return demo[0] / "demo/fcn8s.pt"


@pytest.fixture
def shapes(tmp_path):
    draw_shapes(tmp_path / "shapes", {"train": 6, "val": 3}, Size(70, 90))
    return tmp_path / "shapes"


@pytest.fixture(scope="session")
def _simulated_bindings():
    """Only cuda-bindings finds it, so PyTorch and TensorRT still see a machine with no driver."""
    skip_with_a_gpu()  # the real driver must never be given simulated addresses
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the simulated GPU needs Linux and a C compiler")
    bindings = pytest.importorskip("cuda.bindings.driver")
    Driver.library = stubs.load_stub("libsimulated.so", DRIVER_FUNCTIONS)
    found = SimpleNamespace(_handle_uint=Driver.library._handle)
    stubs.device = Driver()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cuda.bindings._internal.driver.load_nvidia_dynamic_lib", lambda name: found)
        bindings.cuInit(0)  # which looks up every function, for good
    return bindings


@pytest.fixture
def simulated_cuda(_simulated_bindings, monkeypatch):
    monkeypatch.setattr(device, "cuda_driver", lambda extra: _simulated_bindings)
    stubs.device.reset()
    yield stubs.device
    stubs.device.failures.clear()
    assert stubs.device.faults == []
