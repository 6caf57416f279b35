"""Splits are never merged, and `eval` says when its score may be too high."""

import shutil
from functools import partial

import numpy as np
import pytest

from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions
from fcnkit.workflows.tiny_model import noise
from tests.exports import VOC, WRITERS, expected, folders, items_named, put, put_all, reading
from tests.helpers import edited, fcnkit, training_split

ITEMS = items_named()
flat = partial(folders, "images/{id}.png", "masks/{id}.png")


def counts(root, names=("train", "val", "test"), model=None, **options):
    splits = read_dataset(DataOptions(root, **options), names, model).splits
    return [len(split) for split in splits.values()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("meta.csv", "\n".join([",file,set", *(f"{i.number},{i.name},{i.split}" for i in ITEMS)])),
        ("a/splits.json", {i.split: [j.name for j in ITEMS if j.split == i.split] for i in ITEMS}),
    ],
)
def test_one_file_gives_every_images_split(tmp_path, name, content):
    flat(tmp_path, ITEMS)
    put(tmp_path / name, content)
    assert reading(tmp_path) == expected(ITEMS)


def test_a_table_with_a_title_and_a_row_with_no_split(tmp_path):
    flat(tmp_path, ITEMS)
    rows = ["Our images", "sep=;", "file;set", *(f"{i.name};{i.split}" for i in ITEMS)]
    put(tmp_path / "meta.csv", "\n".join(rows))
    assert reading(tmp_path) == expected(ITEMS)
    put(tmp_path / "meta.csv", "\n".join([*rows[:-1], "p6;tets"]))
    assert "'p6;tets', which gives no split" in reading(tmp_path)


def test_a_log_is_no_list_of_numbered_images(tmp_path):
    items = items_named(lambda number, _: str(number))
    WRITERS["split first"](tmp_path, items)
    put(tmp_path / "train_log.txt", "1 0.53\n2 0.41\n3 0.38")
    assert reading(tmp_path) == expected(items)


def test_splits_that_cannot_be_read_are_a_fault(tmp_path):
    flat(tmp_path, ITEMS)
    put(tmp_path / "train_test_split.txt", "\n".join(f"{i.name} {i.number % 2}" for i in ITEMS))
    assert "may give the images' splits" in reading(tmp_path)
    (tmp_path / "train_test_split.txt").unlink()
    for fold in (0, 1):
        put(tmp_path / f"fold{fold}/val.txt", f"p{fold}")
    assert "both list val" in reading(tmp_path)


def test_an_image_in_two_lists_is_not_trained_on(tmp_path):
    WRITERS["VOC"](tmp_path, ITEMS)
    put(tmp_path / "ImageSets/Segmentation/trainval.txt", "p0\np1\np2\np3\np4")
    put(tmp_path / "ImageSets/Main/val.txt", "p0")
    assert counts(tmp_path, ["trainval"], training_split(tmp_path).spec) == [5]
    put(tmp_path / "ImageSets/Segmentation/train.txt", "p0\np1\np2\np3\np6")
    assert reading(tmp_path) == expected(ITEMS)


def test_cvat_lists_frames_that_have_no_mask(tmp_path):
    WRITERS["CVAT masks"](tmp_path, ITEMS)
    (tmp_path / VOC[1].format(id="p0")).unlink()
    assert reading(tmp_path) == expected(ITEMS[1:])


def test_a_pair_never_crosses_splits(tmp_path):
    WRITERS["split first"](tmp_path, ITEMS)
    (tmp_path / "val/images/p3.png").rename(tmp_path / "train/images/p3.png")
    assert "p3.png has no image" in reading(tmp_path)


def test_which_words_are_splits(tmp_path):
    for name, splits in [
        ("a", ("train", "val", "eval")),
        ("b", ("train/valve", "val/train", "test")),
    ]:
        items = items_named(splits=splits)
        WRITERS["split last"](tmp_path / name, items)
        assert reading(tmp_path / name) == expected(items)
    flat(
        tmp_path / "c", items_named(lambda number, _: f"test_tube_{number}" if number else "flask")
    )
    assert sum(counts(tmp_path / "c", ["train", "val"])) == 7


def test_labelled_test_images_are_not_trained_on_for_want_of_others(tmp_path):
    WRITERS["split first"](tmp_path, ITEMS[5:])
    assert sum(counts(tmp_path, ["train", "val"])) == 2
    put_all(tmp_path, ITEMS[:3], "{split}/images/{id}.png")
    assert "'train' of" in reading(tmp_path)


def test_patterns_outrank_what_is_recognised_and_the_model_remembers_them(tmp_path, monkeypatch):
    WRITERS["CVAT XML"](tmp_path, ITEMS)
    for label, name in [(1, "big_leaf"), (2, "spot")]:
        region = lambda item, label=label: np.uint8(item.labels >= label).repeat(2, 0).repeat(2, 1)  # noqa: E731
        put_all(tmp_path, ITEMS, f"new/{{split}}-{{id}}_{name}.png", region)
    options = {"images": "images/{split}/{id}.*", "masks": "new/{split}-{id}_{class}.png"}
    options |= {"classes": "background,leaf,spot", "resize_masks": True}
    assert reading(tmp_path, **options) == expected(ITEMS)
    model = training_split(tmp_path, **options).spec
    assert str(tmp_path) not in str(model.to_dict())
    assert reading(tmp_path, model) == expected(ITEMS)
    monkeypatch.chdir(tmp_path)
    WRITERS["COCO"](tmp_path / "other", ITEMS[1:])
    assert reading(tmp_path / "other", model) == expected(ITEMS[1:])


