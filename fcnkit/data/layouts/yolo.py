"""YOLO segmentation: a text file of polygons for each image. The smaller shape lies on top."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fcnkit.core.errors import InputError
from fcnkit.core.sizes import Size
from fcnkit.core.spec import MAX_CLASSES
from fcnkit.core.voc import VOID
from fcnkit.data.files.inventory import File, normalised
from fcnkit.data.files.names import is_derived, read_name
from fcnkit.data.files.text import head_of, read_lines, read_yaml
from fcnkit.data.labels.class_file import parse_classes
from fcnkit.data.labels.class_list import ClassList
from fcnkit.data.labels.drawing import Drawing, Points, Region, Shape, box_outline, polygon_region
from fcnkit.data.layouts.base import Found, Layout, Search
from fcnkit.data.layouts.folders import is_marked_as_a_mask
from fcnkit.data.layouts.pairing import pair_up

_ROW = rb"\A(\xef\xbb\xbf)?\s*\d+(\.0)?([ \t]+-?[\d.][-+\d.e]*){4}"
_POLYGON = rb"\d([ \t]+-?[\d.][-+\d.e]*){6}"
_SLACK = 0.05  # of the image's size, by which a point may lie outside it


def find_yolo(search: Search) -> Layout | None:
    if search.masks and all(file.suffix in (".yaml", ".yml") for file in search.masks.files):
        settings_files, everything = search.masks.files, search.files
        search = replace(search, masks=search.masks._replace(files=everything))
    else:
        settings_files = [file for file in search.files if file.suffix in (".yaml", ".yml")]
    rows = search.starting_like(".txt", _ROW)
    if not any(file.stem in search.stems for file in rows):
        return None
    if not any(re.search(_POLYGON, head_of(file.path)) for file in rows):
        raise InputError(f"{rows[0].path} holds YOLO boxes; export YOLO segmentation instead")
    # An empty or damaged file is known by its name.
    texts = (file for file in search.label_files if file.suffix == ".txt")
    folders, known = {file.folders for file in rows}, set(rows)
    labels = [
        search.entry(file)
        for file in texts
        if file in known
        or (file.stem in search.stems and (file.folders in folders or not file.path.stat().st_size))
    ]
    images = [
        entry
        for entry in map(search.entry, search.pictures)
        if search.images or not (is_marked_as_a_mask(entry) or is_derived(entry.folders))
    ]
    layout = Layout("YOLO polygons", search.root)
    pair_up(layout, labels, images or list(map(search.entry, search.pictures)))
    settings = _settings(settings_files)
    shapes = {each.labels: _rows(each.labels.path) for each in layout.found}
    names = _names(search, settings, shapes)
    classes = layout.classes = ClassList.of_labels(names)
    values = list(map(classes.value_of, names))
    layout.found = [_drawn(each, shapes[each.labels], values) for each in layout.found]
    if settings:
        _set_splits(layout, *settings)
    return layout


def _settings(files: list[File]) -> tuple[File, dict[str, Any]] | None:
    """`data.yaml`, under any name."""
    found = []
    for file in files:
        try:
            document = read_yaml(file.path)
        except InputError:
            if file.stem in ("data", "dataset"):
                raise
            continue
        if isinstance(document, dict) and document.keys() & {"names", "nc"}:
            found.append((file, document))
    for file, document in found:
        if "kpt_shape" in document:
            raise InputError(f"{file.path} is for YOLO poses; export YOLO segmentation instead")
        if document != found[0][1]:
            raise InputError(f"{found[0][0].path} and {file.path} differ; name one with --masks")
    return found[0] if found else None


def _rows(path: Path) -> list[Points] | str:
    """Each row's numbers, or what is wrong with the file."""
    try:
        rows = [np.array(line.split(), np.float64) for line in read_lines(path)]
    except (InputError, ValueError) as error:
        return f"{path} is no YOLO label file ({error}); export it again"
    for row in rows:
        is_class = row[0].is_integer() and 0 <= row[0] < MAX_CLASSES
        has_pairs = len(row) >= 5 and len(row) % 2
        if not (is_class and has_pairs and abs(row[1:] - 0.5).max() <= 0.5 + _SLACK):
            return f"{path} has a row that is not a class id and x y pairs, 0 to 1; export again"
    return rows


