"""Regions, against SciPy and OpenCV; specks; and overlays that spare the background."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from scipy import ndimage

from fcnkit import InputError, ModelSpec, Segmentation
from fcnkit.core.voc import VOID
from fcnkit.runtime.engines.base import FinishedRun
from fcnkit.runtime.regions.specks import without_specks
from fcnkit.workflows.tiny_model import noise
from tests.helpers import real_data

NAMES = ("background", *(f"class{label}" for label in range(1, 21)))
MASKS = arrays(
    np.uint8,
    array_shapes(min_dims=2, max_dims=2, max_side=12),
    elements=st.sampled_from([0, 1, 1, 2, VOID]),
    fill=st.nothing(),
)


def result_of(mask, names=NAMES):
    mask = np.array(mask, np.uint8)
    return Segmentation(FinishedRun(mask[None], noise(mask.shape, 0)[None]), ModelSpec(names))


def inside(ring, shape):
    """The pixels that have an odd number of a ring's upright sides on their left."""
    crossings = np.zeros((shape[0], shape[1] + 1), int)
    for (x, y), (next_x, next_y) in zip(ring, np.roll(ring, -1, axis=0), strict=True):
        assert (x == next_x) != (y == next_y)
        crossings[min(y, next_y) : max(y, next_y), x] += 1
    return crossings.cumsum(axis=1)[:, :-1] % 2 == 1


def check_regions(mask):
    regions = result_of(mask).regions()
    assert [each.area for each in regions] == sorted((each.area for each in regions), reverse=True)
    expected = {}
    for label in set(np.unique(mask).tolist()) - {0, VOID}:
        count, numbers, stats, centroids = cv2.connectedComponentsWithStats(
            np.uint8(mask == label), connectivity=8
        )
        for number in range(1, count):
            left, top, width, height, area = stats[number]
            measures = NAMES[label], area, (left, top, left + width, top + height)
            expected[(numbers == number).tobytes()] = measures, centroids[number]
    assert len(regions) == len(expected)
    for region in regions:
        filled = inside(region.polygon, mask.shape)
        pixels = filled & ~np.any([inside(hole, mask.shape) for hole in region.holes], axis=0)
        measures, centroid = expected.pop(pixels.tobytes())
        assert (region.name, region.area, region.box) == measures
        assert region.centroid == pytest.approx(centroid, abs=1e-9)
        assert np.array_equal(filled, ndimage.binary_fill_holes(pixels))
        assert len(region.holes) == ndimage.label(filled & ~pixels)[1]


@given(MASKS)
def test_regions_are_those_of_other_libraries(mask):
    check_regions(mask)


def test_regions_of_real_masks():
    for path in sorted(real_data("voc-subset/SegmentationClass").iterdir())[:8]:
        check_regions(np.array(Image.open(path)))


def test_choosing_regions():
    result = result_of([[1, 1, 0, 2], [0, 0, 0, 0], [1, 0, 2, 2], [0, 0, 2, 0]])
    assert [each.area for each in result.regions()] == [3, 2, 1, 1]
    assert [each.area for each in result.regions("class1", min_area=2)] == [2]
    assert [each.area for each in result.regions("background")] == [8, 1]
    assert result.regions("class3") == []
    assert result.regions("class1")[0].polygon.tolist() == [[0, 0], [2, 0], [2, 1], [0, 1]]
    with pytest.raises(InputError, match="one of background"):
        result.regions("car")
    with pytest.raises(InputError, match="min_area"):
        result.regions(min_area=-1)


@pytest.mark.parametrize(
    ("names", "found"),
    [(("sky", "road"), 2), (("road", "_Background_"), 1), (("unlabeled", "road"), 1)],
)
def test_the_background_is_known_by_its_name(names, found):
    result = result_of([[0, 1, VOID]], names)
    assert len(result.regions()) == found
    assert (result.overlay() != result.overlay(opacity=0)).any(axis=2).sum() == found
    assert list(result.areas.values()) == [0.5, 0.5]


@given(MASKS, st.integers(0, 9))
def test_only_specks_change_and_none_is_left(mask, min_area):
    clean = without_specks(mask, min_area)
    assert np.array_equal(clean == VOID, mask == VOID)
    islands = ndimage.label(mask != VOID, np.ones((3, 3)))[0]
    for label in (0, 1, 2):
        before, after = (ndimage.label(each == label, np.ones((3, 3)))[0] for each in (mask, clean))
        is_large = (before > 0) & (np.bincount(before.ravel())[before] >= min_area)
        assert (clean[is_large] == label).all()
        is_left = (after > 0) & (np.bincount(after.ravel())[after] < min_area)
        assert (np.bincount(islands.ravel())[islands[is_left]] < min_area).all()


def test_a_speck_joins_its_largest_neighbour():
    assert without_specks(np.uint8([[0, 0, 1, 2, 2, 2]]), 2).tolist() == [[0, 0, 2, 2, 2, 2]]
