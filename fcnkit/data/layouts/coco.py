"""COCO JSON. Where annotations overlap, the smaller lies on top. A box with no outline is void."""

from functools import partial
from typing import Any

from fcnkit.core.errors import InputError
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOID
from fcnkit.data.files.inventory import File
from fcnkit.data.files.text import read_json
from fcnkit.data.labels.class_list import ClassList
from fcnkit.data.labels.drawing import Drawing, Shape, box_outline, coco_runs_region, polygon_region
from fcnkit.data.layouts.base import UNUSED, Layout, Search

COCO_START = rb'"(images|annotations|categories|licenses|info)"\s*:'
_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_")


def find_coco(search: Search) -> Layout | None:
    layout, documents = Layout("COCO JSON", search.root), {}
    for file in search.starting_like(".json", COCO_START):
        if file.stem.startswith(_OTHER_TASKS):
            layout.roles[file.path] = UNUSED
        elif isinstance(document := read_json(file.path), dict) and (
            {"images", "annotations"} <= document.keys()
        ):
            documents[file] = document
    if not documents:
        return None
    try:
        classes = layout.classes = _classes(list(documents.values()))
        for file, document in documents.items():
            layout.roles[file.path] = "annotations"
            _add(layout, search, file, document, classes)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        names = ", ".join(str(file.path) for file in documents)
        raise InputError(f"{names} is not whole COCO JSON ({error!r}); export it again") from error
    return layout


def _classes(documents: list[dict[str, Any]]) -> ClassList:
    """By name, since each split's file may number them anew."""
    if not any(each.get("segmentation") for one in documents for each in one["annotations"]):
        raise InputError(
            "the COCO annotations hold no outlines; export polygons or masks, not boxes"
        )
    names = []
    for document in documents:
        used = {each["category_id"] for each in document["annotations"]}
        parents = {each.get("supercategory") for each in document.get("categories", [])}
        for category in sorted(document.get("categories", []), key=lambda each: each["id"]):
            if category["name"] is None:
                raise ValueError(f"the category {category['id']} has no name")
            # Roboflow lists the project itself, as the parent of the real classes.
            if not (category["id"] == 0 and 0 not in used and category["name"] in parents):
                names.append(str(category["name"]))
    return ClassList.of_labels(names)


def _add(
    layout: Layout, search: Search, file: File, document: dict[str, Any], classes: ClassList
) -> None:
    if not document["annotations"]:  # a split that nobody has labelled
        return
    values = {each["id"]: classes.value_of(str(each["name"])) for each in document["categories"]}
    shapes: dict[object, list[Shape]] = {each["id"]: [] for each in document["images"]}
    if len(shapes) < len(document["images"]):
        raise ValueError("two images have the same id")
    for each in document["annotations"]:
        shapes[each["image_id"]].append(_shape(each, values[each["category_id"]]))
    split = search.split_named_by(file)
    for image in document["images"]:
        sides, own = (image.get("height"), image.get("width")), shapes[image["id"]]
        if all(sides) or own:  # Label Studio gives no size to a task that nobody has labelled
            size = Size(*map(int, sides)) if all(sides) else None
            name = image["file_name"].replace("\\", "/").rpartition("/")[2]
            drawing = Drawing(file.path, name, size, own, by_area=True, is_upright=False)
            layout.add_drawing(search, file, image["file_name"], drawing, split)


def _shape(annotation: dict[str, Any], value: int) -> Shape:
    outline = annotation.get("segmentation") or []
    if isinstance(outline, dict):
        return Shape(value, partial(coco_runs_region, outline))
    if any(outline):
        # One polygon may stand alone, as x, y, x, y or as pairs.
        is_one = all(not isinstance(each, list) or _is_point(each) for each in outline)
        return Shape(value, partial(polygon_region, [outline] if is_one else outline))
    left, top, width, height = annotation["bbox"]
    return Shape(
        VOID, partial(polygon_region, [box_outline(left, top, left + width, top + height)])
    )


def _is_point(part: list[Any]) -> bool:
    return len(part) == 2 and not isinstance(part[0], list)
