"""The labelling tools' own formats, with every shape that they draw."""

import base64
import io
import json
import pickle
import zipfile

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from fcnkit.workflows.tiny_model import noise
from tests.exports import WRITERS, expected, items_named, put, put_all, reading
from tests.helpers import fcnkit, training_split

SIZE = (60, 80)


def labels_of(folder, **options):
    """Of the only image, by class name, after a trip to a loader process."""
    split = pickle.loads(pickle.dumps(training_split(folder, **options)))
    return np.array([*split.spec.classes, *["void"] * 256])[split[0][1]]


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def test_labelme_draws_every_shape_and_the_later_on_top(tmp_path):
    bitmap = np.tri(6, 9, dtype=np.uint8)
    shapes = [
        ("polygon", [[30.5, 5.2], [70.7, 9.9], [90, 50.4]]),
        ("rectangle", [[50.5, 30], [20, 10.2]]),
        ("circle", [[15.5, 40.5], [20, 46]]),
        ("line", [[30, 50], [60, 57]]),
        ("linestrip", [[3, 3], [12, 20], [3, 25]]),
        ("point", [[72, 52]]),
        ("mask", [[25, 15], [33, 20]]),
    ]
    document = [
        {"label": kind, "shape_type": kind, "points": points, "mask": png(bitmap)}
        for kind, points in shapes
    ]
    document.append({"label": "__ignore__", "points": [[0, 55], [9, 55], [9, 59], [0, 59]]})
    put(
        tmp_path / "a.json",
        {"shapes": document, "imagePath": "a.jpg", "imageData": png(noise(SIZE, 0))},
    )

    canvas = Image.new("L", SIZE[::-1])
    pen, radius = ImageDraw.Draw(canvas), np.hypot(4.5, 5.5)
    pen.polygon([(30.5, 5.2), (70.7, 9.9), (90, 50.4)], 1, 1)
    pen.rectangle((20, 10.2, 50.5, 30), 2, 2)
    pen.ellipse((15.5 - radius, 40.5 - radius, 15.5 + radius, 40.5 + radius), 3, 3)
    pen.line((30, 50, 60, 57), 4, 10)
    pen.line((3, 3, 12, 20, 3, 25), 5, 10)
    pen.ellipse((67, 47, 77, 57), 6, 6)
    pen.rectangle((0, 55, 9, 59), 8)
    truth = np.array(canvas)
    truth[15:21, 25:34][bitmap > 0] = 7
    names = np.array(["background", *(kind for kind, _ in shapes), "void"])
    assert np.array_equal(labels_of(tmp_path), names[truth])


def test_labelme_labels_an_image_as_viewers_show_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise(SIZE, 0)).save(tmp_path / "a.jpg", exif=exif)
    shape = {"label": "low", "shape_type": "rectangle", "points": [[0, 70], [59, 79]]}
    put(tmp_path / "a.json", {"shapes": [shape], "imagePath": "a.jpg"})
    assert (labels_of(tmp_path) == "low").sum(axis=1).tolist() == [0] * 70 + [60] * 10


def cvat(folder, shapes, head=""):
    put(folder / "images/a.png", noise(SIZE, 0))
    put(folder / "images/unlabelled.png", noise(SIZE, 1))
    images = f'<image name="a.png" width="80" height="60">{shapes}</image>'
    images += '<image name="unlabelled.png" width="80" height="60"/>'
    put(
        folder / "annotations.xml",
        f"{head}<annotations><version>1.1</version>{images}</annotations>",
    )
    return folder


def test_cvat_draws_its_areas_by_z_order(tmp_path):
    shapes = """
        <mask label="brush" rle="1, 2, 2, 1" left="4" top="5" width="3" height="2" z_order="2"/>
        <polygon label="polygon" points="0.4,0.4;30.2,2.7;8.1,25.5" z_order="1"/>
        <box label="box" xtl="0" ytl="0" xbr="20" ybr="10" z_order="0"/>
        <box label="turned" xtl="20" ytl="44" xbr="40" ybr="48" rotation="90"/>
        <ellipse label="ellipse" cx="60" cy="30" rx="18" ry="8" rotation="30"/>
        <polyline label="line" points="0,50;70,55"/><points label="dot" points="3,3"/>
    """
    found = labels_of(cvat(tmp_path, shapes))
    truth = np.full(SIZE, "background")
    truth[:10, :20], truth[36:56, 28:32] = "box", "turned"
    triangle = coco_mask.frPyObjects([[0.4, 0.4, 30.2, 2.7, 8.1, 25.5]], *SIZE)[0]
    truth[coco_mask.decode(triangle) > 0] = "polygon"
    truth[[5, 5, 6], [5, 6, 6]] = "brush"
    assert np.array_equal(np.where(found == "ellipse", "background", found), truth)
    oval = cv2.ellipse(np.zeros(SIZE, np.uint8), (60, 30), (18, 8), 30, 0, 360, 1, -1) > 0
    assert (found == "ellipse").sum() == pytest.approx(np.pi * 18 * 8, rel=0.01)
    assert oval[found == "ellipse"].mean() > 0.97
    notes = str(fcnkit("check", tmp_path, "-o", tmp_path / "a.sheet.jpg", "--json").json["notes"])
    assert "1 polyline, 1 points" in notes
    assert "unlabelled.png" in notes


