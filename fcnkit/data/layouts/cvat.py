"""CVAT's own XML, "CVAT for images 1.1", drawn as CVAT draws masks: by z_order, then in order."""

from collections import Counter
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np
from PIL import ImageColor

from fcnkit.core.errors import InputError
from fcnkit.core.sizes import Size
from fcnkit.data.files.inventory import File
from fcnkit.data.files.names import read_name
from fcnkit.data.files.text import read_xml
from fcnkit.data.labels.class_list import ClassList
from fcnkit.data.labels.drawing import (
    Drawing,
    Points,
    Region,
    Shape,
    bitmap_region,
    bits_of_runs,
    box_outline,
    polygon_region,
)
from fcnkit.data.layouts.base import Layout, Search

_AREAS = ("polygon", "box", "ellipse", "mask")  # CVAT puts no other shape into a mask
_ELLIPSE_POINTS = 720


def find_cvat(search: Search) -> Layout | None:
    roots = {file: read_xml(file.path) for file in search.starting_like(".xml", rb"<annotations\b")}
    if not (
        roots := {file: root for file, root in roots.items() if root.find("version") is not None}
    ):
        return None
    names = ", ".join(str(file.path) for file in roots)
    if any(root.find("track") is not None for root in roots.values()):
        raise InputError(f'{names} is "CVAT for video"; export "CVAT for images 1.1" instead')
    shapes = [shape for root in roots.values() for shape in root.iterfind("image/*")]
    if not any(shape.tag in _AREAS and shape.tag != "box" for shape in shapes) and not search.masks:
        raise InputError(
            f"{names} has no polygon, ellipse or mask; if its boxes are the regions to learn, name "
            "it with --masks"
        )
    try:
        classes = _classes(list(roots.values()), shapes)
        layout = Layout("CVAT XML", search.root, classes)
        for file, root in roots.items():
            layout.roles[file.path] = "annotations"
            for image in root.iterfind("image"):
                if len(image):  # else nobody has labelled it
                    _add(layout, search, file, image, classes)
    except (KeyError, ValueError, OverflowError) as error:
        raise InputError(f"{names} is not whole CVAT XML ({error!r}); export it again") from error
    if empty := sum(not len(image) for root in roots.values() for image in root.iterfind("image")):
        layout.notes.append(f"{empty} frames have no shape; a tag would make a frame background")
    if lines := Counter(shape.tag for shape in shapes if shape.tag not in (*_AREAS, "tag")):
        counts = ", ".join(f"{count} {tag}" for tag, count in lines.items())
        layout.notes.append(f"shapes with no area are left out, as in CVAT's own masks: {counts}")
    return layout


def _classes(roots: list[Element], shapes: list[Element]) -> ClassList:
    """The project's labels that may have an area, in its order and colours."""
    names, colours = [], {}
    for label in (each for root in roots for each in root.iterfind("meta//labels/label")):
        if label.findtext("type", "any") in ("any", "rectangle", *_AREAS):
            names.append(name := label.findtext("name", "").strip())
            if colour := label.findtext("color"):
                red, green, blue = ImageColor.getrgb(colour)[:3]
                colours[name] = red, green, blue
    used = sorted({shape.attrib["label"] for shape in shapes if shape.tag in _AREAS})
    return ClassList.of_labels(filter(None, [*names, *used]), colours)


def _add(layout: Layout, search: Search, file: File, image: Element, classes: ClassList) -> None:
    areas = [each for each in image if each.tag in _AREAS and each.get("outside") != "1"]
    areas.sort(key=lambda each: int(each.get("z_order", 0)))
    shapes = [
        Shape(classes.value_of(each.attrib["label"]), partial(_region, each.tag, dict(each.attrib)))
        for each in areas
    ]
    name, subset = image.attrib["name"], image.get("subset")
    size = Size(int(image.attrib["height"]), int(image.attrib["width"]))
    drawing = Drawing(file.path, name, size, shapes, by_area=False, is_upright=True)
    split = read_name(subset).split if subset else search.split_named_by(file)
    layout.add_drawing(search, file, f"{subset}/{name}" if subset else name, drawing, split)


def _region(tag: str, shape: dict[str, str], size: Size) -> Region:
    def numbers(*keys: str) -> list[float]:
        return [float(shape[key]) for key in keys]

    if tag == "mask":
        top, left, height, width = map(int, numbers("top", "left", "height", "width"))
        bits = bits_of_runs([int(run) for run in shape["rle"].split(",")], Size(height, width))
        return bitmap_region(top, left, bits, size)
    if tag == "polygon":
        return polygon_region([[point.split(",") for point in shape["points"].split(";")]], size)
    if tag == "box":
        outline = box_outline(*numbers("xtl", "ytl", "xbr", "ybr"))
    else:
        angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
        circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        outline = circle * numbers("rx", "ry") + numbers("cx", "cy")
    return polygon_region([_rotated(outline, float(shape.get("rotation", 0)))], size)


def _rotated(points: Points, degrees: float) -> Points:
    """Clockwise, about their centre."""
    if not degrees:
        return points
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    centre = points.mean(axis=0)
    return (points - centre) @ np.array([[cos, sin], [-sin, cos]]) + centre
