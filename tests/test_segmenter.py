import logging

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fcnkit import CheckFailedError, InputError, Segmenter
from fcnkit.core.sizes import Size
from fcnkit.runtime.enlarge import enlarge_mask
from fcnkit.workflows.tiny_model import noise
from tests.helpers import change_constant, edited, nodes, resized_agreement

IMAGE = noise((50, 70), 0)


@pytest.fixture
def segment(tiny):
    return Segmenter(tiny, "cpu")


def test_every_kind_of_input_gives_the_same_mask(segment, tiny, tmp_path):
    path = tmp_path / "image.png"
    Image.fromarray(IMAGE).save(path)
    expected, opencv = segment(IMAGE).mask, Segmenter(tiny, "cpu", channels="bgr")
    for image in (path, str(path), path.read_bytes(), Image.open(path)):
        assert np.array_equal(segment(image).mask, expected)
        assert np.array_equal(opencv(image).mask, expected)
    assert np.array_equal(opencv(IMAGE[..., ::-1].copy()).mask, expected)
    grey = IMAGE[..., 0]
    assert np.array_equal(segment(grey).mask, segment(np.dstack([grey] * 3)).mask)


def test_the_result(segment, tmp_path):
    result = segment(IMAGE)
    colours = np.uint8(segment.spec.palette)[result.mask]
    assert np.array_equal(result.colorize(), colours)
    assert np.abs(result.overlay() - (colours / 2 + IMAGE / 2)).max() <= 1
    assert result.areas == {name: np.mean(result.mask == n) for n, name in enumerate("abcd")}
    assert np.array_equal(result.mask_of("c"), result.mask == 2)
    with pytest.raises(InputError, match="a, b, c, d"):
        result.mask_of("cat")
    with pytest.raises(InputError, match="--with confidence"):
        result.confidence  # noqa: B018
    result.save(tmp_path / "mask.png")
    saved = Image.open(tmp_path / "mask.png")
    assert saved.mode == "P"
    assert np.array_equal(saved, result.mask)
    with pytest.raises(InputError, match=r"end in \.png"):
        result.save(tmp_path / "mask.jpg")
    with pytest.raises(InputError, match="also an input"):
        segment(tmp_path / "mask.png").save(tmp_path / "mask.png")


def test_max_side_shrinks_and_the_mask_keeps_the_images_size(tiny, tmp_path):
    large = noise((128, 256), 0)
    stored = edited(tiny, tmp_path / "m.onnx", max_side=128)
    for shrinking in (Segmenter(tiny, "cpu", max_side=128), Segmenter(stored, "cpu")):
        assert resized_agreement(shrinking(large).mask, large, Size(64, 128)) > 0.999


@given(
    st.tuples(*[st.integers(1, 12)] * 2), st.tuples(*[st.integers(1, 70)] * 2), st.integers(0, 9)
)
def test_an_enlarged_mask_takes_the_class_with_most_bilinear_weight(old, new, seed):
    mask = np.random.default_rng(seed).integers(0, 4, old, np.uint8)
    planes = torch.tensor(mask == np.arange(4)[:, None, None]).float()
    weights = torch.nn.functional.interpolate(planes[None], new, mode="bilinear")[0].numpy()
    chosen = np.take_along_axis(weights, enlarge_mask(mask, Size(*new))[None], axis=0)
    assert (weights.max(axis=0) - chosen).max() < 1e-5


@pytest.mark.parametrize(
    ("image", "remedy"),
    [
        (IMAGE / 255, "astype"),
        (IMAGE.transpose(2, 0, 1), "transpose"),
        (np.zeros((5, 5, 4), np.uint8), r"\[\.\.\., :3\]"),
        (IMAGE[:0], "not empty"),
        (np.broadcast_to(IMAGE[:1, :1], (9000, 9000, 3)), "max_side"),
        (None, "OpenCV gives None"),
        (b"text", "not a JPEG"),
        ("absent.jpg", "does not exist"),
    ],
)
def test_a_bad_image_gets_a_remedy(segment, image, remedy):
    with pytest.raises(InputError, match=remedy):
        segment(image)


def test_auto_says_what_it_took(tiny, caplog):
    with caplog.at_level(logging.INFO, "fcnkit"):
        segment = Segmenter(tiny)
    assert f"auto took the {segment.engine} engine" in caplog.text


def test_nan_scores_are_not_background(tiny, tmp_path):
    def spoil(graph):
        change_constant(graph, nodes(graph, "Conv")[0].input[1], lambda weight: weight * np.nan)

    with pytest.raises(CheckFailedError, match="not finite"):
        Segmenter(edited(tiny, tmp_path / "nan.onnx", spoil), "cpu")(IMAGE)
