"""One small data set, written in every layout and mask form, must decode to the same labels."""

import json
import unicodedata

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from fcnkit import InputError
from fcnkit.core.voc import VOC_CLASSES, VOC_COLOURS
from fcnkit.data.dataset import read_dataset, scan_dataset
from fcnkit.data.finding import photographs
from fcnkit.data.options import DataOptions
from fcnkit.runtime.segmentation import palette_image
from fcnkit.workflows.tiny_model import noise
from tests.helpers import real_data

NAMES = ("background", "café", "stop sign")
COLOURS = ((0, 0, 0), (250, 50, 83), (51, 221, 255))
SPLITS = {"train": ["a 1", "é2", "v1.3"], "val": ["d4"]}
STEMS = [stem for stems in SPLITS.values() for stem in stems]


def labels_of(stem):
    labels, shift = np.zeros((40, 60), np.uint8), 3 * STEMS.index(stem)
    labels[4:30, shift + 2 : shift + 30] = 1
    labels[10:20, shift + 10 : shift + 20] = 2
    return labels


def grey(labels):
    return Image.fromarray(labels)


def painted(colours, mode):
    return lambda labels: palette_image(labels, colours).convert(mode)


def clear_background(labels):
    colours = np.uint8([(255, 255, 255, 0), *((*colour, 128) for colour in VOC_COLOURS[1:3])])
    return Image.fromarray(colours[labels])


FORMS = {
    "palette": painted(VOC_COLOURS[:3], "P"),
    "other palette": painted(COLOURS, "P"),
    "grey": grey,
    "16-bit": lambda labels: grey(labels.astype(np.uint16)),
    "sparse 16-bit": lambda labels: grey(labels * np.uint16(3000)),
    "grey as RGB": lambda labels: grey(labels).convert("RGB"),
    "spread grey as RGB": lambda labels: grey(labels * 100).convert("RGB"),
    "VOC RGB": painted(VOC_COLOURS[:3], "RGB"),
    "VOC RGBA": painted(VOC_COLOURS[:3], "RGBA"),
    "own colours": painted(sorted(COLOURS), "RGB"),
    "transparent": clear_background,
}
TWO_CLASS_FORMS = {
    "1-bit": lambda labels: grey(labels > 0),
    "0/255": lambda labels: grey((labels > 0) * np.uint8(255)),
    "0/255 as RGB": lambda labels: grey((labels > 0) * np.uint8(255)).convert("RGB"),
    "alpha alone": lambda labels: grey(np.uint8([(0, 0, 0, 0), (0, 0, 0, 255)])[np.sign(labels)]),
    "1-bit beside 0/255": lambda labels: grey(labels > 0).convert("1" if labels[5, 2] else "L"),
}


