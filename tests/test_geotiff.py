"""A GeoTIFF's mask lies on it, is void where it is, and is otherwise that of the same pixels."""

import json
import sys

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio import features, warp
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine
from scipy import ndimage

from fcnkit import Segmenter
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOID
from fcnkit.runtime.enlarge import enlarge_mask
from fcnkit.workflows.tiny_model import noise
from tests.helpers import edited, fcnkit

NAMES = ("background", "b", 'c "1"', "d")
PLACE = {"crs": "EPSG:32633", "transform": Affine(0.5, 0.1, 500_000, 0.1, -0.5, 5_000_000)}
SMOOTH = np.array(Image.fromarray(noise((9, 8), 0)).resize((300, 350), Image.Resampling.BICUBIC))
PIXELS = SMOOTH.clip(1, 255)
OUTSIDE = np.add.outer(np.arange(350), np.arange(300)) < 200
pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


@pytest.fixture
def model(tiny, tmp_path):
    return edited(tiny, tmp_path / "model.onnx", classes=NAMES, margin=32)


def write(path, pixels, mask=None, colours=None, **options):
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    count, height, width = bands.shape
    shape = {"count": count, "height": height, "width": width, "dtype": bands.dtype}
    with rasterio.open(path, "w", driver="GTiff", **shape, **PLACE | options) as file:
        file.write(bands)
        if mask is not None:
            file.write_mask(mask)
        if colours is not None:
            file.write_colormap(1, dict(enumerate(colours.tolist())))
    return path


def predicted(model, path, *options):
    done = fcnkit("predict", model, path, "-o", path.parent / "out", "--json", *options)
    (record,) = done.json["results"]
    with rasterio.open(record["mask"]) as ours, rasterio.open(path) as theirs:
        assert (ours.crs, ours.transform, ours.shape) == (
            theirs.crs,
            theirs.transform,
            theirs.shape,
        )
        assert (ours.nodata, json.loads(ours.tags()["CLASSES"])) == (VOID, list(NAMES))
        return ours.read(1), record


@pytest.mark.parametrize("options", [(), ("--tile", 128)])
@pytest.mark.parametrize("void", ["nodata", "alpha", "mask"])
def test_void_counts_in_nothing(model, tmp_path, void, options):
    pixels, path = PIXELS * ~OUTSIDE[..., None], tmp_path / "a.tif"
    pixels[200:, :, 0] = 0  # one dark band is still data
    if void == "alpha":
        write(path, np.dstack([pixels, np.uint8(255) * ~OUTSIDE]), compress="lzw", tiled=True)
    else:
        write(path, pixels, **{"nodata": 0} if void == "nodata" else {"mask": ~OUTSIDE})
    mask, record = predicted(model, path, *options)
    assert np.array_equal(mask, np.where(OUTSIDE, VOID, Segmenter(model)(pixels).mask))
    shares = {name: np.mean(mask[~OUTSIDE] == label) for label, name in enumerate(NAMES)}
    assert record["areas"] == pytest.approx({name: each for name, each in shares.items() if each})


def test_uncertainty_is_that_of_the_data_alone(model, tmp_path):
    pixels = PIXELS[:320, :288].copy()
    expected = Segmenter(model, uncertainty=True)(pixels[160:]).uncertainty
    pixels[:160] = 0
    record = predicted(model, write(tmp_path / "a.tif", pixels, nodata=0), "--tile", 128)[1]
    assert record["uncertainty"] == pytest.approx(expected, rel=1e-4)
    mask, record = predicted(model, write(tmp_path / "b.tif", pixels[:50], nodata=0))
    assert ((mask == VOID).all(), record["areas"], record["uncertainty"]) == (True, {}, None)


@pytest.mark.parametrize("options", [{"max_side": 200}, {"max_side": 290, "tile": 128}])
def test_a_shrunk_scene_keeps_its_size_and_exact_void(model, tmp_path, options):
    path = write(tmp_path / "a.tif", PIXELS, mask=~OUTSIDE)
    words = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    mask, record = predicted(model, path, *words, "--overlay")
    assert np.array_equal(mask == VOID, OUTSIDE)
    assert (
        np.abs(np.array(Image.open(record["overlay"]), int)[:80, :80] - PIXELS[:80, :80]).mean() < 3
    )
    # GDAL shrinks without the void pixels, and Segmenter with them.
    clear = ~ndimage.binary_dilation(OUTSIDE, iterations=32)
    size = Size(*PIXELS.shape[:2])
    small = Segmenter(model, **options)(resize_image(PIXELS, size.shrunk(options["max_side"])))
    assert np.mean((mask == enlarge_mask(small.mask, size))[clear]) > 0.98


