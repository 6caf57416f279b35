"""fcnkit replaces only what it wrote, unchanged, and only with the same kind of output."""

import json
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from fcnkit import Segmenter
from fcnkit.core.files import SCRATCH, write_bytes
from fcnkit.data.shapes import CLASSES
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.tiny_model import noise
from tests.helpers import edited, fcnkit, write_video


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def frames(path):
    import av

    with av.open(str(path)) as video:
        return [frame.to_ndarray().tolist() for frame in video.decode(video=0)]


def pixels(path):
    with Image.open(path) as image:
        image.verify()
    return np.asarray(Image.open(path)).tolist()


def picture(path, seed):
    Image.fromarray(noise((16, 16), seed)).save(path)


# How another program writes each format, and what a reader gets from it.
FORMATS = {
    ".png": (picture, pixels),
    ".jpg": (picture, pixels),
    ".xml": (
        lambda path, seed: path.write_text(f"<a>{seed}</a>"),
        lambda path: ElementTree.parse(path).getroot().text,
    ),
    ".json": (
        lambda path, seed: path.write_text(json.dumps({"a": seed}, indent=1)),
        lambda path: json.loads(path.read_text())["a"],
    ),
    ".mp4": (lambda path, seed: write_video(path, [noise((16, 16), seed)] * 2, [0, 40]), frames),
    ".onnx": (
        lambda path, seed: onnx.save(onnx.ModelProto(model_version=seed), path),
        lambda path: onnx.load(path).model_version,
    ),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_only_our_own_unchanged_file_of_the_same_kind_is_replaced(suffix, tmp_path):
    write, read = FORMATS[suffix]
    sources, path = [tmp_path / f"{seed}{suffix}" for seed in (1, 2)], tmp_path / f"out/a{suffix}"
    for seed, source in enumerate(sources, start=1):
        write(source, seed)
    first, second = (source.read_bytes() for source in sources)

    def kept_on_writing(content, kind):
        before, old = names(path.parent), path.read_bytes()
        write_bytes(path, content, kind)
        new = set(names(path.parent)) - set(before)
        return [(path.parent / name).read_bytes() == old for name in new] == [True]

    write_bytes(path, first, "mask")
    assert read(path) == read(sources[0])
    assert not kept_on_writing(second, "mask")
    assert read(path) == read(sources[1])
    assert kept_on_writing(first, "report")
    changed = bytearray(path.read_bytes())
    changed[1] ^= 1
    path.write_bytes(changed)
    assert kept_on_writing(first, "report")
    path.write_bytes(second)  # someone else's
    assert kept_on_writing(first, "report")


def test_a_format_with_no_checksum_is_kept_unless_nothing_would_be_lost(tmp_path):
    (tmp_path / "a.txt").touch()
    for content in (b"one", b"one", b"two"):
        write_bytes(tmp_path / "a.txt", content)
    write_bytes(tmp_path / "a.txt", b"three", SCRATCH)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "a.old1.txt": "one",
        "a.txt": "three",
    }


def test_a_corrected_mask_is_never_replaced(tiny, tmp_path):
    picture(tmp_path / "a.jpg", 0)
    predict = ["predict", tiny, tmp_path / "a.jpg", "-o", tmp_path / "out", "--overlay"]
    fcnkit(*predict)
    picture(tmp_path / "a.jpg", 1)
    fcnkit(*predict)
    assert names(tmp_path / "out") == ["a.overlay.jpg", "a.png"]

    path, notes = tmp_path / "out/a.png", PngInfo()
    with Image.open(path) as opened:
        mask = opened.copy()
        for key, text in opened.text.items():  # an editor keeps these
            notes.add_text(key, text)
    mask.putpixel((0, 0), mask.getpixel((0, 0)) ^ 1)
    mask.save(path, pnginfo=notes)
    corrected = path.read_bytes()
    assert "other work of yours" in fcnkit(*predict, status=2).err
    assert path.read_bytes() == corrected
    Segmenter(tiny, "cpu")(tmp_path / "a.jpg").save(path)
    assert (tmp_path / "out/a.old1.png").read_bytes() == corrected


def test_a_model_is_replaced_only_by_the_same_form_from_the_same_command(tiny, tmp_path):
    model, path = ModelFile.load(tiny), tmp_path / "m.onnx"
    model.save(path, "tune")
    model.save(path)
    replace(model, spec=replace(model.spec, max_side=64)).save(path)
    assert names(tmp_path) == ["m.old1.onnx", "m.onnx"]
    replace(model, spec=replace(model.spec, precision="fp16")).save(path)
    assert ModelFile.load(tmp_path / "m.old2.onnx").spec.max_side == 64


def test_an_engine_is_set_aside_with_its_record(tiny, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    path = tmp_path / "m.engine"
    build = ["build", tiny, "--engine", "trt", "-o", path, "--max-size", "64x64"]
    path.write_text("mine")
    for precision in ("fp32", "fp32", "fp16"):
        fcnkit(*build, "--precision", precision)
    assert (tmp_path / "m.old1.engine").read_text() == "mine"
    assert len(names(tmp_path)) == 5
    assert fcnkit("inspect", tmp_path / "m.old2.engine", "--json").json["precision"] == "fp32"


def test_training_keeps_the_users_files_of_the_same_name(shapes, tmp_path):
    ends = ("html", "jsonl", "running.jsonl", "old1.html")
    for end in ends:
        (tmp_path / f"site.{end}").write_text(end)
    quick = ["--backbone", "mobilenetv3", "--no-pretrained", "--epochs", 1, "--crop", "64x64"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fcnkit.train.run._Run._collapse", lambda *_: None)
        shown = fcnkit("train", shapes, "-o", tmp_path / "site.pt", *quick).err
    assert {end.encode() for end in ends} <= {path.read_bytes() for path in tmp_path.glob("site.*")}
    assert "site.old2.html" in shown


def test_reports_and_sheets_keep_what_was_there(tiny, shapes, tmp_path):
    model = edited(tiny, tmp_path / "m.onnx", classes=CLASSES)
    truth = next((shapes / "SegmentationClass").glob("train*"))
    before = truth.read_bytes()
    assert "true mask" in fcnkit("eval", model, shapes, "--report", truth, status=2).err
    assert truth.read_bytes() == before

    (tmp_path / "out").mkdir()
    (tmp_path / "out/page.html").write_text("mine")
    shutil.copy(truth, tmp_path / "out/sheet.png")
    for _ in range(2):
        fcnkit("check", shapes, "-o", tmp_path / "out/sheet.png")
        for name in ("page.html", "grid.png"):
            fcnkit("eval", model, shapes, "--report", tmp_path / "out" / name)
    kept = {path.name: path.read_bytes() for path in tmp_path.glob("out/*.old*")}
    assert kept == {"page.old1.html": b"mine", "sheet.old1.png": before}
