"""16-bit images against a model's range."""

import numpy as np
import pytest

from fcnkit import InputError, ModelSpec
from fcnkit.core.images.arrays import as_rgb
from fcnkit.core.images.bit_depth import choose_range, percentiles

SCENE = np.add.outer(np.linspace(0.1, 0.5, 64), np.linspace(0, 0.4, 80))
TWELVE_BITS, SIXTEEN_BITS, THERMAL = (0, 4095), (0, 65535), (28500, 31500)


def spec(value_range, **fields):
    return ModelSpec(("a", "b"), value_range=value_range, **fields)


def shot(black, white):
    """With a sensor's faults: hot pixels, a hot column, a dead pixel, and a border of no data."""
    levels = (black + SCENE * (white - black)).round().astype(np.uint16)
    levels[::7, ::9], levels[:, 10], levels[2, 2], levels[-6:] = 61000, 65535, 0, 65535
    return levels


@pytest.mark.parametrize(
    ("value_range", "camera", "cause"),
    [
        (None, (0, 255), "14-bit"),
        (None, TWELVE_BITS, "14-bit"),
        (None, (0, 16383), "14-bit"),
        (None, THERMAL, "narrow band"),
        (TWELVE_BITS, (0, 8191), "outside"),
        (TWELVE_BITS, SIXTEEN_BITS, "outside"),
        (TWELVE_BITS, (0, 255), "nearly black"),
        (SIXTEEN_BITS, TWELVE_BITS, "nearly black"),
        (THERMAL, (7000, 9000), "outside"),
        (THERMAL, (31000, 34000), "outside"),
    ],
)
def test_another_cameras_image_is_refused(value_range, camera, cause):
    with pytest.raises(InputError, match=cause):
        as_rgb(shot(*camera), spec(value_range))


@pytest.mark.parametrize("value_range", [None, TWELVE_BITS, SIXTEEN_BITS, THERMAL])
def test_the_models_own_camera_is_scaled_whatever_its_faults(value_range):
    grey = as_rgb(shot(*value_range or SIXTEEN_BITS), spec(value_range))[..., 0]
    assert np.abs(grey - 255 * SCENE)[3:7, 11:].max() <= 0.6


def test_dark_images_that_are_not_in_doubt():
    lens_cap = np.random.default_rng(0).integers(90, 110, (64, 80), np.uint16)
    assert as_rgb(lens_cap, spec(TWELVE_BITS)).max() == 7
    assert as_rgb(shot(0, 1023), spec(TWELVE_BITS))[1, 1, 0] == 7  # dusk
    assert as_rgb(shot(0, 255), spec(TWELVE_BITS, dimmest_peak=300))[1, 1, 0] == 2
    night = (SCENE * 12).astype(np.uint8)
    assert np.array_equal(as_rgb(night * np.uint16(257), spec(None))[..., 0], night)
    assert not as_rgb(np.zeros((1, 1), np.uint16), spec(THERMAL)).any()


def test_a_sensors_faults_do_not_widen_the_range():
    assert choose_range([percentiles(shot(*TWELVE_BITS))]) == TWELVE_BITS
    clean = (28500 + SCENE[:-6] * 3000).round().astype(np.uint16)
    expected = choose_range([percentiles(clean)])
    assert choose_range([percentiles(shot(*THERMAL))]) == pytest.approx(expected, abs=60)
