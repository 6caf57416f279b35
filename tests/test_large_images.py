"""Tiles, and the second output through every path."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from checks.simulated_gpu.network import SimulatedEngine
from fcnkit import InputError, ModelSpec, Segmenter
from fcnkit.core.tiling import spans
from fcnkit.export import export
from fcnkit.models.reference import numpy_scores
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.choose import open_engine
from fcnkit.runtime.engines.gpu.device import Gpu
from fcnkit.runtime.engines.tensorrt.profile import Profile
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.tiny_model import noise
from tests.helpers import GPU_ENGINES, edited, fcnkit, skip_without

SPEC = ModelSpec(["a", "b", "c"])
IMAGE = noise((411, 530), 0)


class Pooled(nn.Module):
    def forward(self, scores):
        return scores - scores.mean(dim=(2, 3), keepdim=True)


def network(*more):
    """A pixel's scores depend on what lies up to 44 pixels away."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 3, 8, 8), nn.Conv2d(3, 3, 9, padding=4), *more
    return nn.Sequential(*layers, nn.Upsample(scale_factor=8, mode="bilinear")).eval()


@pytest.fixture(scope="module", params=["confidence", "logits"])
def model(request, tmp_path_factory):
    return export(
        network(), SPEC, tmp_path_factory.mktemp("m") / "m.onnx", extra=request.param
    ).path


@given(st.integers(1, 5000), st.integers(1, 40), st.integers(0, 8))
def test_tiles_cover_the_image_once_on_the_grid_with_their_margin(length, core, margin):
    margin, longest = 32 * margin, 32 * (core + 2 * margin)
    found = spans(length, longest, margin)
    assert [pixel for each in found for pixel in range(length)[each.kept]] == list(range(length))
    for tile, kept in found:
        assert tile.start % 32 == 0
        assert tile.stop - tile.start <= longest
        assert kept.start == 0 or kept.start - tile.start >= margin
        assert tile.stop >= length or tile.stop - kept.stop >= margin


def test_tiles_join_without_seams(model, tmp_path):
    whole, segment = Segmenter(model, "cpu")(IMAGE), Segmenter(model, "cpu", tile=224)
    assert segment.spec.margin == 64
    tiled = segment(IMAGE[..., ::-1].copy(), channels="bgr")
    assert np.array_equal(tiled.mask, whole.mask)
    assert np.allclose(tiled.confidence, whole.confidence, atol=1e-5)
    assert np.array_equal(tiled.overlay(), whole.overlay())
    narrow = Segmenter(edited(model, tmp_path / "m.onnx", margin=0), "cpu", tile=224)
    assert not np.array_equal(narrow(IMAGE).mask, whole.mask), "the test cannot fail"
    with pytest.raises(InputError, match="at least 160"):
        Segmenter(model, "cpu", tile=128)


def sizes_run(segment, monkeypatch):
    seen, start = set(), segment._engine.start
    monkeypatch.setattr(
        segment._engine,
        "start",
        lambda images, **how: seen.add(images.shape[1:3]) or start(images, **how),
    )
    assert segment(IMAGE).mask.shape == IMAGE.shape[:2]
    return max(map(max, seen))


def test_past_the_profile_or_the_limit_an_image_is_tiled(model, monkeypatch):
    segment = Segmenter(model, "cpu")
    segment._engine.limits = Profile.of(max_size=(256, 320))
    assert sizes_run(segment, monkeypatch) <= 320
    monkeypatch.setattr("fcnkit.core.tiling.WHOLE_PIXELS", 100_000)
    monkeypatch.setattr("fcnkit.core.tiling.TILE", 256)
    assert sizes_run(Segmenter(model, "cpu"), monkeypatch) <= 256


def test_a_network_with_global_pooling_is_tiled_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr("fcnkit.core.tiling.WHOLE_PIXELS", 100_000)
    monkeypatch.setattr("fcnkit.core.tiling.TILE", 256)
    pooled = export(network(Pooled()), SPEC, tmp_path / "m.onnx")
    assert pooled.spec.margin is None
    assert sizes_run(Segmenter(pooled, "cpu"), monkeypatch) == 530
    assert sizes_run(Segmenter(pooled, "cpu", tile=384), monkeypatch) <= 384


@pytest.mark.parametrize("engine", ["cpu", "simulated", *GPU_ENGINES])
def test_the_second_output_is_pytorchs_and_outlives_its_segmenter(model, engine, request):
    if engine == "simulated":
        request.getfixturevalue("simulated_cuda")
        opened = SimulatedEngine(ModelFile.load(model), Gpu(0))
    else:
        skip_without(engine)
        opened = open_engine(model, engine, EngineOptions())
    images = np.stack([noise((45, 70), seed) for seed in range(10)])
    with Segmenter(opened) as segment:
        results = segment.batch(images)
    scores = numpy_scores(network(), SPEC, images)
    expected = torch.tensor(scores).softmax(1).amax(1)
    assert np.allclose([each.confidence for each in results], expected, atol=1e-4)
    if opened.spec.extra == "logits":
        assert np.allclose([each.logits for each in results], scores, atol=1e-4)


def test_the_second_output_when_shrunk_in_fp16_and_on_tensorrt(model):
    full = Segmenter(model, "cpu")(IMAGE).confidence
    assert np.allclose(Segmenter(model, "cpu", precision="fp16")(IMAGE).confidence, full, atol=1e-2)
    assert Segmenter(model, "cpu", max_side=128)(IMAGE).confidence.shape == full.shape
    pytest.importorskip("tensorrt_rtx")
    assert "wrote" in fcnkit("build", model, "--engine", "trt", "--precision", "fp16").out
