import io
import logging

import numpy as np
import pytest
from PIL import Image

from fcnkit import CheckFailedError, InputError, Segmenter
from fcnkit.runtime.image_files import read_image
from fcnkit.workflows.tiny_model import noise
from tests.helpers import change_constant, edited, nodes, real_data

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
    result.save(tmp_path / "mask.png")
    saved = Image.open(tmp_path / "mask.png")
    assert saved.mode == "P"
    assert np.array_equal(saved, result.mask)
    with pytest.raises(InputError, match=r"end in \.png"):
        result.save(tmp_path / "mask.jpg")
    with pytest.raises(InputError, match="also an input"):
        segment(tmp_path / "mask.png").save(tmp_path / "mask.png")


def test_max_side_shrinks_and_the_mask_keeps_the_images_size(segment, tiny, tmp_path):
    large = noise((128, 256), 0)
    small = segment(Image.fromarray(large).resize((128, 64), Image.Resampling.BILINEAR)).mask
    stored = edited(tiny, tmp_path / "m.onnx", max_side=128)
    for shrinking in (Segmenter(tiny, "cpu", max_side=128), Segmenter(stored, "cpu")):
        assert np.array_equal(shrinking(large).mask, small.repeat(2, 0).repeat(2, 1))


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


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "WEBP"])
def test_a_cut_short_image_is_never_half_a_mask(segment, kind):
    file = io.BytesIO()
    Image.fromarray(IMAGE).save(file, kind)
    with pytest.raises(InputError, match="cannot read"):
        segment(file.getvalue()[: file.tell() // 2])


def test_16_bit_grey_is_scaled_not_clipped():
    image = Image.fromarray(np.uint16([[0, 0x4000, 0xFFFF]]))
    assert read_image(image)[0, :, 1].tolist() == [0, 64, 255]


def test_real_files_of_every_kind(segment):
    folder = real_data("images")
    for path in (*folder.glob("png/*.png"), *folder.glob("jpeg/*.jpg")):
        assert segment(path).mask.shape == Image.open(path).size[::-1]
    upright, *turned = (read_image(path) for path in sorted(folder.glob("exif/*.jpg")))
    assert [np.abs(image - upright.astype(int)).mean() < 5 for image in turned] == [True] * 3


def test_auto_says_what_it_took(tiny, caplog):
    with caplog.at_level(logging.INFO, "fcnkit"):
        segment = Segmenter(tiny)
    assert f"auto took the {segment.engine} engine" in caplog.text


def test_nan_scores_are_not_background(tiny, tmp_path):
    def spoil(graph):
        change_constant(graph, nodes(graph, "Conv")[0].input[1], lambda weight: weight * np.nan)

    with pytest.raises(CheckFailedError, match="not finite"):
        Segmenter(edited(tiny, tmp_path / "nan.onnx", spoil), "cpu")(IMAGE)
