"""The PTX that fcnkit ships, launched as on a device and run on the CPU, against its references."""

import hashlib
import re
from importlib import resources

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from checks.simulated_gpu.network import SimulatedEngine
from fcnkit import Segmenter
from fcnkit.core.images.arrays import pad, resize_image
from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import Size
from fcnkit.measure.verification import answer_from, compare
from fcnkit.models import Checkpoint
from fcnkit.models.reference import numpy_scores
from fcnkit.runtime.engines.gpu.device import Gpu, Stream
from fcnkit.runtime.engines.gpu.kernels import RESAMPLING, Kernels
from fcnkit.runtime.enlarge import enlarge_mask
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.parity import GATES
from fcnkit.runtime.score_mask import mask_from_scores
from tests.helpers import real_data

SIZES = st.builds(Size, st.integers(1, 150), st.integers(1, 150))
shares_its_fixture = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def launch(simulated_cuda):
    """Runs `call(kernels, stream, target, source)` from one array into a new one."""
    gpu = Gpu(0)
    with gpu.selected():
        kernels, stream = Kernels(gpu), Stream(gpu)

    def run(call, source, shape):
        arrays = np.full(shape, 0xEE, np.uint8), np.ascontiguousarray(source)
        addresses = [simulated_cuda.adopt(each).ctypes.data for each in arrays]
        with gpu.selected():
            call(kernels, stream, *addresses)
            stream.wait()
        for address in addresses:
            del simulated_cuda.live[address]
        return arrays[0]

    return run


def head(launch, scores, stride):
    shape = (len(scores), *(stride * side for side in scores.shape[2:]))
    return launch(lambda own, *ends: own.head(*ends, scores.shape, stride), scores, shape)


def photos(count):
    return [read_image(each) for each in sorted(real_data("voc-unlabelled").iterdir())[:count]]


def test_the_ptx_is_of_this_source_and_jetpack_6_loads_it():
    folder = resources.files("fcnkit.runtime.engines.gpu")
    source, ptx = (
        folder.joinpath(name).read_text() for name in ("kernel_source.py", "kernels.ptx")
    )
    assert hashlib.sha256(source.encode()).hexdigest() in ptx, "run `make kernels`"
    assert tuple(map(int, re.search(r"\.version (\d+)\.(\d+)", ptx).groups())) <= (8, 5)
    assert ".f64" not in ptx


@pytest.mark.parametrize("classes", [2, 21, 150])
@pytest.mark.parametrize("stride", [2, 4, 8, 16, 32])
def test_the_head_gives_pytorchs_masks_on_photos(launch, stride, classes):
    torch.manual_seed(0)
    batch = pad(np.stack([photo[:101, :150] for photo in photos(3)]), (9, 9, 9))
    inputs = torch.tensor(batch).permute(0, 3, 1, 2) / 64 - 2
    scores = torch.nn.Conv2d(3, classes, stride, stride, bias=False)(inputs).detach()
    answer = answer_from(interpolate(scores, scale_factor=stride, mode="bilinear").numpy())
    differs = head(launch, scores.numpy(), stride) != answer.masks
    assert len(np.unique(answer.masks)) > 1
    assert answer.leads[differs].max(initial=0) < GATES["fp32"].rounding / 50


def test_a_tie_goes_to_the_first_class_and_overflow_to_void(launch):
    scores = np.zeros((1, 4, 4, 12), np.float32)
    scores[:, 1:3] = 1
    scores[0, 3, :, 4], scores[0, 0, :, 8] = np.nan, np.inf
    cells = head(launch, scores, 8)[0, :, 4::8]  # each starts at one column of scores
    assert (cells == [1, 1, 1, 255, 255, 1, 1, 255, 255, 1, 1, 1]).all()


@given(SIZES, SIZES, st.sampled_from(RESAMPLING))
@shares_its_fixture
def test_resizing_is_the_hosts(launch, old, new, resample):
    frame = np.random.default_rng(0).integers(0, 256, (old.height, old.width + 3, 3), np.uint8)

    def call(own, stream, target, source):
        own.resize_and_pad(
            stream, target, new, source, old, frame.strides[0], (200, 9, 130), resample
        )

    expected = pad(resize_image(frame[:, :-3], new, resample)[None], (200, 9, 130))
    error = np.abs(launch(call, frame, expected.shape) - expected.astype(int)).max()
    assert error <= (1 if resample == "bilinear" else 0)


@given(SIZES, SIZES)
@shares_its_fixture
def test_enlarging_is_the_hosts(launch, old, new):
    labels = np.random.default_rng(0).integers(0, 3, old.padded(), np.uint8)
    found = launch(lambda own, on, to, of: own.enlarge(on, to, new, of, old), labels, new)
    expected = enlarge_mask(labels[: old.height, : old.width], new)
    assert np.mean(found == expected) >= 0.995


@pytest.mark.parametrize("stride", [2, 8, 32])
@pytest.mark.parametrize("new", [Size(270, 480), Size(50, 201)])
def test_enlarging_by_the_scores_is_the_hosts(launch, stride, new):
    old, shape = Size(72, 100), (1, 5, 96 // stride, 128 // stride)
    scores = interpolate(torch.randn(1, 5, 6, 8), shape[2:], mode="bilinear").numpy()
    outputs = np.concatenate([head(launch, scores, stride).ravel(), scores.ravel().view(np.uint8)])
    found = launch(lambda own, on, to, of: own.enlarge(on, to, new, of, old, shape), outputs, new)
    assert np.mean(found == mask_from_scores(scores[0], stride, old, new)) >= 0.999


def test_a_network_with_the_fused_head_gives_pytorchs_masks(simulated_cuda, exported, checkpoint):
    engine, loaded = SimulatedEngine(ModelFile.load(exported), Gpu(0)), Checkpoint.load(checkpoint)
    batches = [photos(1)[0][None], np.stack([photo[:77, :131] for photo in photos(3)])]
    (parity,) = compare(
        [engine], lambda each: numpy_scores(loaded.model, loaded.spec, each), batches
    )
    assert (engine.head_stride, parity.faults) == (8, [])


def test_a_shrunk_camera_frame_agrees_with_the_cpu_engine(simulated_cuda, exported):
    frame = resize_image(photos(1)[0], Size(1080, 1920))
    engine = SimulatedEngine(ModelFile.load(exported), Gpu(0))
    on_gpu, on_cpu = (Segmenter(each, "cpu", max_side=512)(frame) for each in (engine, exported))
    assert np.mean(on_gpu.mask == on_cpu.mask) >= 0.995
    assert max(on_cpu.areas.values()) < 0.95