def test_check_gives_every_file_one_role(tmp_path):
    data = tmp_path / "data"
    WRITERS["VOC"](data, ITEMS)
    put(data / "JPEGImages/new.png", noise((9, 9), 0))
    put(data / "notes.md", "")
    done = fcnkit("check", data, "-o", tmp_path / "sheet.jpg", "--json").json
    roles = {(each["role"], each["pattern"]): each["count"] for each in done["files"]}
    assert sum(roles.values()) == sum(path.is_file() for path in data.rglob("*"))
    assert roles["mask", "SegmentationClass/p*.png"] == roles["image", "JPEGImages/p*.png"] == 7
    assert roles["unlabelled image", "JPEGImages/new.png"] == roles["left over", "notes.md"] == 1


def near_copies(root, count, others=0):
    for number in range(count + others):
        image = noise((8, 8), max(number - count + 1, 0)).repeat(8, 0).repeat(8, 1)
        put(root / f"images/f{99 - number}.png", image // 2 + noise((64, 64), number) // 16)
        put(root / f"masks/f{99 - number}.png", np.uint8(np.tri(64)))
    return read_dataset(DataOptions(root), ["train", "val"])


def test_our_split_keeps_near_copies_together_or_says_that_it_cannot(tmp_path):
    splits = near_copies(tmp_path / "a", 40, others=1).splits
    assert ([pair.name for pair in splits["val"].pairs], len(splits["train"])) == (["f59"], 40)
    near_copies(tmp_path / "b", 20)
    notes = str(fcnkit("check", tmp_path / "b", "-o", tmp_path / "b.jpg", "--json").json["notes"])
    assert "no clean split" in notes
    assert "one side" not in notes


@pytest.fixture
def model(tiny, tmp_path):
    return edited(tiny, tmp_path / "m.onnx", classes=("background", "leaf", "spot", "other"))


def test_eval_warns_of_copies_in_its_output_json_and_report(model, tmp_path):
    data = tmp_path / "data"
    WRITERS["split first"](data, ITEMS)
    assert fcnkit("eval", model, data, "--json").json["warnings"] == []
    shutil.copy(data / "train/images/p0.png", data / "val/images/p3.png")
    (warning,) = fcnkit("eval", model, data, "--json").json["warnings"]
    assert warning.startswith("1 images are in both train and val")
    assert warning in fcnkit("eval", model, data, "--report", tmp_path / "r.html").out
    assert warning in (tmp_path / "r.html").read_text()


def test_eval_scores_test_when_there_is_no_val(model, tmp_path):
    WRITERS["split first"](tmp_path / "data", [item for item in ITEMS if item.split != "val"])
    done = fcnkit("eval", model, tmp_path / "data", "--json").json
    assert (done["split"], done["images"], done["warnings"]) == ("test", 2, [])
    done = fcnkit("eval", model, tmp_path / "data", "--split", "train", "--json").json
    assert "training images" in done["warnings"][0]


def test_predictions_are_no_truth_until_they_are_corrected(model, tmp_path):
    data = tmp_path / "data"
    flat(data, ITEMS)
    fcnkit("predict", model, data / "images", "-o", data / "guessed")
    assert "model-labelled" not in fcnkit("eval", model, data).out
    done = fcnkit("eval", model, data, "--masks", "guessed", "--classes", "4", "--json").json
    assert "7 masks of all are model-labelled" in done["warnings"][0]
    put(data / "guessed/p0.png", ITEMS[1].labels)
    assert "--masks 'guessed/{id}.png'" in fcnkit("eval", model, data, status=2).err


def test_export_renames_the_classes_and_eval_still_knows_the_data(demo_checkpoint, tmp_path):
    data, renamed = demo_checkpoint.parent / "shapes", tmp_path / "renamed.onnx"
    fcnkit("export", demo_checkpoint, "-o", renamed, "--classes", "none,round,square,pointed")
    before, after = (
        fcnkit("eval", model, data, "--json").json["iou"]
        for model in (demo_checkpoint.with_suffix(".onnx"), renamed)
    )
    assert (list(after), after["square"]) == (["none", "round", "square", "pointed"], before["box"])
    assert (
        "has 4"
        in fcnkit("export", demo_checkpoint, "-o", renamed, "--classes", "a,b", status=2).err
    )


NAMES = {split: [i.name for i in ITEMS if i.split == split] for split in ("train", "val", "test")}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("splits.yaml", "\n".join(f"{key}: [{', '.join(each)}]" for key, each in NAMES.items())),
        ("splits.json", {i.name: i.split for i in ITEMS}),
        ("a.json", {key: [{"image": f"images/{i}.png"} for i in NAMES[key]] for key in NAMES}),
        ("a.csv", "\n".join(["name,is_test", *(f"{i.name},{i.split == 'test'}" for i in ITEMS)])),
        ("train_test_split.xlsx", "PK"),
    ],
)
def test_splits_in_a_form_that_is_not_read_are_a_fault(tmp_path, name, content):
    flat(tmp_path, ITEMS)
    put(tmp_path / name, content)
    assert f"{name} may give the images' splits" in reading(tmp_path)


def test_settings_and_logs_give_no_splits(tmp_path):
    flat(tmp_path, items_named(lambda number, place: str(number)))
    put(tmp_path / "split_config.json", {"train": 0.8, "val": 0.2})
    put(tmp_path / "history.json", {"epoch": list(range(9)), "train": [0.5], "val": [0.6]})
    assert isinstance(reading(tmp_path), dict)
