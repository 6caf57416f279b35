"""The hot path's bookkeeping, on a simulated device."""

import multiprocessing

import numpy as np
import pytest

from checks.simulated_gpu.driver import OUT_OF_MEMORY
from checks.simulated_gpu.network import SimulatedEngine
from fcnkit import CheckFailedError, InputError, Segmenter, SetupError
from fcnkit.measure.verification import compare
from fcnkit.runtime import resize_or_tile
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.engines.gpu import cuda_graphs
from fcnkit.runtime.engines.gpu.device import Gpu, Stream
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.engine_checks import expect_right
from fcnkit.workflows.tiny_model import noise
from tests.helpers import change_constant, edited, nodes


@pytest.fixture
def open_simulated(simulated_cuda):
    return lambda path: SimulatedEngine(ModelFile.load(path), Gpu(0))


@pytest.fixture
def engine(open_simulated, tiny):
    return open_simulated(tiny)


class InterfaceOnly:
    """A frame from a library that has CUDA's array interface and no DLPack."""

    def __init__(self, array):
        self._array = array
        self.__cuda_array_interface__ = {**array.__array_interface__, "stream": None}


@pytest.mark.parametrize("max_side", [None, 40])
def test_a_steady_frame_is_one_launch_and_no_allocation(
    engine, simulated_cuda, max_side, monkeypatch
):
    monkeypatch.delattr(resize_or_tile, "resize_image")  # nothing is resized on the host
    monkeypatch.delattr(resize_or_tile, "_ResizedRun")
    segment, frame = Segmenter(engine, max_side=max_side), noise((50, 70), 0)
    for round_number in range(10):
        simulated_cuda.reset()
        result = segment(frame, channels=("rgb", "bgr")[round_number % 2])
    assert result.mask.shape == (50, 70)
    assert simulated_cuda.calls["cuGraphLaunch"] == 1
    assert not simulated_cuda.events["allocation"]


def test_graphs_are_bounded_do_not_thrash_and_follow_a_new_size(engine, simulated_cuda):
    segment = Segmenter(engine)
    for rows in list(range(1, 8)) * 10:
        segment(noise((32 * rows, 32), 0))
    assert simulated_cuda.calls["cuGraphInstantiateWithFlags"] == cuda_graphs.MAX_GRAPHS
    for _ in range(cuda_graphs.IDLE_FRAMES_BEFORE_EVICTION + 1):
        segment(noise((32, 64), 0))
    shapes = [each.output.shape for each in engine.pipeline.launcher.graphs]
    assert (len(shapes), shapes[-1]) == (cuda_graphs.MAX_GRAPHS, (1, 32, 64))


def test_close_frees_everything_while_results_live(open_simulated, tiny, simulated_cuda):
    before, engine = set(simulated_cuda.live), open_simulated(tiny)
    frames = [noise((40, 40), seed) for seed in range(5)]
    results = list(Segmenter(engine).stream(frames))
    engine.close()
    assert set(simulated_cuda.live) <= before
    expect_right(engine, frames, results)


def test_a_crop_of_a_device_frame_is_taken_and_odd_layouts_are_refused(engine, simulated_cuda):
    segment, frame = Segmenter(engine), simulated_cuda.adopt(noise((90, 120), 0))
    expect_right(engine, [frame[5:60, 7:90]], [segment(InterfaceOnly(frame[5:60, 7:90]))])
    for bad, rule in ((frame[..., ::-1], "packed"), (frame[..., 0], "HxWx3"), (frame / 2, "uint8")):
        with pytest.raises(InputError, match=rule):
            segment(InterfaceOnly(bad))
    with pytest.raises(InputError, match="device=1"):
        segment(InterfaceOnly(simulated_cuda.adopt(frame.copy(), device=1)))


def test_a_live_stream_copies_a_device_frame_before_the_source_reuses_it(engine, simulated_cuda):
    frames, buffer = [noise((40, 50), seed) for seed in range(4)], noise((40, 50), 0)

    def camera():
        for frame in (*frames, None):
            buffer[:] = 0 if frame is None else frame
            if frame is not None:
                yield InterfaceOnly(simulated_cuda.adopt(buffer))

    results = list(Segmenter(engine).stream(camera(), drop_stale=True))
    expect_right(engine, [frames[each.index] for each in results], results)