def test_bands_and_depths_are_as_in_any_tiff(model, tmp_path):
    infrared, colours = np.dstack([PIXELS, PIXELS[::-1, :, 0]]), noise((256, 1), 0)[:, 0]
    ranged = edited(model, tmp_path / "ranged.onnx", value_range=(0, 4095))
    for number, (used, pixels, settings, bands) in enumerate(
        [
            (model, PIXELS[..., 0], {}, None),
            (model, PIXELS[..., 0], {"colours": colours, "photometric": "palette"}, None),
            (model, infrared, {}, (4, 1, 2)),
            (ranged, PIXELS.astype(np.int16) * 16, {"nodata": -9999, "interleave": "band"}, None),
        ]
    ):
        path = write(tmp_path / f"{number}.tif", pixels, **settings)
        mask, _ = predicted(used, path, *(["--bands", "4,1,2"] if bands else []))
        assert np.array_equal(mask, Segmenter(used, bands=bands)(path).mask)
    for pixels, cause in (
        (infrared, "--bands"),
        (PIXELS.astype(np.float32), "float32"),
        (PIXELS.astype(np.uint16) * 16, "12-bit"),
    ):
        path = write(tmp_path / "bad.tif", pixels)
        assert cause in fcnkit("predict", model, path, "-o", tmp_path / "out", status=2).err


def test_a_scene_above_pillows_limit_runs(model, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert predicted(model, write(tmp_path / "a.tif", PIXELS), "--tile", 128)[0].shape == (350, 300)


def test_a_world_file_and_control_points_are_kept(model, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.tif")
    (tmp_path / "a.tfw").write_text("2\n0\n0\n-2\n101\n199\n")
    with rasterio.open(predicted(model, tmp_path / "a.tif")[1]["mask"]) as mask:
        assert mask.transform == Affine(2, 0, 100, 0, -2, 200)
    points = [GroundControlPoint(y, x, x + 5, -y) for y, x in ((0, 0), (0, 9), (9, 0))]
    path = write(tmp_path / "b.tif", PIXELS, transform=None, gcps=points)
    with rasterio.open(predicted(model, path)[1]["mask"]) as mask:
        assert ([each.x for each in mask.gcps[0]], mask.gcps[1]) == ([5, 14, 5], PLACE["crs"])
    for path in tmp_path.glob("*.tif"):
        done = fcnkit("predict", model, path, "-o", tmp_path, "--format", "geojson", status=2)
        assert "coordinate system" in done.err


def test_min_area_leaves_no_speck_and_spares_void(model, tmp_path):
    path = write(tmp_path / "a.tif", noise((350, 300), 0), mask=~OUTSIDE)
    before, after = (predicted(model, path, "--min-area", area)[0] for area in (0, 100))
    assert np.array_equal(after == VOID, OUTSIDE)
    for label in range(4):
        old, new = (ndimage.label(each == label, np.ones((3, 3)))[0] for each in (before, after))
        old_areas, new_areas = np.bincount(old.ravel()), np.bincount(new.ravel())
        assert old_areas.min() < 100 <= new_areas.min()
        assert (after[(old > 0) & (old_areas[old] >= 100)] == label).all()


def test_geojson_gives_the_mask_again(model, tmp_path):
    path = write(tmp_path / "a.tif", PIXELS, mask=~OUTSIDE)
    mask = predicted(model, path)[0]
    fcnkit("predict", model, path, "-o", tmp_path, "--format", "geojson")
    found = json.loads((tmp_path / "a.geojson").read_text())["features"]
    shapes = [
        (
            warp.transform_geom("EPSG:4326", PLACE["crs"], each["geometry"]),
            NAMES.index(each["properties"]["name"]),
        )
        for each in found
    ]
    drawn = features.rasterize(shapes, mask.shape, transform=PLACE["transform"])
    assert np.array_equal(drawn, mask * ~OUTSIDE)
    result = Segmenter(model)(PIXELS)
    result.mask[:] = mask
    assert [each["properties"]["area"] for each in found] == [r.area for r in result.regions()]
    for each in found:
        x, y = np.subtract(ring := each["geometry"]["coordinates"][0], ring[0]).T
        assert ring[0] == pytest.approx([15, 45.15], abs=0.01)
        assert (x[:-1] * y[1:] - x[1:] * y[:-1]).sum() > 0
        on_the_ground = each["properties"]["area"] * 0.26 / 0.9996**2  # UTM's scale
        assert each["properties"]["area_m2"] == pytest.approx(on_the_ground, rel=1e-4)


def test_pre_labels_leave_void_out(model, tmp_path):
    path = write(tmp_path / "a.tif", PIXELS, mask=~OUTSIDE)
    fcnkit("predict", model, path, "-o", tmp_path / "out", "--format", "labelme")
    shapes = json.loads((tmp_path / "out/a.json").read_text())["shapes"]
    assert 200 <= min(sum(point) for shape in shapes for point in shape["points"]) < 203
    assert np.array_equal(Image.open(tmp_path / "out/a.png"), PIXELS)


def test_nothing_is_lost(model, tmp_path):
    path = write(tmp_path / "a.tif", PIXELS)
    assert "replace an input" in fcnkit("predict", model, path, "-o", tmp_path, status=2).err
    with rasterio.open(predicted(model, path)[1]["mask"], "r+") as mask:
        mask.write(np.zeros((1, 350, 300), np.uint8))
    assert "true mask" in fcnkit("predict", model, path, "-o", tmp_path / "out", status=2).err
    path.write_bytes(path.read_bytes()[:-50_000])
    assert "cannot read" in fcnkit("predict", model, path, "-o", tmp_path / "new", status=2).err
    assert not (tmp_path / "new").exists()


def test_without_the_extra_it_is_named(model, tmp_path, monkeypatch):
    path = write(tmp_path / "a.tif", PIXELS)
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert "[geo]" in fcnkit("predict", model, path, "-o", tmp_path / "out", status=2).err
