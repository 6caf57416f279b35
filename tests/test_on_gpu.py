"""What only a real GPU can show. `make gpu-check` runs these."""

from functools import partial

import numpy as np
import pytest
import torch

from checks.gpu_dry_run.models import IMPORTED, untrained
from fcnkit import Segmenter
from fcnkit.core.sizes import Size
from fcnkit.data.finding import photographs
from fcnkit.data.shapes import draw_shapes
from fcnkit.export.convert import Converter
from fcnkit.importers.module import ModuleSource
from fcnkit.measure.verification import CASES, MEDIUM, Case, compare, mosaics
from fcnkit.models import Checkpoint
from fcnkit.models.catalogue import ARCHITECTURES
from fcnkit.models.reference import numpy_scores
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.choose import open_engine
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.fp16.convert import at_precision, rounded_like_a_gpu
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.engine_checks import expect_right
from fcnkit.workflows.tiny_model import noise
from tests.helpers import fcnkit, lively_checkpoint, skip_without

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["trt", "cuda"])
def name(request):
    skip_without(request.param)
    return request.param


@pytest.fixture
def engine(name, tiny):
    with open_engine(tiny, name, EngineOptions()) as opened:
        yield opened


def skip_without_cuda_in_torch():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=str)
def test_parity(name, architecture):
    checkpoint = lively_checkpoint(architecture)
    model = Converter(ModuleSource(checkpoint.model, checkpoint.spec)).in_float()
    engines = [open_engine(model, name, EngineOptions(precision=p)) for p in ("fp32", "fp16")]
    batches = mosaics(model.probes, [*CASES, *[MEDIUM] * 3])  # the last one is a CUDA graph
    fused = architecture.upsample == "bilinear"
    assert [bool(engine.head_stride) for engine in engines] == [fused, fused]
    reference = partial(numpy_scores, checkpoint.model, checkpoint.spec)
    assert [parity.faults for parity in compare(engines, reference, batches)] == [[], []]
    assert all(engine.pipeline.launcher.graphs for engine in engines)


@pytest.mark.parametrize("network", IMPORTED)
def test_parity_of_imported_networks(name, network):
    if network == "unet":
        pytest.importorskip("segmentation_models_pytorch")
    source = untrained(network)
    model = Converter(source).in_float()
    batches = list(mosaics(model.probes, [*CASES, *[MEDIUM] * 3]))
    # Some untrained networks magnify rounding so much that no right fp16 engine could pass.
    rounded = CpuEngine(rounded_like_a_gpu(at_precision(model, "fp16")))
    (best_possible,) = compare([rounded], source.scores, [model.probes.images, *batches[:4]])
    precisions = ("fp32",) if best_possible.faults else ("fp32", "fp16")
    engines = [open_engine(model, name, EngineOptions(precision=p)) for p in precisions]
    assert not any(parity.faults for parity in compare(engines, source.scores, batches))
    assert all(engine.pipeline.launcher.graphs for engine in engines)


def test_a_shrunk_camera_frame_agrees_with_the_cpu_engine(name, exported):
    (frames,) = mosaics(ModelFile.load(exported).probes, [Case(1, Size(1080, 1920))])
    on_gpu, on_cpu = (Segmenter(exported, each, max_side=512) for each in (name, "cpu"))
    on_gpu.warm_up((1080, 1920))
    assert np.mean(on_gpu(frames[0]).mask == on_cpu(frames[0]).mask) >= 0.995


def test_commands(name, exported, exported_raw, checkpoint):
    raw = fcnkit("verify", exported_raw, "--engine", name, "--reference", checkpoint, "--json").json
    assert raw["score_error"] is not None
    rows = fcnkit("bench", exported, "--engine", name, "--seconds", 0.1, "--json").json["results"]
    assert [row["precision"] for row in rows if row["engine"] == name] == ["fp32", "fp16"]


def test_an_engine_file_whose_profile_leaves_out_the_probes(exported, checkpoint, tmp_path):
    skip_without("trt")
    path, sizes = tmp_path / "m.engine", ["--min-size", "300x400", "--max-size", "320x480"]
    built = fcnkit("build", exported, "--engine", "trt", "-o", path, *sizes, "--max-batch", 2)
    assert "the probes pass" in built.out
    assert fcnkit("verify", path, "--reference", checkpoint, "--json").json["passed"]


def test_torch_frames_that_are_still_being_written(engine):
    skip_without_cuda_in_torch()
    frames, segment = [noise((301, 403), seed) for seed in range(12)], Segmenter(engine)
    sources, results = torch.from_numpy(np.stack(frames)).cuda(), []
    buffer, busy = torch.zeros_like(sources[0]), torch.rand(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for source in sources:
            busy @ busy  # so that the copy has not begun when the frame is handed over
            results.append(segment(buffer.copy_(source)))
    masks = [torch.from_dlpack(result.device_mask) for result in results]
    expect_right(engine, frames, results)
    expected = [result.mask for result in results]
    del results
    engine.close()
    assert all(mask.is_cuda for mask in masks)
    assert np.array_equal(torch.stack(masks).cpu(), expected)


def test_cupy_frames(engine):
    cupy = pytest.importorskip("cupy")
    frame = noise((90, 120), 0)
    crop = cupy.asarray(frame[..., ::-1].copy())[5:60, 7:90]
    interface_only = type("Frame", (), {"__cuda_array_interface__": crop.__cuda_array_interface__})
    results = [Segmenter(engine, channels="bgr")(each) for each in (crop, interface_only())]
    expect_right(engine, [frame[5:60, 7:90]] * 2, results)
    assert np.array_equal(cupy.asarray(results[0].device_mask).get(), results[0].mask)


def test_training(tmp_path):
    skip_without_cuda_in_torch()
    draw_shapes(tmp_path, {"train": 64, "val": 8}, Size(96, 128))
    arguments = ["-o", tmp_path / "m.pt", "--no-pretrained", "--crop", "96x128", "--epochs", 10]
    assert "on cuda" in fcnkit("train", tmp_path, *arguments).err
    assert fcnkit("eval", tmp_path / "m.pt", tmp_path, "--json").json["miou"] > 0.6


def test_int8_on_tensorrt(checkpoint, tmp_path):
    skip_without("trt")
    draw_shapes(tmp_path, {"train": 16}, Size(96, 128))
    loaded = Checkpoint.load(checkpoint)
    model = Converter(ModuleSource(loaded.model, loaded.spec)).in_int8(photographs(tmp_path), "trt")
    with open_engine(model, "trt", EngineOptions(check_probes=False)) as engine:
        assert engine.probe(model.probes).faults == []
