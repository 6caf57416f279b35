"""COCO JSON, with polygons or run lengths, drawn by pycocotools.

What no annotation covers is background. Where annotations overlap, the smaller lies on top. A crowd
is its class, below the others: CVAT marks every brushed mask as one. A box with no outline is void.
"""

import json
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from fcnkit.core.errors import InputError
from fcnkit.core.image_files import IMAGE_SUFFIXES
from fcnkit.core.images import Pixels
from fcnkit.core.sizes import MAX_PIXELS, Size
from fcnkit.core.voc import VOID
from fcnkit.data.labels.class_file import ClassList, plain_name
from fcnkit.data.layouts.base import Layout, Pair, Search, missing_image, split_named_in
from fcnkit.data.layouts.outlines import Outline, region_of

MAX_JSON_BYTES = 2 << 30
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_")


@dataclass(frozen=True, eq=False)
class Annotated:
    """One image's annotations."""

    source: str
    size: Size
    outlines: list[Outline]

    def draw(self) -> Pixels:
        if not 0 < self.size.height * self.size.width <= 4 * MAX_PIXELS:
            raise InputError(f"{self} gives the size {self.size}; correct its height and width")
        labels = np.zeros(self.size, np.uint8)
        depths = np.full(self.size, np.inf, np.float32)
        for outline in self.outlines:
            try:
                region = region_of(outline, self.size)
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                raise InputError(f"{self} has a damaged outline ({error}); export again") from error
            layer = 2 if outline.label == VOID else outline.crowd
            depth = np.float32(np.count_nonzero(region) + layer * labels.size)
            region &= depth <= depths
            labels[region], depths[region] = outline.label, depth
        return labels

    def __str__(self) -> str:
        return self.source


def find_coco(search: Search) -> Layout | None:
    root, files = search.root, []
    for path in search.files:
        named = search.masks if path.suffix.lower() == ".json" else search.images
        if not named or named in (path, *path.parents):
            files.append(path)
    images = defaultdict(list)
    for path in (path for path in files if path.suffix.lower() in IMAGE_SUFFIXES):
        images[unicodedata.normalize("NFC", path.name)].append(path)
    stems = {path.stem for paths in images.values() for path in paths}
    documents: dict[Path, dict[str, Any]] = {}
    layout = Layout("COCO JSON", root)
    for path in files:
        # labelme's own files are named as their images are.
        if (
            path.suffix.lower() == ".json"
            and path.stem not in stems
            and not path.name.startswith(_OTHER_TASKS)
        ):
            documents |= {path: document} if (document := _read(path)) else {}
    if not documents:
        return None
    try:
        layout.classes, labels = _classes(list(documents.values()))
        sources: dict[tuple[str, Path], Path] = {}
        for path, document in documents.items():
            place = path.relative_to(root).parts if root in path.parents else [path.name]
            split = split_named_in(place) or "train"
            for entry in _pairs(path, document, labels, images, split):
                if (
                    isinstance(entry, Pair)
                    and sources.setdefault((split, entry.image), path) != path
                ):
                    first = sources[split, entry.image]
                    raise InputError(
                        f"{first} and {path} both label {entry.image}; name one with --masks"
                    )
                layout.add(split, entry)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        names = ", ".join(map(str, documents))
        raise InputError(f"{names} is not whole COCO JSON ({error!r}); export it again") from error
    return layout


def _read(path: Path) -> dict[str, Any] | None:
    """None for JSON of another kind."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is over {MAX_JSON_BYTES >> 30} GB; split it up")
    content = path.read_bytes()
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        if not re.search(rb'"(images|annotations|categories|licenses)"', content):
            return None  # a log, say
        raise InputError(
            f"{path} is not valid JSON ({error}); export it again, as UTF-8"
        ) from error
    is_coco = isinstance(document, dict) and {"images", "annotations"} <= document.keys()
    return document if is_coco else None


def _classes(documents: list[dict[str, Any]]) -> tuple[ClassList, dict[str, int]]:
    """By name, since each split's file may number them anew."""
    annotations = [each for document in documents for each in document["annotations"]]
    if not any(each.get("segmentation") for each in annotations):
        raise InputError(
            "the COCO annotations hold no outlines; export polygons or masks, not boxes"
        )
    names = {"background": "background"}
    for document in documents:
        used = {each["category_id"] for each in document["annotations"]}
        parents = {each.get("supercategory") for each in document["categories"]}
        for category in sorted(document["categories"], key=lambda each: each["id"]):
            # Roboflow lists the project itself, as the parent of the real classes.
            is_project = category["id"] == 0 and 0 not in used and category["name"] in parents
            if not is_project:
                names.setdefault(plain_name(category["name"].strip()), category["name"].strip())
    classes = ClassList.of(list(names.values()), ids=range(len(names)))
    return classes, {name: label for label, name in enumerate(names)}


def _pairs(
    path: Path,
    document: dict[str, Any],
    labels: dict[str, int],
    images: dict[str, list[Path]],
    split: str,
) -> list[Pair | str]:
    names = {each["id"]: plain_name(each["name"].strip()) for each in document["categories"]}
    outlines: dict[object, list[Outline]] = {each["id"]: [] for each in document["images"]}
    if len(outlines) < len(document["images"]):
        raise ValueError("two images have the same id")
    for each in document["annotations"]:
        if any(shape := each.get("segmentation") or ()):
            outline = Outline(labels[names[each["category_id"]]], shape, bool(each.get("iscrowd")))
        else:
            left, top, width, height = each["bbox"]
            right, bottom = left + width, top + height
            outline = Outline(VOID, [[left, top, right, top, right, bottom, left, bottom]], False)
        outlines[each["image_id"]].append(outline)

    entries: list[Pair | str] = []
    for image in document["images"]:
        stated = PureWindowsPath(unicodedata.normalize("NFC", image["file_name"]))  # either slash
        source, found = f"{stated.name} in {path}", images.get(stated.name, [])
        for fits in (
            lambda each, end=stated.parts: each.parts[-len(end) :] == end,
            lambda each: path.parent in each.parents,
            lambda each: split_named_in(each.parts[-3:-1]) == split,
        ):
            found = list(filter(fits, found)) or found
        if len(found) == 1:
            size = Size(int(image["height"]), int(image["width"]))
            mask = Annotated(source, size, outlines[image["id"]])
            entries.append(Pair(stated.with_suffix("").as_posix(), found[0], mask))
        elif found:
            entries.append(
                f"{source} may be {found[0]} or {found[1]}; name one folder with --images"
            )
        else:
            entries.append(missing_image(source))
    return entries
