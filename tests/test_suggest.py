"""`suggest` covers the kinds of image, skips copies, and prefers what a model is unsure of."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fcnkit import Segmenter, SetupError
from fcnkit.core.images.files import read_image
from fcnkit.data.video import Video
from fcnkit.models import hybrid
from fcnkit.workflows.suggest.choose import Seen, choose
from fcnkit.workflows.tiny_model import noise
from tests.helpers import edited, fcnkit, real_data, write_video


@pytest.fixture(autouse=True)
def _few_tokens(monkeypatch):
    monkeypatch.setattr("fcnkit.workflows.suggest.features.TOKENS", 20)


def suggest(*arguments, status=0):
    done = fcnkit("suggest", *arguments, "--json", status=None)
    if "cannot download" in done.err:
        pytest.skip(done.err)
    assert done.status == status, done
    return done.json if status < 2 else done.err


def clusters(sizes):
    """Features in tight groups, with thumbnails that are all unlike; and each row's group."""
    random, groups = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    features = random.normal(size=(len(sizes), 64))[groups]
    features += 0.3 * random.normal(size=features.shape)
    thumbnails = random.normal(size=(len(groups), 16, 16)) / 16
    return Seen(np.float32(features), np.float32(thumbnails)), groups


def test_each_kind_is_chosen_once_and_the_commonest_first():
    seen, groups = clusters([5, 40, 10, 20])
    assert groups[choose(seen, 0, 4, None, 0)].tolist() == [1, 3, 2, 0]
    assert sorted(choose(seen, 0, 100, None, 0)) == list(range(75))


def test_a_kind_that_is_labelled_is_passed_over():
    seen, groups = clusters([40, 10, 20])
    assert groups[choose(seen, 10, 2, None, 0)].tolist() == [2, 1]


def test_uncertainty_decides_within_and_between_kinds():
    seen, _ = clusters([22, 20, 20])
    uncertainty = np.repeat([0.1, 0.2, 0.3], [22, 20, 20])
    uncertainty[[3, 30, 50]] = 0.9
    assert choose(seen, 0, 3, uncertainty.tolist(), 0) == [50, 30, 3]


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    for seed, name in enumerate(("a.jpg", "b.png", "sub/a.jpg")):
        picture = Image.fromarray(noise((6, 8), seed)).resize((160, 120), Image.Resampling.BICUBIC)
        picture.save(tmp_path / "in" / name)
    return tmp_path / "in"


def test_near_copies_are_skipped(tmp_path):
    (tmp_path / "in").mkdir()
    for number, path in enumerate(sorted(real_data("voc-unlabelled").rglob("*.jpg"))[:3]):
        photo = Image.open(path)
        variants = photo, photo.reduce(2), photo.point(lambda value: value * 0.8)
        for letter, each in zip("abc", variants, strict=True):
            each.save(tmp_path / f"in/{number}{letter}.jpg", quality=60)
    done = suggest(tmp_path / "in", "-o", tmp_path / "out")
    assert sorted(Path(each["input"]).name[0] for each in done["results"]) == ["0", "1", "2"]
    assert suggest(tmp_path / "in", "--labelled", tmp_path / "out", "-o", tmp_path)["results"] == []


def test_the_copies_are_exact_and_nothing_is_replaced(photos, tiny, tmp_path):
    (photos / "bad.jpg").write_text("no image")
    for _ in range(2):  # its own copies are no input
        done = suggest(photos, "--model", tiny, "-o", photos / "next", status=1)
        assert (done["considered"], len(done["results"]), len(done["failed"])) == (3, 3, 1)
    segment = Segmenter(tiny, uncertainty=True)
    for each in done["results"]:
        assert Path(each["output"]).read_bytes() == Path(each["input"]).read_bytes()
        assert each["uncertainty"] == pytest.approx(segment(each["input"]).uncertainty)
    (photos / "next/a.jpg").write_text("other work")
    (photos / "next/b.png").unlink()
    assert "not a copy" in suggest(photos, "-o", photos / "next", status=2)
    assert not (photos / "next/b.png").exists()


def test_a_data_sets_masks_are_not_suggested(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = suggest(shapes.name, "-n", 3, "-o", tmp_path / "out")
    assert (done["considered"], len(done["results"])) == (9, 3)


def test_one_frame_of_each_scene(photos, tmp_path):
    scenes = [read_image(path) for path in sorted(photos.rglob("*.*"))]
    video = write_video(tmp_path / "a.mkv", np.repeat(scenes, 4, axis=0), range(0, 480, 40))
    results = suggest(video, "-n", 5, "-o", tmp_path / "out")["results"]
    assert sorted(round(1000 * each["time"]) // 160 for each in results) == [0, 1, 2]
    frames = {float(time): pixels for pixels, time in Video(str(video)).frames()}
    for each in results:
        assert np.array_equal(read_image(each["output"]), frames[each["time"]])


def test_12_bit_images_need_no_model(tmp_path):
    Image.fromarray(noise((40, 40), 0)[..., 0].astype(np.uint16) * 16).save(tmp_path / "a.png")
    assert len(suggest(tmp_path / "a.png", "-o", tmp_path / "out")["results"]) == 1


def test_each_refusal_names_its_remedy(photos, tiny, tmp_path, monkeypatch):
    masks_only = edited(tiny, tmp_path / "a.onnx", head_input=None)
    out = "-o", tmp_path / "out"
    assert "--with confidence" in suggest(photos, "--model", masks_only, *out, status=2)
    assert "1 to" in suggest(photos, "-n", 0, *out, status=2)
    assert "--model" in suggest(photos, "--tile", 512, *out, status=2)

    def offline(name):
        raise SetupError(f"cannot reach {name}; use --no-pretrained")

    monkeypatch.setattr(hybrid, "download", offline)
    assert suggest(photos, *out, status=2).endswith("with --weights\n")
