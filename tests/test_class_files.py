"""Class files as people write them, and the faults that offer each reading of the masks' values."""

import itertools

import numpy as np
import pytest
from PIL import Image, ImageFilter

from fcnkit import InputError, ModelSpec
from fcnkit.core.voc import VOC_CLASSES, VOC_COLOURS
from fcnkit.data.labels.class_file import read_class_file
from tests.exports import COLOURS, WRITERS, advised, expected, items_named, put, put_all, reading
from tests.helpers import training_split

ITEMS = items_named()
BY_ID = {
    "classes.txt": [
        "id\tname\n0\tbackground\n1\tleaf\n2\tspot",
        "leaf,1\nspot,2\nbackground,0",
        "spot: 2\nleaf: 1\nbackground: 0",
        "2: spot\n1: leaf\n0: background",
        "background = 0\nleaf = 1\nspot = 2",
        "# id name\n0 background\n1 leaf\n2 spot\n255 ignore",
        "Pixel Value Class\n0 background\n1 leaf\n2 spot",
        "background, leaf, spot",
        "0 - background\n2 - spot\n1 - leaf",
        "background -> 0\nspot -> 2\nleaf -> 1",
        "background (0)\nspot (2)\nleaf (1)",
        "classes\nbackground\nleaf\nspot",
    ],
    "classes.csv": [
        "My classes;;\n;;\nName;Count;Idx\nleaf;70;1\nspot;9;2\nbackground;800;0",
        ",class_name,class_id\n0,spot,2\n1,leaf,1\n2,background,0",
        "Klasse,Wert\nleaf,1\nspot,2\nbackground,0",
        '"0","background"\n"2","spot"\n"1","leaf"',
        "label\nbackground\nleaf\nspot",
    ],
    "id2label.json": [{"2": "spot", "0": "background", "1": "leaf"}],
    "labels.json": [
        {"spot": 2, "background": 0, "leaf": 1},
        {
            "labels": [
                {"name": "leaf", "id": 1},
                {"name": "spot", "id": 2},
                {"name": "background", "id": 0},
            ]
        },
    ],
    "classes.yaml": ["names: [background, leaf, spot]"],
}
BY_COLOUR = {
    "class_dict.csv": [
        'name,color\nspot,"51,221,255,255"\nleaf,"250,50,83,255"',
        "b,g,r,name\n83,50,250,leaf\n255,221,51,spot\n0,0,0,background",
        'name,color\nspot,"51,221,255"\nleaf,"(250, 50, 83)"',
        "id,name,r,g,b\n1,leaf,250,50,83\n2,spot,51,221,255",
    ],
    "colors.txt": [
        "leaf #fa3253\nspot #33DDFF",
        "leaf (250, 50, 83)\nspot (51, 221, 255)\nvoid (9, 9, 9)",
    ],
    "dataset_meta.json": [
        {"label_map": {"0": "background", "1": "leaf", "2": "spot"}, "segmentation_colors": COLOURS}
    ],
}


def written(root, values=(0, 1, 2), name="classes.txt", text=None):
    WRITERS["split first"](root, ITEMS)
    (root / "classes.txt").unlink()
    put_all(root, ITEMS, "{split}/masks/{id}.png", lambda item: np.uint8(values)[item.labels])
    if text:
        put(root / name, text)
    return root


@pytest.mark.parametrize(("files", "values"), [(BY_ID, (0, 1, 2)), (BY_COLOUR, COLOURS)])
def test_every_form_of_table(tmp_path, files, values):
    written(tmp_path, values)
    for name, texts in files.items():
        for text in texts:
            put(tmp_path / name, text)
            assert reading(tmp_path) == expected(ITEMS), text
        (tmp_path / name).unlink()


