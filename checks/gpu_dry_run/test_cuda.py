"""What the `cuda` engine promises, as far as calls can show it."""

import ctypes
import gc
import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fcnkit import Segmenter, SetupError
from fcnkit.runtime.engines import cuda
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.choose import open_engine
from fcnkit.runtime.engines.gpu import cuda_graphs
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.engine_checks import CHECKS, frames_on_the_gpu
from fcnkit.workflows.tiny_model import noise

FRAME = noise((150, 250), 0)
ON_THE_DEVICE = {
    "kernel",
    "our kernel",
    "device copy",
    "tensor-core convolution",
    "plain convolution",
}
SHAPE_LENGTH = 8  # a tensor with more numbers is no shape


def named(name):
    return Path(os.environ["DRY_RUN_MODELS"], f"{name}.onnx")


def opened(gpu, model, precision):
    """Past its probes, with the slow stand-in for the network's values switched off."""
    segment = Segmenter(model, "cuda", precision=precision)
    gpu.computes = False
    return segment


def nodes_on_the_cpu(profiles):
    """Those that give more than a shape, from ONNX Runtime's own record of what it ran."""
    records = [each.get("args", {}) for path in profiles for each in json.loads(path.read_text())]
    assert any(each.get("provider") == cuda.PROVIDER for each in records)
    return {
        each["op_name"]
        for each in records
        if each.get("provider") == "CPUExecutionProvider"
        for output in each["output_type_shape"]
        if math.prod(*output.values()) > SHAPE_LENGTH
    }


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_steady_frame(gpu, model, precision, tmp_path, monkeypatch, caplog):
    plain_options, numbers = cuda.session_options, iter(range(99))

    def profiled(**settings):
        options = plain_options(**settings)
        options.enable_profiling = True
        options.profile_file_prefix = str(tmp_path / str(next(numbers)))
        return options

    monkeypatch.setattr(cuda, "session_options", profiled)
    with opened(gpu, model, precision) as segment:
        segment.warm_up(FRAME.shape[:2])
        assert not caplog.text, "the head and the CUDA graph must not fall back"
        # Release 1.23 hands a Concat of unequal parts its arguments through pinned memory.
        has_tables = model.stem == "unet" and cuda.cuda_library().__version__.startswith("1.23.")
        assert set(gpu.captured) - ON_THE_DEVICE == ({"table upload"} if has_tables else set())
        # TF32 is off in fp32, and with it the tensor cores.
        kinds = ("tensor-core convolution", "plain convolution")
        assert [gpu.captured[kind] > 0 for kind in kinds] == [
            precision == "fp16",
            precision == "fp32",
        ]
        head = ModelFile.load(model).head
        assert gpu.captured["our kernel"] == bool(head and head.kernel is None)

        gpu.reset()
        segment(FRAME)
        assert gpu.calls["cuGraphLaunch"] == 1
        assert set(gpu.events) == {"host copy", "device copy", "wait"}
        assert gpu.events["host copy"] == 2
    gc.collect()
    assert nodes_on_the_cpu(tmp_path.iterdir()) == set()


@pytest.mark.parametrize("name", ["unet", "deeplabv3"])
def test_memory_stays_flat_without_a_cuda_graph(gpu, name, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "FRAMES_BEFORE_CAPTURE", math.inf)
    with opened(gpu, named(name), "fp16") as segment:

        def memory_after(count):
            for number in range(count):
                segment(FRAME[: 32 + 32 * (number // 20 % 3), :32])
            return gpu.bytes_in_use(pinned=False), gpu.bytes_in_use(pinned=True)

        assert memory_after(70) == memory_after(130)


def test_a_one_shape_session_takes_no_more_memory_than_its_first_run(gpu, monkeypatch):
    before, enqueue, in_use = gpu.bytes_in_use(pinned=False), cuda.Session.enqueue, []

    def measured(session, *tensors):
        enqueue(session, *tensors)
        in_use.append(gpu.bytes_in_use(pinned=False))

    monkeypatch.setattr(cuda.Session, "enqueue", measured)
    with opened(gpu, named("fcn8s-resnet18"), "fp16") as segment:
        segment.warm_up((1080, 1920))
    first, second, captured = in_use[-3:]
    assert gpu.calls["cuGraphInstantiateWithFlags"] == 1
    assert first == second == captured
    assert gpu.bytes_in_use(pinned=False) == before


@pytest.mark.parametrize("closed", [True, False])
def test_another_device_gets_no_context(gpu, tiny, closed):
    def work():
        segment = Segmenter(tiny, "cuda", device=1)
        results = segment.batch([FRAME] * 5)
        if closed:
            segment.close()
        del segment
        gc.collect()
        assert results[0].device_mask.__dlpack_device__()[1] == 1
        return list(gpu.stack)

    with ThreadPoolExecutor(1) as fresh_thread:
        assert fresh_thread.submit(work).result() == []
    assert gpu.contexts == {1}


@pytest.mark.parametrize("check", [*CHECKS, frames_on_the_gpu])
def test_the_contract(tiny, check):
    with open_engine(tiny, "cuda", EngineOptions()) as engine:
        check(engine)


def test_a_missing_cudnn_is_a_fault_of_the_set_up(tiny, monkeypatch):
    monkeypatch.setattr(cuda, "CUDNN", "libcudnn-is-missing.so.9")
    with pytest.raises(SetupError, match=r"pip install nvidia-cudnn-cu1\d"):
        Segmenter(tiny, "cuda")
    monkeypatch.setenv("FCNKIT_TENSORRT", "tensorrt")  # which is not installed
    assert Segmenter(tiny).engine in ("openvino", "cpu")


def test_a_cudnn_that_cannot_run_is_a_fault_of_the_set_up(gpu, tiny):
    gpu.failures["cudnnBackendExecute"] = 5000
    with pytest.raises(SetupError, match="fcnkit doctor"):
        Segmenter(tiny, "cuda")


def test_a_cudnn_that_another_package_overwrote(gpu, tiny, monkeypatch):
    assert ctypes.CDLL(cuda.CUDNN).cudnnGetCudartVersion() == 1000 * gpu.cuda_major
    monkeypatch.setattr(cuda, "_is_installed", lambda package: True)
    Segmenter(tiny, "cuda").close()
    monkeypatch.setattr(gpu, "cudnn_cuda_major", 25 - gpu.cuda_major)
    with pytest.raises(SetupError, match="has overwritten it"):
        Segmenter(tiny, "cuda")
