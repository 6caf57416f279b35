"""One contract, over every engine."""

import numpy as np
import pytest

from checks.simulated_gpu.network import SimulatedEngine
from fcnkit import InputError, Segmenter
from fcnkit.core.errors import CheckFailedError
from fcnkit.measure.verification import compare
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.choose import open_engine
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.engines.gpu.device import Gpu
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.engine_checks import CHECKS, GPU_CHECKS, any_size
from fcnkit.workflows.tiny_model import noise, tiny_scores
from tests.helpers import CPU_ENGINES, GPU_ENGINES, change_constant, edited, nodes, skip_without


@pytest.fixture(params=[*CPU_ENGINES, "simulated", *GPU_ENGINES])
def engine(request, tiny):
    if request.param == "simulated":
        request.getfixturevalue("simulated_cuda")
        opened = SimulatedEngine(ModelFile.load(tiny), Gpu(0))
    else:
        skip_without(request.param)
        opened = open_engine(tiny, request.param, EngineOptions(threads=2))
    with opened:
        yield opened


@pytest.mark.parametrize("check", CHECKS)
def test_contract(engine, check):
    check(engine)


@pytest.mark.parametrize("check", GPU_CHECKS)
@pytest.mark.parametrize("engine", ["simulated", *GPU_ENGINES], indirect=True)
def test_gpu_contract(engine, check, monkeypatch):
    if engine.name == "simulated":
        monkeypatch.setattr("fcnkit.workflows.engine_checks.SOAK_FRAMES", 300)
        monkeypatch.setattr("fcnkit.runtime.engines.gpu.cuda_graphs.IDLE_FRAMES_BEFORE_EVICTION", 8)
    check(engine)


def test_a_mask_made_on_the_host_has_no_device_mask(tiny):
    with pytest.raises(InputError, match="no device_mask"):
        Segmenter(tiny, "cpu")(noise((8, 8), 0)).device_mask  # noqa: B018


def test_the_contract_can_fail(tiny, tmp_path):
    def swap_channels(graph):
        change_constant(graph, nodes(graph, "Conv")[0].input[1], lambda weight: weight[:, ::-1])

    with pytest.raises(CheckFailedError, match="pixels differ"):
        any_size(CpuEngine(ModelFile.load(edited(tiny, tmp_path / "bad.onnx", swap_channels))))


def test_a_batch_gives_each_image_its_own_mask(engine):
    batch = np.stack([noise((45, 70), seed) for seed in range(3)])
    assert compare([engine], tiny_scores, [batch])[0].faults == []


def test_sliced_flipped_and_read_only_arrays(engine):
    segment, view = Segmenter(engine), noise((100, 140), 0)[90:3:-2, ::3]
    view.flags.writeable = False
    assert np.array_equal(segment(view).mask, segment(view.copy()).mask)


def test_the_caller_owns_the_mask(engine):
    segment, image = Segmenter(engine), noise((64, 64), 0)
    first = segment(image).mask
    expected = first.copy()
    first[:] = 9
    assert first.flags.c_contiguous
    assert np.array_equal(segment(image).mask, expected)


def test_a_bad_frame_ends_a_stream_after_the_good_ones(engine):
    seen = []
    with pytest.raises(InputError, match="NoneType"):
        seen.extend(Segmenter(engine).stream([noise((40, 40), 0)] * 4 + [None]))
    assert [result.index for result in seen] == [0, 1, 2, 3]


def test_abandoned_streams_leave_the_engine_usable(engine):
    segment, image = Segmenter(engine), noise((40, 40), 0)
    streams = [segment.stream([image] * 9) for _ in range(6)]
    masks = [next(stream).mask for stream in streams]
    assert all(np.array_equal(mask, segment(image).mask) for mask in masks)


def test_a_closed_engine_says_so(engine):
    engine.close()
    with pytest.raises(InputError, match="closed"):
        Segmenter(engine)(noise((8, 8), 0))
