"""The hot path's bookkeeping, on a simulated device."""

import numpy as np
import pytest

from fcnkit import InputError, Segmenter, SetupError
from fcnkit.measure.verification import compare
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.engines.gpu import launcher
from fcnkit.runtime.engines.gpu.device import Gpu
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.engine_checks import expect_right
from fcnkit.workflows.tiny_model import noise


@pytest.fixture
def open_simulated(simulated_cuda):
    from tests.simulated_gpu import SimulatedEngine

    return lambda path: SimulatedEngine(ModelFile.load(path), Gpu(0))


@pytest.fixture
def engine(open_simulated, tiny):
    return open_simulated(tiny)


class InterfaceOnly:
    """A frame from a library that has CUDA's array interface and no DLPack."""

    def __init__(self, array):
        self._array = array
        self.__cuda_array_interface__ = {**array.__array_interface__, "stream": None}


def test_a_steady_frame_is_one_launch_and_no_allocation(engine, simulated_cuda):
    segment, frame = Segmenter(engine), noise((50, 70), 0)
    for round_number in range(10):
        simulated_cuda.calls.clear()
        result = segment(frame, channels=("rgb", "bgr")[round_number % 2])
    assert result.mask.shape == (50, 70)
    assert simulated_cuda.calls["cudaGraphLaunch"] == 1
    assert not simulated_cuda.calls["cudaMalloc"] + simulated_cuda.calls["cudaHostAlloc"]


def test_graphs_are_bounded_do_not_thrash_and_follow_a_new_size(engine, simulated_cuda):
    segment = Segmenter(engine)
    for rows in list(range(1, 8)) * 10:
        segment(noise((32 * rows, 32), 0))
    assert simulated_cuda.calls["cudaGraphInstantiate"] == launcher.MAX_GRAPHS
    for _ in range(launcher.IDLE_FRAMES_BEFORE_EVICTION + 1):
        segment(noise((32, 64), 0))
    shapes = [each.output for each in engine.pipeline.launcher.graphs]
    assert (len(shapes), shapes[-1]) == (launcher.MAX_GRAPHS, (1, 32, 64))


def test_close_frees_everything_while_results_live(engine, simulated_cuda):
    frames = [noise((40, 40), seed) for seed in range(5)]
    results = list(Segmenter(engine).stream(frames))
    engine.close()
    assert simulated_cuda.live == {}
    expect_right(engine, frames, results)


def test_a_crop_of_a_device_frame_is_taken_and_odd_layouts_are_refused(engine):
    segment, frame = Segmenter(engine), noise((90, 120), 0)
    expect_right(engine, [frame[5:60, 7:90]], [segment(InterfaceOnly(frame[5:60, 7:90]))])
    for bad, rule in ((frame[..., ::-1], "packed"), (frame[..., 0], "HxWx3"), (frame / 2, "uint8")):
        with pytest.raises(InputError, match=rule):
            segment(InterfaceOnly(bad))


def test_a_device_frame_on_the_cpu_engine_is_refused(tiny):
    with pytest.raises(InputError, match="on a GPU"):
        Segmenter(tiny, "cpu")(InterfaceOnly(noise((8, 8), 0)))


def test_a_raw_model_gives_its_scores(open_simulated, exported_raw):
    reference = CpuEngine(ModelFile.load(exported_raw)).scores
    (parity,) = compare([open_simulated(exported_raw)], reference, [noise((50, 70), 0)[None]] * 3)
    assert (parity.score_error, parity.pixel_agreement) == (0, 1)


def test_a_failed_call_is_an_error_that_names_it(engine, simulated_cuda):
    failure = simulated_cuda.cudaError_t.cudaErrorMemoryAllocation
    simulated_cuda.cudaMalloc = lambda size: (failure, None)
    simulated_cuda.cudaGetLastError = lambda: (failure,)
    with pytest.raises(SetupError, match=r"cudaMalloc.*smaller image"):
        Segmenter(engine)(noise((8, 8), 0))
    del simulated_cuda.cudaMalloc
    assert np.ptp(Segmenter(engine)(noise((64, 64), 0)).mask) > 0


def test_an_old_driver_and_a_wrong_device_number(simulated_cuda):
    with pytest.raises(InputError, match="GPUs are 0 to 0"):
        Gpu(1)
    errors = simulated_cuda.cudaError_t
    simulated_cuda.cudaDriverGetVersion = lambda: (errors.cudaSuccess, 12060)
    simulated_cuda.cudaGetDeviceCount = lambda: (errors.cudaErrorInsufficientDriver, None)
    with pytest.raises(SetupError, match=r"CUDA 12\.6.*cuda-bindings<13"):
        Gpu(0)


def test_a_graph_that_cannot_be_made_costs_only_speed(engine, simulated_cuda, caplog):
    failure = simulated_cuda.cudaError_t.cudaErrorMemoryAllocation
    simulated_cuda.cudaGraphInstantiate = lambda graph, flags: (failure, None)
    simulated_cuda.cudaGetLastError = lambda: (failure,)
    frames = [noise((40, 40), seed) for seed in range(6)]
    expect_right(engine, frames, map(Segmenter(engine), frames))
    assert caplog.text.count("without a CUDA graph") == 1