def write(root, image, mask=None, form=grey, texts=None):
    """`image` and `mask` are patterns of paths. Text is saved as Windows tools save it."""
    for split, stems in SPLITS.items():
        for stem in stems:
            picture = Image.fromarray(noise((40, 60), STEMS.index(stem)))
            for pattern, content in ((image, picture), (mask, form(labels_of(stem)))):
                if pattern:
                    names = {"split": split, "valid": split.replace("val", "valid"), "stem": stem}
                    path = root / unicodedata.normalize("NFD", pattern.format(**names))
                    path.parent.mkdir(parents=True, exist_ok=True)
                    content.save(path)
                    path.with_name(f"._{path.name}").write_text("junk")
                    path.with_name(".DS_Store").write_text("junk")
    for name, lines in (texts or {}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(
            "".join(["\ufeff", *(f" {line} \r\n\r\n" for line in lines)]).encode()
        )
    return root


def decoded(root, **options):
    dataset = read_dataset(DataOptions(root, **options), ["train", "val"])
    found = {}
    for split in dataset.splits.values():
        for pair, (_, labels) in zip(split.pairs, split, strict=True):
            name = unicodedata.normalize("NFC", pair.image.stem)
            found[next(stem for stem in STEMS if stem in name)] = labels
    return dataset, found


def assert_right(found, change=lambda labels: labels):
    assert sorted(found) == sorted(STEMS)
    for stem, labels in found.items():
        assert np.array_equal(labels, change(labels_of(stem))), stem


VOC = "JPEGImages/{stem}.JPG", "SegmentationClass/{stem}.png"
LISTS = {f"ImageSets/Segmentation/{split}.txt": stems for split, stems in SPLITS.items()}
LABEL_MAP = ["# label:color_rgb:parts:actions"]
LABEL_MAP += [f"{name}:{r},{g},{b}::" for name, (r, g, b) in zip(NAMES, COLOURS, strict=True)]
TABLE = ["Pixel Value, Class", *(f"{value}, {name}" for value, name in enumerate(NAMES))]
DEEP = "x/VOCdevkit/VOC2012/"
LAYOUTS = {
    "VOC": (*VOC, FORMS["palette"], LISTS),
    "deep VOC": (
        *(DEEP + each for each in VOC),
        grey,
        {DEEP + key: val for key, val in LISTS.items()},
    ),
    "labelme": (*VOC, FORMS["palette"], {"class_names.txt": NAMES}),
    "CVAT": (
        *VOC,
        painted(COLOURS, "RGB"),
        {"labelmap.txt": LABEL_MAP, "ImageSets/Segmentation/default.txt": STEMS},
    ),
    "Roboflow": (
        "{valid}/{stem}.jpg",
        "{valid}/{stem}_mask.png",
        grey,
        {"train/_classes.csv": TABLE, "valid/_classes.csv": TABLE},
    ),
    "flat": ("images/{stem}.webp", "masks/{stem}.PNG"),
    "flat with lists": (
        "Images/{stem}.bmp",
        "Labels/{stem}.tif",
        grey,
        {f"{key}.txt": val for key, val in SPLITS.items()},
    ),
    "split first": ("{split}/images/{stem}.png", "{split}/masks/{stem}.png"),
    "split last": ("img_dir/{split}/{stem}.tiff", "ann_dir/{split}/{stem}.png"),
    "CamVid": ("{split}/{stem}.png", "{split}annot/{stem}.png"),
    "joined words": ("{split}_images/{stem}.png", "{split}_masks/{stem}_mask.png"),
    "suffix": ("{stem}.jpg", "{stem}_mask.png"),
    "prefix": ("images/image_{stem}.jpg", "masks/mask_{stem}.png"),
    "two extensions": ("images/{stem}.jpg", "annotations/{stem}.jpg.png"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(tmp_path, layout):
    if layout == "labelme":
        write(tmp_path, "SegmentationClassVisualization/{stem}.jpg")
    dataset, found = decoded(write(tmp_path, *LAYOUTS[layout]))
    assert_right(found)
    if layout in ("labelme", "CVAT", "Roboflow"):
        assert dataset.spec.classes == NAMES
        assert layout in dataset.layout.kind
    if layout == "CVAT":
        assert dataset.spec.palette == COLOURS
    if not dataset.spec.held_out:
        assert [pair.name.split("/")[-1] for pair in dataset.splits["val"].pairs] == SPLITS["val"]
        assert photographs(tmp_path) == [pair.image for pair in dataset.splits["train"].pairs]
    states_a_split = "ist" in layout or "VOC" in layout or "{split}" in LAYOUTS[layout][0]
    assert bool(dataset.spec.held_out) != (states_a_split or layout == "Roboflow")


@pytest.mark.parametrize("form", [*FORMS, *TWO_CLASS_FORMS])
def test_every_mask_form_also_when_a_model_reads_it_again(tmp_path, form):
    write(tmp_path, *VOC, (FORMS | TWO_CLASS_FORMS)[form], LISTS)
    dataset, found = decoded(tmp_path)
    assert_right(found, np.sign if form in TWO_CLASS_FORMS else np.asarray)
    again = read_dataset(DataOptions(tmp_path), ["val"], dataset.spec).splits["val"]
    assert np.array_equal(again[0][1], found["d4"])
    assert (dataset.spec.palette == COLOURS) == (form == "other palette")


def test_any_other_layout_is_named_with_options(tmp_path):
    write(tmp_path, "shots/{stem}.jpg", "drawn/{stem}.png")
    with pytest.raises(InputError, match="--images and --masks"):
        decoded(tmp_path / "shots")
    assert_right(decoded(tmp_path)[1])
    assert_right(decoded(None, images=tmp_path / "shots", masks=tmp_path / "drawn")[1])
    assert_right(decoded(tmp_path, images="shots", masks="drawn")[1])


def test_a_cvat_export_without_its_images(tmp_path):
    write(tmp_path, "frames/{stem}.jpg")
    export = write(tmp_path / "export", None, *LAYOUTS["CVAT"][1:])
    with pytest.raises(InputError, match="--images"):
        decoded(export)
    assert_right(decoded(export, images=tmp_path / "frames")[1])


def test_cityscapes(tmp_path):
    image, mask = (
        "leftImg8bit/{split}/ulm/{stem}_leftImg8bit.png",
        "gtFine/{split}/ulm/{stem}_gtFine_",
    )
    write(tmp_path, image, mask + "labelIds.png", lambda labels: grey(np.uint8([7, 8, 4])[labels]))
    write(tmp_path, None, mask + "color.png", FORMS["VOC RGB"])
    dataset, found = decoded(tmp_path)
    assert_right(found, np.uint8([0, 1, 255]).take)
    assert (len(dataset.spec.classes), dataset.spec.classes[13]) == (19, "car")


def polygon(region):
    rows, columns = np.nonzero(region)
    left, top, right, bottom = map(
        int, (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    )
    return [[left, top, right, top, right, bottom, left, bottom], [1, 1, 2, 2]]


def packed_runs(region):
    runs = coco_mask.encode(np.asfortranarray(region, np.uint8))
    return runs | {"counts": runs["counts"].decode()}


def listed_runs(region):
    changes = np.flatnonzero(np.diff(region.T.ravel(), prepend=False))
    return {"size": region.shape, "counts": np.diff([0, *changes, region.size]).tolist()}


def write_coco(root, outline, crowd=0):
    write(root, "{split}2017/{stem}.jpg")
    (root / "annotations").mkdir()
    for split, stems in SPLITS.items():
        document = {
            "categories": [
                {"id": 0, "name": "project"},
                *(
                    {"id": 7 * label, "name": NAMES[label], "supercategory": "project"}
                    for label in (2, 1)
                ),
            ],
            "images": [
                {"id": stem, "file_name": f"{stem}.jpg", "height": 40, "width": 60}
                for stem in stems
            ],
            "annotations": [  # the larger comes last, and covers the smaller
                {
                    "image_id": stem,
                    "category_id": 7 * label,
                    "iscrowd": crowd,
                    "segmentation": outline(labels_of(stem) >= label),
                }
                for stem in stems
                for label in (2, 1)
            ],
        }
        (root / f"annotations/instances_{split}2017.json").write_text(
            json.dumps(document), "utf-8-sig"
        )
    return root


@pytest.mark.parametrize(("outline", "crowd"), [(polygon, 0), (packed_runs, 0), (listed_runs, 1)])
def test_coco(tmp_path, outline, crowd):
    dataset, found = decoded(write_coco(tmp_path, outline, crowd))
    assert_right(found)
    assert (dataset.spec.classes, len(dataset.splits["val"])) == (NAMES, 1)


@pytest.mark.parametrize(
    "outline",
    [
        {"size": [40, 60], "counts": [5, 9]},
        {"size": [40, 60], "counts": "59"},
        [[0, 0, 1e9, 0, 0, 5]],
    ],
)
def test_a_damaged_coco_outline_is_a_fault(tmp_path, outline):
    faults = scan_dataset(DataOptions(write_coco(tmp_path, lambda _: outline))).faults
    assert ["damaged outline" in fault for fault in faults] == [True] * 4


@pytest.mark.parametrize(
    ("name", "kind", "counts", "second"),
    [
        ("voc-subset", "Pascal VOC", [311, 161], VOC_CLASSES[1]),
        ("roboflow-export", "Roboflow", [24, 8, 8], "cabinet"),
        ("labelme-export", "labelme", [2, 1], "aeroplane"),
    ],
)
def test_real_exports(name, kind, counts, second):
    dataset = scan_dataset(DataOptions(real_data(name)))
    assert (dataset.faults, dataset.spec.classes[1]) == ([], second)
    assert kind in dataset.layout.kind
    assert [len(split) for split in dataset.splits.values()] == counts


def test_splits_that_are_named_in_other_ways(tmp_path):
    paths = {
        f"{split}.txt": [f"./images/{stem}.jpg masks/{stem}.png" for stem in stems]
        for split, stems in SPLITS.items()
    }
    for place, layout in enumerate(
        [
            ("images/{split}2017/{stem}.jpg", "annotations/{split}2017/{stem}.png"),
            ("images/{stem}.jpg", "masks/{stem}.png", grey, paths),
            ("{split}/images/{stem}.jpg", "{split}/images/{stem}_segmentation.png"),
        ]
    ):
        dataset, found = decoded(write(tmp_path / str(place), *layout))
        assert_right(found)
        assert not dataset.spec.held_out


@pytest.mark.parametrize(
    ("form", "name", "lines"),
    [
        (
            lambda labels: grey(np.uint8([9, 255, 70])[labels]),
            "class_dict.csv",
            ["name,r,g,b", "a,9,9,9", "b,255,255,255", "c,70,70,70"],
        ),
        (
            painted(COLOURS, "RGB"),
            "label_colors.txt",
            [f"{r} {g} {b}\t{r}x" for r, g, b in COLOURS],
        ),
        (lambda labels: grey(labels * 3), "classes.txt", ["3 b", "6 c", "0 a"]),
        (lambda labels: palette_image(2 - labels, COLOURS[::-1]), "labelmap.txt", LABEL_MAP),
        (painted([(255, 255, 255), (0, 0, 250), (250, 0, 0)], "RGB"), "notes.txt", []),
    ],
)
def test_what_a_class_file_says_outranks_the_masks_own_order(tmp_path, form, name, lines):
    dataset, found = decoded(write(tmp_path, *VOC, form, LISTS | {name: lines}))
    assert_right(found)
    (tmp_path / name).unlink()
    if name.startswith("label"):  # the model remembers its colours
        again = read_dataset(DataOptions(tmp_path), ["val"], dataset.spec).splits["val"]
        assert np.array_equal(again[0][1], found["d4"])
