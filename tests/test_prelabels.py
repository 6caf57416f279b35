"""Pre-labels give the mask again, are few points, and never replace a person's work."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools.coco import COCO

from fcnkit import InputError, ModelSpec, Segmenter
from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import Size
from fcnkit.data.finding import find_layout
from fcnkit.data.labels.drawing import polygon_region
from fcnkit.data.options import DataOptions
from fcnkit.runtime.regions.simplify import simple_polygons
from fcnkit.workflows.tiny_model import noise
from tests.helpers import edited, fcnkit, write_video

NAMES = ("background", '<b a="1">&amp;', "007", "größe, 'true'")
LABELS = {"labelme": "a.json", "cvat": "annotations.xml", "coco": "annotations/*.json"}
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in pycocotools


@pytest.fixture
def model(tiny, tmp_path):
    return edited(tiny, tmp_path / "model.onnx", classes=NAMES)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    for seed, name in enumerate(("a.jpg", "sub/b.png", "c.tif", "turned.jpg")):
        picture = Image.fromarray(noise((4, 5), seed)).resize((150, 110), Image.Resampling.BICUBIC)
        exif = Image.Exif()
        exif[274] = 6 if name == "turned.jpg" else 1
        picture.save(tmp_path / "in" / name, exif=exif)
    return tmp_path / "in"


def painted(polygons, shape, spec):
    """How many polygons cover each pixel, and the class on top."""
    layers, mask = np.zeros((2, *shape), int)
    for region, points in polygons:
        top, left, bits = polygon_region([points], Size(*shape))
        window = np.s_[top : top + bits.shape[0], left : left + bits.shape[1]]
        layers[window] += bits
        mask[window][bits] = spec.classes.index(region.name)
    return layers, mask


@pytest.mark.parametrize("format", LABELS)
def test_check_reads_the_masks_back(model, photos, tmp_path, format):
    out = tmp_path / "out"
    results = fcnkit("predict", model, photos, "-o", out, "--format", format, "--json").json
    layout, segment = find_layout(DataOptions(out)), Segmenter(model)
    pairs = {str(pair.image): pair for pair in layout.pairs}
    assert set(layout.classes.names) == set(NAMES)
    assert len(pairs) == 4
    for record in results["results"]:
        assert np.array_equal(read_image(record["image"]), read_image(record["input"]))
        expected = np.array(NAMES)[segment(record["input"]).mask]
        drawn = pairs[record["image"]].mask.draw(Size(*expected.shape))
        assert np.mean(np.array(layout.classes.names)[drawn] == expected) >= 0.99
    assert next(out.rglob("a.jpg")).read_bytes() == (photos / "a.jpg").read_bytes()
    assert "model-labelled" in next(out.glob(LABELS[format])).read_text()
    assert (
        json.dumps(NAMES[1])
        in fcnkit("check", out, "-o", out.with_suffix(".jpg"), "--json", status=None).out
    )


def test_pycocotools_reads_the_masks_back(model, photos, tmp_path):
    fcnkit("predict", model, photos, "-o", tmp_path / "out", "--format", "coco")
    coco = COCO(tmp_path / "out/annotations/instances_default.json")
    assert len(coco.imgs) == 4
    for number, image in coco.imgs.items():
        mask = np.zeros((image["height"], image["width"]), int)
        for each in reversed(coco.imgToAnns[number]):  # COCO has no order
            mask[coco.annToMask(each) > 0] = NAMES.index(coco.cats[each["category_id"]]["name"])
        expected = Segmenter(model)(tmp_path / "out/images/default" / image["file_name"]).mask
        assert np.mean(mask == expected) >= 0.99


@pytest.mark.parametrize("format", LABELS)
def test_a_corrected_file_is_never_replaced(model, photos, tmp_path, format):
    command = "predict", model, photos, "-o", tmp_path / "out", "--format", format
    fcnkit(*command)
    files = sorted((tmp_path / "out").rglob("*"))
    fcnkit(*command, "--min-area", 200)
    path = next((tmp_path / "out").glob(LABELS[format]))
    path.write_bytes(corrected := path.read_bytes().replace(b".5", b".7", 1))
    assert path.name in fcnkit(*command, status=2).err
    assert (path.read_bytes(), sorted((tmp_path / "out").rglob("*"))) == (corrected, files)


def test_labelme_files_may_lie_beside_their_images_but_no_other_image_is_replaced(model, photos):
    before = (photos / "a.jpg").read_bytes()
    fcnkit("predict", model, photos / "a.jpg", "-o", photos, "--format", "labelme")
    assert json.loads((photos / "a.json").read_text())["imagePath"] == "a.jpg"
    (photos / "turned.jpg").rename(photos / "sub/a.jpg")
    done = fcnkit("predict", model, photos / "sub", "-o", photos, "--format", "labelme", status=2)
    assert "not a copy" in done.err
    assert (photos / "a.jpg").read_bytes() == before


def test_polygons_are_simple_and_keep_holes():
    picture = Image.new("L", (400, 300))
    pen = ImageDraw.Draw(picture)
    pen.ellipse((20, 20, 260, 260), 1)
    pen.ellipse((100, 100, 160, 160), 0)
    pen.rectangle((300, 50, 379, 99), 2)
    pen.point((390, 290), 3)
    mask, spec = np.array(picture), ModelSpec(NAMES)
    ring, box, dot = polygons = simple_polygons(mask, spec)
    assert len(ring.points) < len(ring.region.polygon) / 6
    assert sorted(box.points.tolist()) == [[300, 50], [300, 100], [380, 50], [380, 100]]
    assert len(dot.points) >= 3
    assert (
        np.count_nonzero(painted(polygons, mask.shape, spec)[1] != mask) < 0.01 * ring.region.area
    )


def test_neighbours_leave_no_gap():
    scores = Image.fromarray(noise((5, 6), 0)).resize((300, 200), Image.Resampling.BICUBIC)
    mask, spec = np.argmax(scores, axis=2).astype(np.uint8), ModelSpec(("sky", "road", "tree"))
    layers, found = painted(simple_polygons(mask, spec), mask.shape, spec)
    assert np.mean(layers == 1) > 0.9995
    assert np.mean(found == mask) >= 0.99


def test_noise_is_exact_enough_or_refused():
    spec, mask = ModelSpec(NAMES), noise((200, 200), 0)[..., 0] % 4
    part = mask[:30, :30]
    assert np.mean(painted(simple_polygons(part, spec), part.shape, spec)[1] == part) >= 0.99
    with pytest.raises(InputError, match="--min-area"):
        simple_polygons(noise((300, 300), 0)[..., 0] % 4, spec)


def test_min_area_cleans_masks_and_an_empty_image_is_still_labelled(model, photos, tmp_path):
    image = photos / "a.jpg"
    (record,) = fcnkit("predict", model, image, "-o", tmp_path, "--min-area", 500, "--json").json[
        "results"
    ]
    result = Segmenter(model, "cpu", uncertainty=True)(image)
    assert record["uncertainty"] == result.uncertainty
    assert result.regions()[-1].area < 500
    result.mask[:] = Image.open(record["mask"])
    assert result.regions()[-1].area >= 500
    assert record["areas"] == {name: share for name, share in result.areas.items() if share}

    Image.new("RGB", (32, 32), "red").save(plain := tmp_path / "plain.png")
    names = list("abcd")
    names[Segmenter(model)(plain).mask[0, 0]] = "background"
    blind = edited(model, tmp_path / "blind.onnx", classes=names)
    fcnkit("predict", blind, plain, "-o", tmp_path / "out", "--format", "cvat")
    (tag,) = ElementTree.parse(tmp_path / "out/annotations.xml").iterfind("image/*")
    assert (tag.tag, tag.get("label")) == ("tag", "background")


def test_what_a_format_cannot_hold_is_refused(model, photos, tmp_path):
    video = write_video(tmp_path / "a.mp4", [noise((32, 32), 0)], [0])
    odd = edited(model, tmp_path / "odd.onnx", classes=("a\x01", "b", "c", "d"))
    for arguments, cause in (
        ((model, video, "--format", "coco"), "fcnkit suggest"),
        ((model, photos, "--format", "yolo"), "labelme"),
        ((model, photos, "--format", "geojson"), "georeferenced"),
        ((model, photos, "--format", "cvat", "--overlay"), "--overlay"),
        ((odd, photos, "--format", "cvat"), "XML"),
    ):
        assert cause in fcnkit("predict", *arguments, "-o", tmp_path / "out", status=2).err
    assert not (tmp_path / "out").exists()
