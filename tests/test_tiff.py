"""TIFFs as GDAL, microscopes and photo editors write them."""

import io
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from fcnkit import InputError, Segmenter
from fcnkit.core.images.files import open_image, read_header, read_image, read_levels
from fcnkit.core.images.tiff import TiffImage
from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions
from tests.helpers import edited, fcnkit

BANDS = np.random.default_rng(0).integers(0, 1 << 16, (40, 50, 5), np.uint16)
BYTES = (BANDS >> 8).astype(np.uint8)
GEO = [(33550, "d", 3, (1.0, 1.0, 0.0))]  # a pixel's size on the ground


def tiff(levels, photometric="minisblack", planarconfig="contig", **settings):
    file = io.BytesIO()
    levels = np.moveaxis(levels, 2, 0) if planarconfig == "separate" else levels
    layout = {"planarconfig": planarconfig} if levels.ndim == 3 else {}
    tifffile.imwrite(file, levels, photometric=photometric, metadata=None, **layout, **settings)
    return file.getvalue()


@pytest.mark.parametrize("levels", [BANDS[..., :3], BYTES[..., :3]], ids=["16", "8"])
@pytest.mark.parametrize("photometric", ["minisblack", "rgb"])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"compression": "lzw", "predictor": True},
        {"compression": "zlib", "tile": (16, 16)},
        {"compression": "zstd", "bigtiff": True, "byteorder": ">"},
    ],
)
def test_three_bands_in_any_layout(levels, photometric, planarconfig, settings):
    file = tiff(levels, photometric, planarconfig, **settings)
    assert np.array_equal(read_levels(file), levels)
    assert read_header(file) == ((40, 50), 1)
    with pytest.raises(InputError, match="cannot read"):
        read_levels(file[:-100])


def test_signed_inverted_and_no_data_values():
    grey = BANDS[..., 0] >> 2
    assert np.array_equal(read_levels(tiff(~grey, "miniswhite")), grey)
    signed = grey.astype(np.int16)
    signed[0], grey[0] = -9999, 0
    assert np.array_equal(read_levels(tiff(signed, extratags=[(42113, "s", 0, "-9999")])), grey)
    with pytest.raises(InputError, match="negative values, down to -9999"):
        read_levels(tiff(signed))
    with pytest.raises(InputError, match="float32"):
        read_levels(tiff(BANDS[..., :3].astype(np.float32)))


@pytest.mark.parametrize(
    "file",
    [
        tiff(BANDS),
        tiff(BANDS[..., :2]),
        tiff(BYTES[..., :4], "rgb", extrasamples=["unspecified"]),
        tiff(BYTES[..., :4], "rgb", extrasamples=["unassalpha"], extratags=GEO),
    ],
    ids=["five", "two", "fourth", "infrared that GDAL calls alpha"],
)
def test_no_band_is_dropped_unasked(file):
    with pytest.raises(InputError, match="--bands"):
        read_levels(file)
    stored = tifffile.imread(io.BytesIO(file))
    assert np.array_equal(read_levels(file, (2, 1, 2)), stored[..., [1, 0, 1]])
    with pytest.raises(InputError, match="no band 6"):
        read_levels(file, (1, 2, 6))


def test_alpha_is_ignored():
    rgba, alpha = BYTES[..., :4].copy(), {"extrasamples": ["unassalpha"]}
    assert np.array_equal(read_levels(tiff(rgba, "rgb", **alpha)), rgba[..., :3])
    assert np.array_equal(read_levels(tiff(BANDS[..., :2], **alpha)), BANDS[..., 0])
    rgba[:30, :, 3], rgba[31:, :, 3] = 0, 255  # a mosaic's outline, with a soft edge
    assert np.array_equal(read_levels(tiff(rgba, "rgb", extratags=GEO, **alpha)), rgba[..., :3])