@pytest.mark.parametrize(
    "names", [("type 1", "type 2"), ("name", "title", "label"), ("sky", "2 wheels")]
)
def test_names_that_look_like_a_table(tmp_path, names):
    assert read_class_file(put(tmp_path / "classes.txt", "\n".join(names))).names == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,id,trainId\na,7,0\nb,8,1", "'id' and 'trainId'"),
        ("name,wert\na,2\nb,1", "call it id"),
        ("0,a,5\n1,b,7", "add a header"),
        ("a,0\nb\nc,2", "one form"),
        ("id,name\n0,a\nx,b", "whole number"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_class_file(put(tmp_path / "classes.csv", text))


def renamed(*names):
    table = dict(zip(("background", "leaf", "spot"), names, strict=True))
    return {
        image: (split, [[table[name] for name in row] for row in rows])
        for image, (split, rows) in expected(ITEMS).items()
    }


@pytest.mark.parametrize(
    ("values", "text", "readings"),
    [
        ((0, 1, 254), "background\na\nb", [("background", "a", "void"), ("background", "a", "b")]),
        ((0, 1, 99), None, [("background", "class1", "void"), ("background", "class1", "class99")]),
        ((1, 2, 2), "a\nb\nc", [("b", "c", "c"), ("a", "b", "b")]),
        ((0, 1, 2), "a\nb", [("background", "a", "b"), ("void", "a", "b"), ("a", "b", "void")]),
        ((0, 1, 1), "a\nb\nc", [("background", "a", "a"), ("a", "b", "b")]),
        ((1, 2, 2), "background\na\nb", [("a", "b", "b"), ("background", "a", "a")]),
        ((0, 1, 2), "1 a\n2 b", [("background", "a", "b"), ("void", "a", "b")]),
    ],
)
def test_two_readings_are_a_fault_whose_advice_gives_each(tmp_path, values, text, readings):
    fault = reading(written(tmp_path, values, text=text))
    for options, names in zip(advised(fault), readings, strict=True):
        assert reading(tmp_path, **options) == renamed(*names)
        model = training_split(tmp_path, **options).spec
        assert reading(tmp_path, model) == renamed(*names)  # with no option


@pytest.mark.parametrize(
    ("values", "text", "options", "names"),
    [
        ((2, 1, 3), "pet\nbackground\nborder", {}, ("background", "pet", "border")),
        ((0, 1, 2), "sky\nroad\nUnlabelled", {}, ("sky", "road", "void")),
        ((0, 1, 7), "0 sky\n1 road\n7 ignore", {}, ("sky", "road", "void")),
        ((0, 1, 2), "0 Unlabeled\n1 a\n2 b", {}, ("Unlabeled", "a", "b")),
        ((0, 1, 2), "ok\ncrack\nVoid", {"ignore_index": -1}, ("ok", "crack", "Void")),
        ((0, 1, 2), "bg\na\nb", {"classes": "bg,b,a"}, ("bg", "b", "a")),
        ((0, 5, 9), "0 bg\n5 a\n9 b", {"classes": "bg,b,a"}, ("bg", "a", "b")),
    ],
)
def test_one_reading(tmp_path, values, text, options, names):
    assert reading(written(tmp_path, values, text=text), **options) == renamed(*names)


def test_a_class_file_is_never_passed_over(tmp_path):
    written(tmp_path, name="key.csv", text="id,name\n0,background\n1,leaf\n2,spot")
    assert reading(tmp_path, **advised(reading(tmp_path))[0]) == expected(ITEMS)
    (tmp_path / "key.csv").rename(tmp_path / "classes.csv")
    put(tmp_path / "old/labels.txt", "background\nspot\nleaf")
    results = [reading(tmp_path, **options) for options in advised(reading(tmp_path))]
    assert results == [expected(ITEMS), renamed("background", "spot", "leaf")]


def test_snapping_blended_ids_never_gives_another_class(tmp_path):
    truth = np.uint8([[0, 1], [2, 255]]).repeat(40, 0).repeat(40, 1)
    put(tmp_path / "images/a.png", truth)
    blended = Image.fromarray(truth).filter(ImageFilter.GaussianBlur(0.6))
    put(tmp_path / "masks/a.png", np.asarray(blended))
    found = training_split(tmp_path, snap_masks=True)[0][1]
    assert np.unique(found).tolist() == [0, 1, 2, 255]
    assert np.mean(found == truth) > 0.93
    assert np.mean((found != truth) & (found != 255)) < 0.01


def test_small_ids_in_a_jpeg_are_not_snapped(tmp_path):
    put(tmp_path / "images/a.png", ITEMS[0].image)
    put(tmp_path / "masks/a.jpg", ITEMS[0].labels)
    assert "beyond repair" in reading(tmp_path, snap_masks=True)


def test_eval_matches_names_however_they_are_spaced(tmp_path):
    written(tmp_path, text="_background_\nPotted plant\ntv/monitor")
    found = reading(tmp_path, ModelSpec(VOC_CLASSES))
    assert found == renamed("background", "pottedplant", "tvmonitor")


def test_default_colours_are_far_apart_except_for_vocs_classes():
    palette = np.array([*ModelSpec([f"c{n}" for n in range(20)]).palette, VOC_COLOURS[255]])
    assert min(np.abs(a - b).max() for a, b in itertools.combinations(palette, 2)) >= 70
    assert ModelSpec(VOC_CLASSES).palette == VOC_COLOURS[:21]


@pytest.mark.parametrize(
    "text", ["['background', 'leaf', 'spot']", "id,trainId,name\n0,0,background\n1,2,a\n2,1,b"]
)
def test_an_unusable_class_file_is_a_fault_where_images_are_numbered(tmp_path, text):
    WRITERS["split first"](tmp_path, items_named(lambda number, place: str(number)))
    (tmp_path / "classes.txt").unlink()
    put(tmp_path / "labels.txt", text)
    assert "labels.txt is no usable class file" in reading(tmp_path)


def test_an_unknown_heading_does_not_shift_the_names(tmp_path):
    written(tmp_path, text="Klasse\nbackground\nleaf\nspot")
    fault = reading(tmp_path)
    assert "If 'Klasse' is a heading, remove that line" in fault
    assert isinstance(reading(tmp_path, **advised(fault)[0]), dict)


def test_one_line_of_text_is_no_class_file(tmp_path):
    written(tmp_path, name="ATTRIBUTION.txt", text="Taken by the clinic")
    assert isinstance(reading(tmp_path), dict)
