"""Shrinking an image, and a mask of any size from coarse scores, against plain definitions."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional

from fcnkit import ModelSpec, Segmenter
from fcnkit.core.images.arrays import pad, resize_and_pad, resize_image
from fcnkit.core.images.resize import PILLOW_FILTERS
from fcnkit.core.sizes import Size
from fcnkit.core.spec import RESAMPLING_FILTERS
from fcnkit.runtime.score_mask import mask_from_scores
from fcnkit.workflows.tiny_model import noise
from tests.helpers import CLASSES, edited, resized_agreement

SIZES = st.builds(Size, st.integers(1, 150), st.integers(1, 150))
FILTERS = st.sampled_from([None, *RESAMPLING_FILTERS])


def as_planes(image):
    return torch.tensor(image).permute(2, 0, 1)[None].float()


@pytest.mark.parametrize("ratio", [2, 3, 5, 17])
def test_a_whole_ratio_gives_the_mean_of_each_box(ratio):
    image = noise((7 * ratio, 9 * ratio), 0)
    error = as_planes(resize_image(image, Size(7, 9))) - functional.avg_pool2d(
        as_planes(image), ratio
    )
    assert error.abs().max() <= 0.5


@given(st.integers(20, 200), st.integers(5, 200))
def test_no_thin_line_is_lost(old, new):
    lines = np.eye(old, dtype=np.uint8)[..., None].repeat(3, axis=2) * 255
    assert resize_image(lines, Size(new, old)).max(axis=0).all()
    assert resize_image(lines, Size(old, new)).max(axis=1).all()


@given(SIZES, SIZES)
def test_linear_is_plain_bilinear_interpolation(old, new):
    """Its places are rounded to a 16th of a pixel, in each direction."""
    image = noise(old, 0) // 8
    expected = functional.interpolate(as_planes(image), new, mode="bilinear")
    assert (as_planes(resize_image(image, new, "linear")) - expected).abs().max() <= 2.5


@pytest.mark.parametrize("resample", PILLOW_FILTERS)
def test_a_model_keeps_the_filter_that_its_spec_names(tiny, tmp_path, resample):
    image = noise((150, 300), 0)
    theirs = np.asarray(Image.fromarray(image).resize((128, 64), PILLOW_FILTERS[resample]))
    assert np.array_equal(resize_image(image, Size(64, 128), resample), theirs)
    model = edited(tiny, tmp_path / "m.onnx", max_side=128, resample=resample)
    mask = Segmenter(model, "cpu")(image).mask
    assert resized_agreement(mask, theirs, Size(64, 128)) > 0.999
    assert resized_agreement(mask, image, Size(64, 128)) < 0.97


@given(SIZES, SIZES, FILTERS)
def test_one_pass_shrinks_pads_and_swaps(old, new, resample):
    image, spec = noise(old, 0), ModelSpec(CLASSES, resample=resample)
    expected = pad(resize_image(image, new, resample)[None], spec.padding)
    assert np.array_equal(resize_and_pad(image[..., ::-1].copy(), new, spec, bgr=True), expected)


@given(SIZES, SIZES, st.sampled_from([1, 2, 8, 32]), st.sampled_from([2, 5, 40]))
@example(Size(40, 70), Size(40, 70), 1, 5)
@example(Size(150, 1000), Size(300, 700), 1, 2)  # in several bands
def test_a_mask_of_any_size_is_the_argmax_of_the_interpolated_scores(run, size, stride, classes):
    torch.manual_seed(0)
    padded = run.padded()
    scores = torch.randn(1, classes, padded.height // stride, padded.width // stride)
    down, across = (
        (2 * torch.arange(new).double() + 1) / new * old / whole - 1
        for new, old, whole in zip(size, run, padded, strict=True)
    )
    grid = torch.stack(torch.meshgrid(across, down, indexing="xy"), dim=2)[None]
    full = functional.grid_sample(scores.double(), grid, "bilinear", "border", False)[0]
    mask = mask_from_scores(scores[0].numpy(), stride, run, size)
    assert (full.amax(0) - full.gather(0, torch.tensor(mask)[None].long())).max() < 1e-4
