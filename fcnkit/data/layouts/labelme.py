"""labelme's own JSON, a file for each image, drawn as labelme does: the later shape lies on top."""

import base64
import hashlib
import math
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from fcnkit.core.errors import InputError
from fcnkit.core.files import cache_folder, write_bytes
from fcnkit.core.images.files import open_image
from fcnkit.core.sizes import Size
from fcnkit.data.files.inventory import File
from fcnkit.data.files.text import read_json
from fcnkit.data.labels.class_list import ClassList
from fcnkit.data.labels.drawing import Drawing, Region, Shape, bitmap_region, window_around
from fcnkit.data.labels.pair import Pair
from fcnkit.data.layouts.base import Found, Layout, Search, ambiguous_image, missing_image
from fcnkit.data.layouts.pairing import plain_folders

_LINE_WIDTH = 10  # labelme's own sizes, in pixels
_POINT_RADIUS = 5
_POLYGONS = ("polygon", "oriented_rectangle", "rotation")  # the last is X-AnyLabeling's


def find_labelme(search: Search) -> Layout | None:
    layout, documents = Layout("labelme JSON", search.root), []
    for file in search.starting_like(".json", rb'"(shapes|imagePath|imageData)"\s*:'):
        try:
            document = read_json(file.path)
            if "shapes" in document:
                shapes = [(each["label"].strip(), _drawer(each)) for each in document["shapes"]]
                sides = document.get("imageHeight"), document.get("imageWidth")
                size = Size(*map(int, sides)) if all(sides) else None
                documents.append((file, shapes, size, _images(search, file, document)))
        except InputError as error:
            layout.found.append(Found(str(error), None, file, None))
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            why = f"{file.path} is not whole labelme JSON ({error!r}); save it again"
            layout.found.append(Found(why, None, file, None))
    if not (labels := sorted({label for _, shapes, *_ in documents for label, _ in shapes})):
        return layout if layout.found else None
    classes = layout.classes = ClassList.of_labels(labels)
    for file, shapes, size, images in documents:
        drawn = [Shape(classes.value_of(label), region) for label, region in shapes]
        drawing = Drawing(file.path, None, size, drawn, by_area=False, is_upright=True)
        layout.found.append(_found(search, file, drawing, images))
    return layout


def _found(search: Search, file: File, drawing: Drawing, images: list[File]) -> Found:
    split = search.entry(file).split
    if len(images) == 2 and images[0].stem != images[1].stem == file.stem:
        why = (
            f"{file.path} is named as {images[1].path}, but its imagePath is {images[0].path}; "
            "correct the imagePath, or rename the JSON file"
        )
        return Found(why, None, file, split)
    if len(images) != 1:
        why = ambiguous_image(drawing, images) if images else missing_image(drawing)
        return Found(why, None, file, split)
    (image,) = images
    if len({split, search.entry(image).split} - {None}) > 1:
        return Found(missing_image(drawing), None, file, split)
    pair = Pair("/".join((*plain_folders(image.folders), image.stem)), image.path, drawing)
    return Found(pair, image, file, split or search.entry(image).split)


def _images(search: Search, file: File, document: dict[str, Any]) -> list[File]:
    """The one that it names or is named as, or else the one that it holds."""
    split = search.entry(file).split
    stated = search.index.find(document.get("imagePath") or file.stem, file, split)
    named = search.index.find(file.stem, file, split)
    if len(stated) == len(named) == 1 and stated[0].stem != file.stem:  # some were renamed
        return [*stated, *named]
    if stated or named or not document.get("imageData"):
        return stated or named
    content = base64.b64decode(document["imageData"])
    with open_image(content) as image:
        suffix = f".{str(image.format).lower()}"
    path = (
        cache_folder()
        / "labelme"
        / hashlib.sha256(content).hexdigest()[:32]
        / f"{file.stem}{suffix}"
    )
    if not path.exists():
        write_bytes(path, content)
    return [File(path, file.folders, file.stem, suffix)]


def _drawer(shape: dict[str, Any]) -> "partial[Region]":
    points = np.array(shape["points"], np.float64).reshape(-1, 2)
    if shape.get("shape_type") == "mask":
        return partial(_mask_region, points, base64.b64decode(shape["mask"]))
    return partial(_region, shape.get("shape_type") or "polygon", points)


def _mask_region(corners: Any, content: bytes, size: Size) -> Region:
    with open_image(content) as image:
        bits = np.asarray(image.convert("L")) > 0
    left, top = corners[0].astype(int).tolist()
    return bitmap_region(top, left, bits, size)


def _region(kind: str, points: Any, size: Size) -> Region:
    radius = math.dist(*points) if kind == "circle" else _POINT_RADIUS
    top, left, window = window_around(
        points[:1] if kind == "circle" else points, size, radius + _LINE_WIDTH
    )
    canvas = Image.new("1", window[::-1])
    pen, places = ImageDraw.Draw(canvas), points - (left, top)
    if kind in ("circle", "point", "points"):
        for x, y in places[:1] if kind == "circle" else places:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), 1, 1)
    elif kind == "rectangle":
        pen.rectangle([*places.min(axis=0), *places.max(axis=0)], 1, 1)
    elif kind in ("line", "linestrip"):
        pen.line(places.ravel().tolist(), 1, _LINE_WIDTH)
    elif kind not in _POLYGONS:
        raise ValueError(f"labelme draws no {kind!r}")
    elif len(places) > 2:
        pen.polygon(places.ravel().tolist(), 1, 1)
    return Region(top, left, np.asarray(canvas.convert("L")) > 0)
