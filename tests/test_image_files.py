"""Pictures as people really have them, and as they get damaged."""

import io
import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from fcnkit import FcnkitError, InputError, Segmenter
from fcnkit.core.files import find_files
from fcnkit.core.images import files
from fcnkit.core.images.files import read_header, read_image, read_levels
from fcnkit.data.finding import photographs
from fcnkit.workflows.tiny_model import noise
from tests.helpers import edited, fcnkit, real_data

IMAGE = noise((50, 70), 0)
KINDS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP"]


@pytest.fixture(scope="module")
def segment(tiny):
    return Segmenter(tiny, "cpu")


def encoded(kind, image=IMAGE, **settings):
    file = io.BytesIO()
    Image.fromarray(image).save(file, kind, **settings)
    return file.getvalue()


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_short_image_is_never_half_a_mask(segment, kind):
    with pytest.raises(InputError, match="cannot read"):
        segment(encoded(kind)[: len(encoded(kind)) // 2])


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("turn", range(1, 9))
def test_every_exif_orientation(kind, turn, monkeypatch):
    monkeypatch.setattr(files, "_STRIP_PIXELS", 900)  # as for a very large image
    exif = Image.Exif()
    exif[0x0112] = turn
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded("PNG", exif=exif))))
    assert np.array_equal(read_image(encoded(kind, exif=exif)), expected)
    assert read_header(encoded(kind, exif=exif)) == (expected.size[::-1], turn)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 3)])
def test_16_bit_files_keep_every_bit(suffix, shape):
    levels = np.random.default_rng(0).integers(0, 1 << 16, shape, np.uint16)
    file = cv2.imencode(suffix, levels[..., ::-1] if len(shape) == 3 else levels)[1].tobytes()
    assert np.array_equal(read_levels(file), levels)


def test_16_bit_values_follow_the_models_range(segment, tiny, tmp_path):
    grey = IMAGE[..., 0]
    full, twelve = (np.round(grey * (white / 255)).astype(np.uint16) for white in (65535, 4095))
    camera = Segmenter(edited(tiny, tmp_path / "m.onnx", value_range=(0, 4095)), "cpu")
    for result in (segment(encoded("PNG", full)), camera(encoded("PNG", twelve)), camera(twelve)):
        assert np.array_equal(result.mask, segment(grey).mask)
    with pytest.raises(InputError, match="12-bit"):
        segment(encoded("PNG", twelve))


def test_real_files_of_every_kind(segment):
    folder = real_data("images")
    for path in (*folder.glob("png/*.png"), *folder.glob("jpeg/*.jpg")):
        assert segment(path).mask.shape == Image.open(path).size[::-1]
        theirs = cv2.imread(str(path))[..., ::-1].astype(int)
        assert np.abs(read_image(path) - theirs).mean() < 3, path
    upright, *turned = (read_image(path) for path in sorted(folder.glob("exif/*.jpg")))
    assert [np.abs(image - upright.astype(int)).mean() < 5 for image in turned] == [True] * 3


def test_a_file_past_pillows_limit_is_refused_from_its_header(segment):
    file = bytearray(encoded("PNG"))
    file[16:24] = struct.pack(">II", 20_000, 20_000)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    with pytest.raises(InputError, match="MAX_IMAGE_PIXELS"):
        segment(file)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
@given(changes=st.dictionaries(st.integers(0, 400), st.integers(0, 255), min_size=1, max_size=4))
def test_damaged_bytes_give_a_whole_mask_or_a_clear_error(segment, kind, changes):
    file = bytearray(encoded(kind))
    for place, value in changes.items():
        file[place] = value
    try:
        size = read_header(bytes(file)).size
        if size.height * size.width < 1 << 20:  # a changed header may claim far more
            assert segment(file).mask.shape == size
    except FcnkitError:
        pass


@given(
    shape=st.lists(st.integers(0, 5) | st.sampled_from([3, 33, 70]), max_size=4),
    dtype=st.sampled_from(["u1", "u1", "u1", "u2", ">u2", "f4", "i8", "?"]),
    steps=st.tuples(*[st.sampled_from([1, -1, 2])] * 4),
    order=st.sampled_from("CF"),
)
def test_any_array_gives_the_mask_of_its_copy_or_a_clear_error(segment, shape, dtype, steps, order):
    values = np.random.default_rng(0).integers(0, 1 << 16, shape).astype(dtype, order=order)
    view = values[tuple(slice(None, None, step) for step in steps[: len(shape)])]
    try:
        mask = segment(view).mask
    except FcnkitError:
        assert (
            view.dtype != "u1" or not view.size or view.shape[2:] not in ((), (3,)) or view.ndim < 2
        )
    else:
        assert mask.shape == view.shape[:2]
        assert np.array_equal(mask, segment(np.ascontiguousarray(view)).mask)


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    for name in ("data/a.png", "data/.hidden/b.png", "elsewhere/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "data/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    assert find_files(tmp_path / "data") == [tmp_path / "data/a.png", tmp_path / "data/link/c.png"]


def test_odd_but_whole_files_are_right_and_a_zero_filled_one_is_refused(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(IMAGE[..., 0]).save(tmp_path / "a.tif", exif=exif)
    assert np.array_equal(read_levels(tmp_path / "a.tif"), np.rot90(IMAGE[..., 0], -1))
    assert np.array_equal(read_image(encoded("PNG", exif=b"Exif\0\0garbage garbage")), IMAGE)
    deep = cv2.imencode(".png", IMAGE * np.uint16(16))[1].tobytes()
    assert np.array_equal(read_levels(Image.open(io.BytesIO(deep))), read_levels(deep))
    jpeg = encoded("JPEG")
    assert np.array_equal(read_image(jpeg + bytes(99)), read_image(jpeg))
    with pytest.raises(InputError, match="no end"):
        read_image(jpeg[: len(jpeg) // 2].ljust(9 * len(jpeg), b"\0"))


def test_16_bit_grey_with_alpha_keeps_every_bit():
    levels = np.random.default_rng(0).integers(0, 1 << 16, (9, 7, 2), np.uint16)
    assert np.array_equal(read_levels(imagecodecs.png_encode(levels)), levels[..., 0])


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
def test_an_animation_is_not_taken_for_its_first_frame(kind):
    with pytest.raises(InputError, match="animation of 2 frames"):
        read_image(encoded(kind, save_all=True, append_images=[Image.fromarray(~IMAGE)]))


@pytest.mark.parametrize("target", ["unmounted", "day2"], ids=["dangling", "loop"])
def test_a_broken_link_is_named(tiny, tmp_path, target):
    link, out = tmp_path / "data/day2", tmp_path / "out"
    link.parent.mkdir()
    link.symlink_to(target)
    Image.fromarray(IMAGE).save(tmp_path / "data/a.png")
    assert "day2 is a broken link" in fcnkit("check", link.parent, status=2).err
    with pytest.raises(InputError, match="broken link"):
        photographs(link.parent)  # as for calibration
    done = fcnkit("predict", tiny, link.parent, "-o", out, "--json", status=1).json
    assert (len(done["results"]), done["failed"][0]["input"]) == (1, str(link))
    assert "broken link" in done["failed"][0]["error"]
    for arguments in (
        ["check", link],
        ["predict", tiny, link, "-o", out],
        ["predict", link, link.parent, "-o", out],
    ):
        assert "day2" in fcnkit(*arguments, status=2).err
    assert "broken link" in fcnkit("predict", tiny, out, "-o", link, status=2).err
