"""Under any names and among any other files, a data set is read exactly or has a fault."""

import os
import random

import numpy as np
import pytest

from fcnkit.workflows.tiny_model import noise
from tests import exports
from tests.exports import FLAT, WRITERS, advised, expected, items_named, put, put_all, reading
from tests.helpers import training_split

SEEDS = int(os.environ.get("FCNKIT_TEST_SEEDS", 4))
NAMES = [
    lambda number, place: str(number + 8),
    lambda number, place: f"IMG_{number:04}",
    lambda number, place: f"café {number} (1)",
    lambda number, place: f"v1.{number}_jpg.rf.{number * 7919:x}ab",
    lambda number, place: ["ant", "bee", "cow", "dog", "eel", "fox", "gnu"][number],
    lambda number, place: f"face_mask_{number}",
    lambda number, place: "x" + "_1" * number,
]
REPEATED_NAMES = [lambda number, place: f"frame_{place:06}", lambda number, place: str(place)]
SPLITS = [
    ("train", "val", "test"),
    ("Train", "Validation", "Test"),
    ("training", "eval", "testing"),
    ("train", "valid", "test"),
]
OUTER_FOLDERS = ["", "export", "my_test_set", "segmentation masks/v2"]
LOGO = np.uint8(np.tri(9) * 255)
HARMLESS = [
    lambda root, items: put(root / "README.txt", "train: 3\nval: 2\n"),
    lambda root, items: put(root / "docs/logo.png", LOGO),
    lambda root, items: put(root / "preview.jpg", noise((30, 30), 99)),
    lambda root, items: put(root / "runs/results.csv", "epoch,train loss\n1,0.5\n2,0.4\n"),
    lambda root, items: put(root / "training_log.txt", "started\nstopped\n"),
    lambda root, items: put(root / "config.json", {"images": "here", "size": 512}),
    lambda root, items: put(root / "__MACOSX/images/a.png", "junk"),
    lambda root, items: put_all(root, items, "overlays/{split}/{id}.png"),
    lambda root, items: put_all(root, items[:3], "more/new {id}.png", lambda _: noise((30, 30), 9)),
]


def _any_file(root, choose, *suffixes):
    return choose(sorted(path for path in root.rglob("*") if path.suffix in suffixes))


def _second_file(root, items, choose):
    path = _any_file(root, choose, ".png", ".tif")
    put(path.with_stem(f"{path.stem}_2"), items[0].labels[::-1])


# After any of these, to read the set as it was would miss something.
HARMFUL = [
    lambda root, items, _: put_all(
        root, items, "redone/{split}/{id}.png", lambda i: i.labels[::-1]
    ),
    lambda root, items, _: (root / "gone").symlink_to(root / "nowhere"),
    lambda root, items, _: put(root / "annotations/task-1-annotation-1-by-1-tag-leaf-0.png", LOGO),
]
# And after these it may be read as it was, less any image that has lost a file.
DAMAGE = [
    _second_file,
    lambda root, items, choose: _any_file(root, choose, ".png", ".bmp").unlink(),
    lambda root, items, _: put(root / "class_map.csv", "id,name\n0,background\n1,spot\n2,leaf"),
    lambda root, items, _: exports.coco("{split}/{id}.png", "{split}.json", root / "b", items),
]


def written(tmp_path, layout, seed):
    dice = random.Random(f"{layout} {seed}")
    names = NAMES if layout in FLAT else NAMES + REPEATED_NAMES
    items = items_named(dice.choice(names), dice.choice(SPLITS))
    root = tmp_path / str(seed) / dice.choice(OUTER_FOLDERS)
    WRITERS[layout](root, items)
    return tmp_path / str(seed), root, items, dice


def settled(data, items):
    """The reading, after following the advice if there are masks for each class."""
    result = reading(data)
    if isinstance(result, str) and "takes each kind as one class" in result:
        (options,) = (each for each in advised(result) if "{class}" in each.get("masks", ""))
        return reading(data, **options)
    return result


