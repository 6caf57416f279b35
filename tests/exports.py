"""One labelled set, written as each tool exports it, and read back."""

import json
import re
import shlex
from dataclasses import dataclass
from functools import partial
from xml.sax.saxutils import quoteattr

import numpy as np
from PIL import Image

from fcnkit import InputError
from fcnkit.data.dataset import scan_dataset
from fcnkit.data.options import DataOptions
from fcnkit.workflows.tiny_model import noise

HEIGHT, WIDTH = 24, 32
CLASSES = ("background", "leaf", "spot")
COLOURS = ((0, 0, 0), (250, 50, 83), (51, 221, 255))


@dataclass(frozen=True)
class Item:
    """A leaf with a spot on it. No two items have the same labels."""

    number: int
    split: str
    name: str

    @property
    def boxes(self):
        """Each class's left, top, right and bottom."""
        return {1: (2 + self.number, 2, 20 + self.number, 20), 2: (14, 6, 18, 8 + self.number)}

    @property
    def labels(self):
        labels = np.zeros((HEIGHT, WIDTH), np.uint8)
        for label, (left, top, right, bottom) in self.boxes.items():
            labels[top:bottom, left:right] = label
        return labels

    @property
    def image(self):
        return noise((HEIGHT, WIDTH), self.number)

    def corners(self, label, inside=0):
        left, top, right, bottom = self.boxes[label]
        right, bottom = right - inside, bottom - inside
        return [[left, top], [right, top], [right, bottom], [left, bottom]]


def items_named(name=lambda number, place: f"p{number}", splits=("train", "val", "test")):
    """`place` counts within a split."""
    places = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0), (2, 1)]
    return [
        Item(number, splits[split], name(number, place))
        for number, (split, place) in enumerate(places)
    ]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def put_all(root, items, pattern, content=lambda item: item.image):
    return [
        put(root / pattern.format(split=item.split, id=item.name), content(item)) for item in items
    ]


def by_split(items):
    return {item.split: [each for each in items if each.split == item.split] for item in items}


def folders(images, masks, root, items, lists=None, class_file="classes.txt"):
    put_all(root, items, images)
    put_all(root, items, masks, lambda item: item.labels)
    put(root / class_file, "\n".join(CLASSES))
    for split, own in by_split(items).items() if lists else ():
        put(root / lists.format(split=split), "\n".join(item.name for item in own))


def cvat_masks(images, masks, lists, entry, root, items):
    put_all(root, items, images)
    put_all(root, items, masks, lambda item: np.uint8(COLOURS)[item.labels])
    rows = [f"{r} {g} {b} {name}" for name, (r, g, b) in zip(CLASSES, COLOURS, strict=True)]
    put(root / "label_colors.txt", "\n".join(rows[1:]))
    for split, own in by_split(items).items():
        lines = [entry.format(split=split, id=item.name) for item in own]
        put(root / lists.format(split=split), "\n".join(lines))


def cityscapes(root, items):
    put_all(root, items, "imgsFine/leftImg8bit/{split}/{id}_leftImg8bit.png")
    for end in ("labelIds", "instanceIds"):
        put_all(root, items, f"gtFine/{{split}}/{{id}}_gtFine_{end}.png", lambda item: item.labels)
    put(root / "label_colors.txt", "250 50 83 leaf\n51 221 255 spot\n61 245 61 unused")


def per_class(masks, root, items):
    put_all(root, items, "{split}/images/{id}.png")
    for label in (1, 2):
        pattern = masks.replace("{class}", CLASSES[label])
        put_all(root, items, pattern, lambda item, n=label: (item.labels >= n) * np.uint8(255))


def coco(images, file, root, items):
    put_all(root, items, images)
    for split, own in by_split(items).items():
        document = {
            "categories": [{"id": 5 + label, "name": CLASSES[label]} for label in (1, 2)],
            "images": [
                {
                    "id": item.number,
                    "file_name": f"{item.name}.png",
                    "height": HEIGHT,
                    "width": WIDTH,
                }
                for item in own
            ],
            "annotations": [
                {
                    "image_id": item.number,
                    "category_id": 5 + label,
                    "iscrowd": label - 1,
                    "segmentation": [np.ravel(item.corners(label)).tolist()],
                }
                for item in own
                for label in (2, 1)
            ],
        }
        put(root / file.format(split=split), document)


def cvat_xml(root, items):
    put_all(root, items, "images/{split}/{id}.png")
    text = "<annotations><version>1.1</version>"
    for item in items:
        name = quoteattr(f"{item.name}.png")
        text += f'<image name={name} subset="{item.split}" width="{WIDTH}" height="{HEIGHT}">'
        for label in (2, 1):
            points = ";".join(f"{x},{y}" for x, y in item.corners(label))
            text += f'<polygon label="{CLASSES[label]}" points="{points}" z_order="{label}"/>'
        text += "</image>"
    put(root / "annotations.xml", text + "</annotations>")