def _names(
    search: Search,
    settings: tuple[File, dict[str, Any]] | None,
    shapes: dict[File, list[Points] | str],
) -> list[str]:
    """By YOLO's ids, which leave out the background."""
    if settings and (names := settings[1].get("names")):
        if isinstance(names, dict):
            names = [names.get(str(place)) for place in range(len(names))]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InputError(f"{settings[0].path} must list its names, by ids from 0")
        return names
    listed = [
        file for file in search.files if file.path.name == "classes.txt" or file.suffix == ".names"
    ]
    if listed:  # Label Studio's, or Darknet's
        return [line.strip() for line in read_lines(listed[0].path)]
    if search.options.classes:
        stated = parse_classes(search.options.classes, search.root)
        if stated.names:
            return list(stated.names[stated.has_background :])
    ids = [int(row[0]) for rows in shapes.values() if not isinstance(rows, str) for row in rows]
    return [f"class{label + 1}" for label in range(max(ids, default=0) + 1)]


def _drawn(found: Found, rows: list[Points] | str, values: list[int]) -> Found:
    if isinstance(found.outcome, str):
        return found
    if isinstance(rows, str):
        return found._replace(outcome=rows)
    if (highest := int(max((row[0] for row in rows), default=0))) >= len(values):
        why = f"{found.labels.path} has the class id {highest}, but only {len(values)} are named"
        return found._replace(outcome=f"{why}; add the other names")
    shapes = [
        Shape(values[int(row[0])] if len(row) > 5 else VOID, partial(_region, row[1:]))
        for row in rows
    ]
    drawing = Drawing(found.labels.path, None, None, shapes, by_area=True, is_upright=True)
    return found._replace(outcome=replace(found.outcome, mask=drawing))


def _region(numbers: Points, size: Size) -> Region:
    points = numbers.reshape(-1, 2)
    if len(points) == 2:  # a box: its centre and its size
        points = box_outline(*(points[0] - points[1] / 2), *(points[0] + points[1] / 2))
    return polygon_region([points * size[::-1]], size)


def _set_splits(layout: Layout, file: File, settings: dict[str, Any]) -> None:
    """The folders and lists that `data.yaml` names outrank the words in the folders' names."""
    layout.roles[file.path] = "class file"
    splits: dict[Path, str] = {}
    for key in ("train", "val", "valid", "validation", "test"):
        stated = settings.get(key) or []
        for each in stated if isinstance(stated, list) else [stated]:
            if place := _place(file.path.parent, str(settings.get("path") or ""), str(each)):
                splits.setdefault(place, read_name(key).split or key)
    layout.list_files |= {path: split for path, split in splits.items() if path.is_file()}
    by_folder: dict[Path, str | None] = {}
    for number, each in enumerate(layout.found):
        if each.image:
            if (folder := each.image.path.parent) not in by_folder:
                above = (splits.get(parent) for parent in (folder, *folder.parents))
                by_folder[folder] = next(filter(None, above), None)
            layout.found[number] = each._replace(split=by_folder[folder] or each.split)


def _place(folder: Path, root: str, stated: str) -> Path | None:
    """The paths are often those of another machine, so the longest end that is here is taken."""
    parts = [
        part
        for part in normalised(os.path.join(root, stated)).split("/")
        if part not in ("", ".", "..")
    ]
    for start in range(len(parts)):
        if os.path.exists(place := folder.joinpath(*parts[start:])):
            return place
        if start >= len(parts) - 2 and read_name(parts[start]).split:
            break  # `test/images` is missing, and is not `images`
    return None