def test_yolo_puts_the_smaller_on_top_and_takes_a_box_as_void(tmp_path):
    put(tmp_path / "images/train/a.png", noise(SIZE, 0))
    rows = "1 .25 .1 .5 .1 .5 .3 .25 .3\n0 0 0 .5 0 .5 .5 0 .5\n0 .75 .5 .5 .2"
    put(tmp_path / "labels/train/a.txt", rows)
    put(tmp_path / "data.yaml", "train: images/train\nval: images/train\nnames: {0: no, 1: 007}")
    truth = np.full(SIZE, "background")
    truth[24:36, 40:], truth[:30, :40], truth[6:18, 20:40] = "void", "no", "007"
    assert np.array_equal(labels_of(tmp_path), truth)
    assert set(labels_of(tmp_path, classes="cat,dog").ravel()) == {
        "background",
        "cat",
        "dog",
        "void",
    }


def test_the_splits_in_data_yaml_outrank_the_folders_names(tmp_path):
    items = items_named(splits=("monday", "test", "friday"))
    WRITERS["Roboflow YOLO"](tmp_path, items)
    assert reading(tmp_path) == expected(items)


def test_coco_with_an_unlabelled_task_and_pairs_of_points(tmp_path):
    items = items_named()
    WRITERS["Roboflow COCO"](tmp_path, items)
    path = tmp_path / "train/_annotations.coco.json"
    document = json.loads(path.read_text())
    document["images"].append({"id": 99, "file_name": "new.png", "height": None, "width": None})
    for each, shape in zip(document["annotations"], [(-1, 2), (1, -1, 2)], strict=False):
        each["segmentation"] = np.reshape(each["segmentation"], shape).tolist()
    put(path, document)
    put(tmp_path / "train/new.png", noise(SIZE, 50))
    assert reading(tmp_path) == expected(items)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("panoptic.json", {"annotations": [{"segments_info": []}]}, "COCO panoptic"),
        ("masks/task-1-annotation-2-by-1-tag-a-0.png", noise(SIZE, 0), "Label Studio's brush"),
        ("project.json", [{"result": [{"type": "brushlabels"}]}], "Label Studio's JSON"),
        ("ds/ann/a.png.json", {"objects": [{"classTitle": "a"}]}, "Supervisely"),
        ("ADE_train_1_seg.png", noise(SIZE, 0), "ADE20K"),
        ("labels/a.txt", "0 .5 .5 .2 .2", "YOLO boxes"),
        ("labels/a.txt", "0 10 10 50 10 50 50", "0 to 1"),
        ("annotations.xml", "<annotations><version/><track/></annotations>", "CVAT for images"),
        ("annotations.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotations/>', "DOCTYPE"),
        ("a.json", '{"shapes": [{"label": "a", "points": [[1, 1], [1e9, 1], [5, 5]]}]}', "outside"),
        ("a.json", '{"shapes": [{"label": ', "not valid JSON"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, name, content, message):
    put(tmp_path / "images/a.png", noise(SIZE, 0))
    put(tmp_path / name, content)
    assert message in reading(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: &a [x, x]\nnames: [*a, *a]", "alias"),
        ("names: !!python/object/apply:os.mkdir [[ran]]", "must list its names"),
        ("names: [leaf]", "class id 1"),
    ],
)
def test_a_bad_data_yaml(tmp_path, text, message):
    WRITERS["YOLO"](tmp_path, items_named())
    put(tmp_path / "data.yaml", text)
    assert message in reading(tmp_path)


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setenv("FCNKIT_CACHE", str(tmp_path / "cache"))
    WRITERS["two suffixes"](tmp_path / "export", items_named())
    with zipfile.ZipFile(tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED) as file:
        for path in (tmp_path / "export").rglob("*"):
            file.write(path, path.relative_to(tmp_path))
        file.writestr("__MACOSX/export/train/._p0_sat.png", "junk")
    return tmp_path / "export.zip"


def test_a_zip_as_downloaded(archive):
    assert reading(archive) == expected(items_named())
    assert reading(archive, masks="{split}/{id}_osm.png") == expected(items_named())


@pytest.mark.parametrize("name", ["../out.txt", "/out.txt", "a\\..\\..\\out.txt", "zeros"])
def test_a_zip_that_leaves_its_folder_or_is_too_large(archive, tmp_path, monkeypatch, name):
    monkeypatch.setattr("fcnkit.data.files.archive._SMALL", 0)
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED) as file:
        file.writestr(name, bytes(20 << 20 if name == "zeros" else 1))
    assert ("unpacks to" if name == "zeros" else "leaves its folder") in reading(archive)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize("kind", [np.float32, np.int32])
def test_masks_of_floats_or_signed_numbers(tmp_path, kind):
    items = items_named()
    WRITERS["split last"](tmp_path, items)
    put_all(tmp_path, items, "ann_dir/{split}/{id}.tif", lambda item: item.labels.astype(kind))
    assert reading(tmp_path) == expected(items)
    labels = items[0].labels.astype(kind)
    labels[0, :2] = -9999, np.nan if kind is np.float32 else -1
    put(tmp_path / "ann_dir/train/p0.tif", labels)
    assert labels_of(tmp_path)[0, :3].tolist() == ["void", "void", "background"]
    put(tmp_path / "ann_dir/train/p0.tif", np.float32(items[0].labels / 4))
    assert "whole numbers" in reading(tmp_path)