def labelme(images, files, root, items):
    def document(item):
        shapes = [{"label": CLASSES[n], "points": item.corners(n, inside=1)} for n in (1, 2)]
        return {"shapes": shapes, "imagePath": f"..\\old\\{item.name}.png", "imageData": None}

    put_all(root, items, images)
    put_all(root, items, files, document)


def yolo(images, files, root, items):
    def rows(item):
        points = (np.divide(item.corners(n), (WIDTH, HEIGHT)).ravel().round(6) for n in (2, 1))
        return "\n".join(" ".join(map(str, [1 - n, *each])) for n, each in enumerate(points))

    put_all(root, items, images)
    put_all(root, items, files, rows)
    folder = images.rpartition("/")[0]
    lines = [
        f"{key}: /content/{folder.format(split=split)}"
        for key, split in zip(("train", "val", "test"), by_split(items), strict=False)
    ]
    put(root / "data.yaml", "\n".join([*lines, "names: [leaf, spot]"]))


VOC = "JPEGImages/{id}.png", "SegmentationClass/{id}.png"
# Those that keep every split in one folder, and so need names that differ.
FLAT = {
    "VOC": partial(folders, *VOC, lists="ImageSets/Segmentation/{split}.txt"),
    "CVAT masks": partial(cvat_masks, *VOC, "ImageSets/Segmentation/{split}.txt", "{id}"),
    "lists": partial(folders, "images/{id}.png", "gt/{id}.png", lists="lists/{split}_list.txt"),
    "split in the name": partial(folders, "images/{split}_{id}.png", "masks/{split}_{id}.png"),
    "flat COCO": partial(coco, "images/{id}.png", "{split}.json"),
}
WRITERS = FLAT | {
    "split first": partial(folders, "{split}/images/{id}.png", "{split}/masks/{id}.png"),
    "split last": partial(folders, "img_dir/{split}/{id}.bmp", "ann_dir/{split}/{id}.tif"),
    "split in a word": partial(folders, "{split}Data/img/{id}.png", "{split}Data/gt/{id}.gif"),
    "long names": partial(folders, "S1_{split}_Input/{id}.png", "S1_{split}_GT/{id}_seg.png"),
    "suffix": partial(folders, "{split}/{id}.png", "{split}/{id}_mask.png"),
    "two suffixes": partial(folders, "{split}/{id}_sat.png", "{split}/{id}_osm.png"),
    "prefixes": partial(folders, "{split}/x/raw-{id}.png", "{split}/y/drawn-{id}.png"),
    "extension": partial(
        folders, "{split}/{id}.bmp", "{split}/{id}.png", class_file="a/labels.txt"
    ),
    "folder for each": partial(folders, "{split}/{id}/img.png", "{split}/{id}/label.png"),
    "CamVid": partial(
        cvat_masks,
        *("{split}/{id}.png", "{split}annot/{id}.png", "{split}.txt"),
        '"/{split}/{id}.png" "{split}annot/{id}.png"',
    ),
    "Cityscapes": cityscapes,
    "folder for each class": partial(per_class, "{split}/masks/{class}/{id}.png"),
    "file for each class": partial(per_class, "{split}/masks/{id}_{class}.png"),
    "COCO": partial(coco, "{split}2017/{id}.png", "annotations/instances_{split}2017.json"),
    "Roboflow COCO": partial(coco, "{split}/{id}.png", "{split}/_annotations.coco.json"),
    "CVAT XML": cvat_xml,
    "labelme": partial(labelme, "{split}/{id}.png", "{split}/{id}.json"),
    "labelme apart": partial(labelme, "images/{split}/{id}.png", "json/{split}/{id}.json"),
    "YOLO": partial(yolo, "images/{split}/{id}.png", "labels/{split}/{id}.txt"),
    "Roboflow YOLO": partial(yolo, "{split}/images/{id}.png", "{split}/labels/{id}.txt"),
}


def expected(items):
    names = dict(zip(by_split(items), ("train", "val", "test"), strict=False))
    return {
        item.image.tobytes(): (names[item.split], np.take(CLASSES, item.labels).tolist())
        for item in items
    }


def reading(root, model=None, **options):
    """Each image's split and its pixels' class names, or else the faults as one text."""
    try:
        dataset = scan_dataset(DataOptions(root, **options), model=model)
    except InputError as error:
        return str(error)
    if dataset.faults:
        return "\n".join(dataset.faults)
    names = np.array([*dataset.spec.classes, *["void"] * 256])
    return {
        image.tobytes(): (name, names[labels].tolist())
        for name, split in dataset.splits.items()
        for image, labels in split
    }


def advised(fault):
    """Each option that a fault offers."""
    pairs = re.findall(r"--(masks|images|classes|ignore-index) ('[^']*'|[^\s;]*[^\s;,])", fault)
    return [
        {name.replace("-", "_"): int(value) if name == "ignore-index" else shlex.split(value)[0]}
        for name, value in pairs
        if name != "ignore-index" or re.fullmatch(r"-?\d+", value)
    ]