def test_device_masks_come_from_a_pool_and_wait_for_their_readers(engine, simulated_cuda):
    segment, frames = Segmenter(engine), [noise((40, 50), seed) for seed in range(2)]
    expected, copies = [segment(frame).mask for frame in frames], []
    with engine.gpu.selected():
        reader = Stream(engine.gpu)  # the caller's own, which runs late
        for number in range(80):
            if number == 40:
                simulated_cuda.reset()
            copies.append(np.empty((40, 50), np.uint8))
            mask = segment(frames[number % 3 % 2]).device_mask
            reader.copy(copies[-1].ctypes.data, mask.address, copies[-1].size)
        reader.wait()
    assert all(np.array_equal(each, expected[n % 3 % 2]) for n, each in enumerate(copies))
    assert not {"allocation", "free", "new stream"} & set(simulated_cuda.events)
    assert simulated_cuda.calls["cuCtxSynchronize"] <= 3


def test_scores_that_overflow_are_an_error(open_simulated, tiny, tmp_path):
    def overflow(graph):
        change_constant(graph, nodes(graph, "Conv")[0].input[1], lambda weight: weight * np.inf)

    with pytest.raises(CheckFailedError, match="not finite"):
        Segmenter(open_simulated(edited(tiny, tmp_path / "m.onnx", overflow)))(noise((40, 40), 0))


def test_a_device_frame_on_the_cpu_engine_is_refused(tiny):
    with pytest.raises(InputError, match="on a GPU"):
        Segmenter(tiny, "cpu")(InterfaceOnly(noise((8, 8), 0)))


def test_a_raw_model_gives_its_scores(open_simulated, exported_raw):
    reference = CpuEngine(ModelFile.load(exported_raw)).scores
    (parity,) = compare([open_simulated(exported_raw)], reference, [noise((50, 70), 0)[None]] * 3)
    assert (parity.score_error, parity.pixel_agreement) == (0, 1)


def test_a_failed_call_is_an_error_that_names_it(engine, simulated_cuda):
    simulated_cuda.failures["cuMemAlloc"] = OUT_OF_MEMORY
    with pytest.raises(SetupError, match=r"cuMemAlloc.*smaller image"):
        Segmenter(engine)(noise((8, 8), 0))
    simulated_cuda.reset()
    assert np.ptp(Segmenter(engine)(noise((64, 64), 0)).mask) > 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork_a_gpu_is_refused_and_left_alone(engine, simulated_cuda):
    segment, image = Segmenter(engine), noise((40, 40), 0)
    expected = segment(image).mask

    def child():
        simulated_cuda.reset()
        for use in (lambda: segment(image), lambda: Gpu(0)):
            with pytest.raises(SetupError, match=r"forked.*spawn"):
                use()
        segment.close()
        assert not simulated_cuda.calls

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert np.array_equal(segment(image).mask, expected)


def test_no_gpu_and_a_wrong_device_number(simulated_cuda):
    with pytest.raises(InputError, match="GPUs are 0 to 1"):
        Gpu(2)
    assert (Gpu(1).name, Gpu(1).capability, simulated_cuda.contexts) == (
        "Simulated GPU",
        "8.6",
        set(),
    )
    simulated_cuda.failures["cuInit"] = 100
    with pytest.raises(SetupError, match=r"NO_DEVICE.*nvidia-smi"):
        Gpu(0)


def test_a_graph_that_cannot_be_made_costs_only_speed(engine, simulated_cuda, caplog):
    simulated_cuda.failures["cuGraphInstantiateWithFlags"] = OUT_OF_MEMORY
    frames = [noise((40, 40), seed) for seed in range(6)]
    expect_right(engine, frames, map(Segmenter(engine), frames))
    assert caplog.text.count("without a CUDA graph") == 1
