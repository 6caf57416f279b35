"""`uncertainty` is the same measure however a model runs, and absent where it is not known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from checks.simulated_gpu.network import SimulatedEngine
from fcnkit import InputError, ModelSpec, Segmenter
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.sizes import Size
from fcnkit.runtime.engines.base import EngineOptions, FinishedRun
from fcnkit.runtime.engines.cpu.head import cpu_head
from fcnkit.runtime.engines.gpu.device import Gpu
from fcnkit.runtime.graph.head import Head
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.uncertainty import doubt_of
from fcnkit.workflows.open_model import open_model
from fcnkit.workflows.tiny_model import noise, tiny_scores
from tests.helpers import edited, on_onnx_runtime

SPEC = ModelSpec(("background", "b", "c", "d"))


def blocks(size, seed):
    """Noise in blocks so large that the coarse scores stand for the full-size ones."""
    return noise(size, seed).repeat(96, axis=0).repeat(96, axis=1)[:-20, :-9]


def by_definition(scores):
    chances = softmax(scores, axis=0)
    return (1 - chances.max(axis=0)).mean() / ((1 - chances[0]).mean() + 0.01)


@pytest.fixture
def model(tiny, tmp_path):
    return edited(tiny, tmp_path / "model.onnx", classes=SPEC.classes, margin=32)


@pytest.mark.parametrize("options", [{}, {"tile": 128}, {"threads": 2}])
def test_it_follows_its_definition(model, options):
    images = [blocks((3, 4), seed) for seed in range(3)]
    results = Segmenter(model, "cpu", uncertainty=True, **options).batch(images)
    expected = [by_definition(tiny_scores(image[None])[0]) for image in images]
    assert [each.uncertainty for each in results] == pytest.approx(expected, rel=0.05)


def test_a_shrunk_image_has_that_of_the_size_it_ran_at(model):
    segment, image = Segmenter(model, "cpu", uncertainty=True, max_side=64), noise((96, 128), 0)
    assert segment(image).uncertainty == segment(resize_image(image, Size(48, 64))).uncertainty


@pytest.mark.parametrize("max_side", [None, 64])
def test_a_gpu_gives_the_cpus_figure(model, simulated_cuda, max_side):
    images = [noise((50, 70), seed) for seed in range(12)]  # more than there are slots
    on_gpu, on_cpu = (
        Segmenter(each, uncertainty=True, max_side=max_side).batch(images)
        for each in (SimulatedEngine(ModelFile.load(model), Gpu(0)), model)
    )
    for ours, theirs in zip(on_gpu, on_cpu, strict=True):
        assert ours.uncertainty == pytest.approx(theirs.uncertainty, rel=1e-3)
        assert np.mean(ours.mask == theirs.mask) > 0.99


def test_a_checkpoint_and_its_exports_agree(checkpoint, exported, exported_raw):
    engines = (
        open_model(path, "auto", EngineOptions()) for path in (checkpoint, exported_raw, exported)
    )
    image = blocks((2, 2), 0)
    first, raw, default = (Segmenter(each, uncertainty=True)(image).uncertainty for each in engines)
    assert raw == pytest.approx(first, rel=1e-3)
    assert default == pytest.approx(first, rel=0.15)  # it has the scores before they are blended


def test_a_learned_head_gives_its_own_scores():
    random = np.random.default_rng(0)
    kernel, bias, scores = (
        random.normal(size=shape).astype(np.float32) for shape in ((12, 48), 3, (1, 3, 5, 6))
    )
    head = cpu_head(Head("scores", 3, 4, kernel, bias), on_onnx_runtime)
    mask = head(scores[0], Size(20, 24), Size(20, 24))
    assert np.array_equal(head.samples(scores)[0].argmax(axis=0), mask[2::4, 2::4])


def test_a_second_output_serves_where_there_are_no_coarse_scores():
    scores = np.float32([0, 2, -30, -30]).reshape(1, 4, 1, 1)
    planes = {"logits": scores, "confidence": softmax(scores, axis=1)[:, 1:2]}
    for extra, plane in planes.items():
        run = FinishedRun(np.ones((1, 1, 1), np.uint8), None, plane.copy)
        found = doubt_of(run, replace(SPEC, extra=extra)).uncertainty
        assert found == pytest.approx(by_definition(scores[0]))


def test_a_surely_empty_image_is_not_uncertain():
    run = FinishedRun(None, None, scores=np.float32([10, 0, 0, 0]).reshape(1, 4, 1, 1))
    assert doubt_of(run, SPEC).uncertainty < 0.02


def test_no_figure_is_made_up(tiny, tmp_path):
    image = noise((32, 32), 0)
    unknown_head = edited(tiny, tmp_path / "a.onnx", head_input=None)
    assert Segmenter(unknown_head, "cpu", uncertainty=True)(image).uncertainty is None
    with pytest.raises(InputError, match="uncertainty=True"):
        _ = Segmenter(tiny, "cpu")(image).uncertainty