def test_a_stack_is_refused_and_overviews_are_not(tmp_path):
    for name, kind in (("stack.tif", 0), ("overviews.tif", 1)):
        with tifffile.TiffWriter(tmp_path / name) as file:
            file.write(BYTES[..., 0])
            file.write(BYTES[::2, ::2, 1], subfiletype=kind)
    tifffile.imwrite(tmp_path / "imagej.tif", BYTES.T[:2], imagej=True, truncate=True)
    assert np.array_equal(read_levels(tmp_path / "overviews.tif"), BYTES[..., 0])
    for name in ("stack.tif", "imagej.tif"):
        for read in (read_levels, read_header, lambda path: open_image(path).__enter__()):
            with pytest.raises(InputError, match="stack of 2 pages"):
                read(tmp_path / name)
    with Image.open(tmp_path / "stack.tif") as stack:  # here the caller has chosen the page
        stack.seek(1)
        assert np.array_equal(read_levels(stack), BYTES[::2, ::2, 1])


def test_pillow_decodes_other_colour_spaces():
    for mode in ("P", "CMYK", "1"):
        image, file = Image.fromarray(BYTES[..., :3]).convert(mode), io.BytesIO()
        image.save(file, "TIFF")
        assert np.array_equal(read_image(file.getvalue()), image.convert("RGB"))


def test_plain_photos_need_no_extra_codecs(monkeypatch):
    monkeypatch.setattr(TiffImage, "_lacks_codec", lambda _: True)
    for levels in (BANDS[..., :3], BYTES[..., :3]):
        assert np.array_equal(read_levels(tiff(levels, "rgb", compression="lzw")), levels)
    assert np.array_equal(read_levels(tiff(BANDS[..., 0], compression="lzw")), BANDS[..., 0])
    with pytest.raises(InputError, match=r"\[tiff\]"):
        read_levels(tiff(BANDS[..., :3], compression="lzw"))


def test_the_pixel_limit_holds_for_tiff(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 900)
    with pytest.raises(InputError, match="MAX_IMAGE_PIXELS"):
        read_levels(tiff(BANDS[..., :3]))


def test_a_jpeg_does_not_import_tifffile(tmp_path):
    Image.fromarray(BYTES[..., :3]).save(tmp_path / "a.jpg")
    program = (
        "import sys; from fcnkit.core.images.files import read_image; read_image(sys.argv[1]); "
        "sys.exit('tifffile' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.jpg"], check=True)


def test_bands_reach_training_and_stay_with_the_model(tiny, tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    for number in range(4):
        (tmp_path / f"data/images/{number}.tif").write_bytes(tiff(np.roll(BYTES, 9 * number, 0)))
        Image.fromarray(BYTES[..., number] >> 7).save(tmp_path / f"data/masks/{number}.png")
    with pytest.raises(InputError, match="5 bands"):
        read_dataset(DataOptions(tmp_path / "data"), ["train"])
    spec = read_dataset(DataOptions(tmp_path / "data", bands="4,3,2"), ["train"]).spec
    assert (spec.bands, spec.to_dict()["format"]) == ((4, 3, 2), 2)
    picked = BYTES[..., [3, 2, 1]]
    scored = read_dataset(DataOptions(tmp_path / "data"), ["all"], spec).splits["all"]
    assert np.array_equal(scored[0][0], picked)

    expected, first = Segmenter(tiny, "cpu")(picked).mask, tmp_path / "data/images/0.tif"
    stored = Segmenter(edited(tiny, tmp_path / "m.onnx", bands=spec.bands), "cpu")
    for result in (stored(first), stored(BYTES, channels="bgr"), stored(picked)):
        assert np.array_equal(result.mask, expected)
    fcnkit("predict", tiny, first, "-o", tmp_path / "out", "--bands", "4,3,2")
    assert np.array_equal(Image.open(tmp_path / "out/0.png"), expected)
    for source, bands in ((first, "0,1,2"), (first, "1,2"), (tmp_path / "out/0.png", "3,2,1")):
        refusal = fcnkit("predict", tiny, source, "-o", tmp_path, "--bands", bands, status=2)
        assert "bands" in refusal.err


def test_jpeg_in_separate_planes():
    smooth = np.broadcast_to(np.linspace((0, 80, 250), (120, 200, 0), 48), (32, 48, 3))
    planes = [
        imagecodecs.jpeg8_encode(smooth[..., band].astype("u1", "C"), 95) for band in range(3)
    ]
    file = io.BytesIO()
    layout = {"shape": (3, 32, 48), "dtype": "u1", "planarconfig": "separate", "rowsperstrip": 32}
    tifffile.imwrite(file, iter(planes), photometric="rgb", compression="jpeg", **layout)
    assert np.abs(read_levels(file.getvalue()) - smooth).max() < 4