@pytest.mark.parametrize("layout", WRITERS)
def test_harmless_files_change_nothing(tmp_path, layout):
    for seed in range(SEEDS):
        data, root, items, dice = written(tmp_path, layout, seed)
        for stray in dice.sample(HARMLESS, 3):
            stray(dice.choice([data, root]), items)
        result = settled(data, items)
        assert not isinstance(result, str), f"{seed}: {result[:500]}"
        assert result == expected(items), seed


@pytest.mark.parametrize("layout", WRITERS)
def test_a_reading_is_exact_or_a_fault(tmp_path, layout):
    for seed in range(SEEDS):
        data, root, items, dice = written(tmp_path, layout, seed)
        damage = dice.choice(HARMFUL + DAMAGE)
        damage(root, items, dice.choice)
        result = reading(data)
        if not isinstance(result, str):
            assert damage not in HARMFUL, seed
            exact = expected(items)
            assert all(exact.get(image) == each for image, each in result.items()), (seed, damage)
            assert len(result) >= len(exact) - 1, seed


@pytest.mark.parametrize("layout", [name for name in WRITERS if "each class" not in name])
def test_the_advice_on_two_sets_of_labels_leads_to_each(tmp_path, layout):
    items = items_named()
    WRITERS[layout](tmp_path, items)
    put_all(tmp_path, items, "second/{split}/{id}.png", lambda item: item.labels[::-1])
    fault = reading(tmp_path)
    results = [fault, *(reading(tmp_path, **options) for options in advised(fault))]
    assert expected(items) in results, str([each for each in results if isinstance(each, str)])


def test_a_second_mask_file_can_be_combined_with_the_first(tmp_path):
    items = items_named()
    put_all(tmp_path, items, "{split}/{id}.png")
    put_all(tmp_path, items, "{split}/{id}_mask.png", lambda item: item.labels == 1)
    put_all(tmp_path, items[:2], "{split}/{id}_mask_1.png", lambda item: item.labels == 2)
    split = training_split(tmp_path, **advised(reading(tmp_path))[-1])
    truth = [items[0].labels > 0, items[1].labels > 0, items[2].labels == 1]
    assert np.array_equal([labels for _, labels in split], truth)


def test_masks_of_one_clip_are_not_paired_with_anothers_frames(tmp_path):
    items = items_named(lambda number, _: f"{number:03}")
    for place, (images, masks) in enumerate(
        [
            ("images/clip1_{id}.png", "masks/clip2_{id}.png"),
            ("images/a/{id}.png", "masks/b/{id}.png"),
        ]
    ):
        exports.folders(images, masks, tmp_path / str(place), items)
        assert "has no image" in reading(tmp_path / str(place))


def test_photos_beside_their_annotations_are_no_masks(tmp_path):
    items = items_named()
    WRITERS["labelme"](tmp_path / "annotated", items)
    WRITERS["VOC"](tmp_path / "converted", items)
    assert reading(tmp_path, masks="annotated") == expected(items)


def test_labelme_that_names_another_image_is_a_fault(tmp_path):
    for name, stated in ("ab", "bb"):
        put(tmp_path / f"{name}.png", items_named()[0].image)
        shape = {"label": "leaf", "points": [[1, 1], [9, 1], [9, 9]]}
        put(tmp_path / f"{name}.json", {"shapes": [shape], "imagePath": f"{stated}.png"})
    assert "correct the imagePath" in reading(tmp_path)


@pytest.mark.parametrize(("width", "name"), [(float("inf"), "leaf"), (9, None)])
def test_coco_with_no_real_size_or_name_is_a_fault(tmp_path, width, name):
    put(tmp_path / "a.png", items_named()[0].image)
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": width, "height": 9}],
        "categories": [{"id": 1, "name": name}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [[1, 1, 8, 1, 8, 8]]}],
    }
    put(tmp_path / "coco.json", document)
    assert "is not whole COCO JSON" in reading(tmp_path)
