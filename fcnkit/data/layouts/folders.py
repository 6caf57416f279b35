"""Masks that are picture files: in a known tool's folders, or told by their names or content."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fcnkit.data.files.inventory import File, group_by_form
from fcnkit.data.files.names import (
    IMAGE,
    MASK,
    ends_as_a_mask,
    is_derived,
    role_of,
    words_of,
)
from fcnkit.data.files.patterns import Entry, Pattern
from fcnkit.data.labels.class_list import ClassList
from fcnkit.data.layouts.base import UNUSED, Layout, Search, spread
from fcnkit.data.layouts.pairing import match, pair_up, plain_folders

VOC_IMAGES, VOC_MASKS, VOC_LISTS = "JPEGImages", "SegmentationClass", "ImageSets/Segmentation"
CVAT_FILES = ("labelmap.txt", "label_colors.txt", "dataset_meta.json")
_MOST_GROUPS = 50  # that are tried one by one

# The 19 classes of the benchmark (Cordts et al.); every other label id is void.
_CITYSCAPES = {
    7: ("road", (128, 64, 128)), 8: ("sidewalk", (244, 35, 232)), 11: ("building", (70, 70, 70)),
    12: ("wall", (102, 102, 156)), 13: ("fence", (190, 153, 153)), 17: ("pole", (153, 153, 153)),
    19: ("traffic light", (250, 170, 30)), 20: ("traffic sign", (220, 220, 0)),
    21: ("vegetation", (107, 142, 35)), 22: ("terrain", (152, 251, 152)),
    23: ("sky", (70, 130, 180)), 24: ("person", (220, 20, 60)), 25: ("rider", (255, 0, 0)),
    26: ("car", (0, 0, 142)), 27: ("truck", (0, 0, 70)), 28: ("bus", (0, 60, 100)),
    31: ("train", (0, 80, 100)), 32: ("motorcycle", (0, 0, 230)), 33: ("bicycle", (119, 11, 32)),
}  # fmt: skip
_NAMES, _COLOURS = zip(*_CITYSCAPES.values(), strict=True)
_BY_TRAIN_ID = ClassList.of(_NAMES, colours=_COLOURS)
_BY_LABEL_ID = replace(
    _BY_TRAIN_ID, ids=tuple(_CITYSCAPES), void_ids=tuple(sorted({*range(34)} - {*_CITYSCAPES}))
)


class Preset(NamedTuple):
    kind: str
    masks: str
    images: str
    unused: str  # an expression for the paths of the same labels in other forms
    classes: ClassList | None = None


_CITY = "**/{id}_leftImg8bit.*", r"_gt(Fine|Coarse)_(color|instanceIds|labelTrainIds|polygons)\."
_VOC = f"**/{VOC_IMAGES}/**/{{id}}.*", r"(^|/)(Segmentation(Object|Class(Vis|Npy))\w*|Annotations)/"
PRESETS = (
    Preset("Cityscapes", "**/{id}_gtFine_labelIds.png", *_CITY, _BY_LABEL_ID),
    Preset("Cityscapes", "**/{id}_gtFine_labelTrainIds.png", *_CITY, _BY_TRAIN_ID),
    Preset("Cityscapes", "**/{id}_gtCoarse_labelIds.png", *_CITY, _BY_LABEL_ID),
    Preset("Pascal VOC", f"**/{VOC_MASKS}/**/{{id}}.*", *_VOC),
    Preset("Pascal VOC", f"**/{VOC_MASKS}PNG/{{id}}.png", *_VOC),  # from an early labelme
)
_TOOLS = {
    "labelmap.txt": "CVAT segmentation masks",
    "_classes.csv": "Roboflow PNG masks",
    "SegmentationClassVisualization": "labelme's VOC conversion",
}


def find_folders(search: Search) -> Layout | None:
    pictures = [file for file in search.label_files if file.is_picture]
    if search.masks and search.images:  # where the two overlap, the narrower has the files
        images = {file.path for file in search.images.files}
        if images < {file.path for file in pictures}:
            pictures = [file for file in pictures if file.path not in images]
    preset, known = _preset(search, pictures)
    first = None
    for masks in _possible_masks(search, pictures, preset, known):
        layout = Layout(_kind(search, preset), search.root, preset and preset.classes)
        if preset:
            masks = _without_unused(layout, search, preset, masks)
        combines = bool(search.masks and search.masks.pattern.combines)
        pair_up(layout, masks, _images(search, masks, preset), combines)
        if 2 * sum(len(pair.files) - 1 for pair in layout.pairs) > len(masks):
            return layout
        first = first or layout
    return first


def _preset(search: Search, pictures: list[File]) -> tuple[Preset | None, list[Entry]]:
    """The first whose masks are here, and those masks."""
    for preset in PRESETS:
        masks = _entries(search, preset.masks, pictures)
        is_stated = search.masks and not search.masks.is_plain
        if masks and (not is_stated or len(masks) == len(pictures)):
            return preset, masks
    return None, []


def _entries(search: Search, pattern: str, files: Sequence[File]) -> list[Entry]:
    entries = Pattern(None, pattern).entries(files)
    return [search.entry(entry.file)._replace(name=entry.name) for entry in entries]


def _possible_masks(
    search: Search, pictures: list[File], preset: Preset | None, known: list[Entry]
) -> Iterator[list[Entry]]:
    """The ways to tell masks from images, the surest first."""
    if not pictures:
        return
    if search.masks and not search.masks.is_plain:
        pattern = search.masks.pattern
        masks = pattern.entries(pictures)
        yield pattern.entries(pictures, {image.name for image in _images(search, masks, preset)})
        if not search.images:  # whose whole names may fit better than the ids
            yield [search.entry(mask.file)._replace(label=mask.label) for mask in masks]
        return
    if preset:
        yield known
        return
    entries = list(map(search.entry, pictures))
    if search.masks:
        entries = search.masks.pattern.entries(pictures)
        if chosen := _without_photos(search, entries):
            yield chosen
    marked = _without_photos(search, list(filter(is_marked_as_a_mask, entries)))
    if marked:
        yield marked
    suffixed = _without_photos(search, [entry for entry in entries if ends_as_a_mask(entry.name)])
    if suffixed not in ([], marked):
        yield suffixed
    if flat := _masks_by_content(search, entries):
        yield flat


def _by_form(entries: list[Entry]) -> list[tuple[list[File], list[Entry]]]:
    by_path = {entry.file.path: entry for entry in entries}
    groups = group_by_form([entry.file for entry in entries]).values()
    return [(files, [by_path[file.path] for file in files]) for files in groups]


def _without_photos(search: Search, entries: list[Entry]) -> list[Entry]:
    """Photos may be called `face_mask_1.jpg`, or lie in `segmentation_project/`."""
    photos = {
        file.path
        for files, _ in _by_form(entries)
        if search.content_of(files) == IMAGE
        for file in files
    }
    return [entry for entry in entries if entry.file.path not in photos]


def is_marked_as_a_mask(entry: Entry) -> bool:
    """By its folder or, where that says nothing, by its name."""
    role = role_of(entry.folders)
    return role == MASK if role else ends_as_a_mask(entry.name)


def _masks_by_content(search: Search, entries: list[Entry]) -> list[Entry]:
    """The groups of files that look like masks, and whose names fit the others' by one rule."""
    by_kind: dict[object, list[Entry]] = defaultdict(list)
    for place, (files, group) in enumerate(_by_form(entries)):
        if are_other_masks(search, files):  # single files go together if they end alike
            by_kind[place if group[1:] else str(words_of(group[0].name)[-1:])] += group
    groups = list(by_kind.values())
    masks = [entry for group in groups for entry in group]
    images = _images(search, masks, None)
    if not masks or all(matches := match(masks, images)):
        return masks
    if len(groups) > _MOST_GROUPS:
        return masks if any(matches) else []
    kept: list[Entry] = []
    kinds = set()
    for group in sorted(groups, key=len, reverse=True):
        before, own = spread(kept, 20), spread(group, 20)
        matches = match([*before, *own], images)
        spoils_the_rule = 2 * sum(map(bool, matches[: len(before)])) < len(before)
        fits = any(matches[len(before) :]) and not spoils_the_rule
        # If `train/a/*_b.png` are masks, so are `val/a/*_b.png`, even with no images.
        kind = plain_folders(group[0].folders), re.sub(r"\d+", "", group[0].name)
        if fits or kind in kinds:
            kept += group
            kinds.add(kind)
    return kept


def are_other_masks(search: Search, files: Sequence[File]) -> bool:
    """Whether files of one form, whose names do not say so, hold someone's labels."""
    names = [*search.entry(files[0]).folders, files[0].stem]
    return not is_derived(names) and search.content_of(files) == MASK


def _images(search: Search, masks: Sequence[Entry], preset: Preset | None) -> list[Entry]:
    taken = {mask.file.path for mask in masks}
    files = [file for file in search.pictures if file.path not in taken]
    if search.images and not search.images.is_plain:
        return search.images.pattern.entries(files)
    if preset and (known := _entries(search, preset.images, files)):
        return known
    entries = (
        search.images.pattern.entries(files) if search.images else list(map(search.entry, files))
    )

    def is_no_image(entry: Entry) -> bool:
        is_other_mask = search.masks and is_marked_as_a_mask(entry)
        return bool(
            is_other_mask or (is_derived(entry.folders) and role_of(entry.folders) != IMAGE)
        )

    return _without_other_masks(
        search, [each for each in entries if not is_no_image(each)] or entries, masks
    )


def _without_other_masks(
    search: Search, entries: list[Entry], masks: Sequence[Entry]
) -> list[Entry]:
    """Scans and drawings look like masks too, so such images stay where they are needed."""
    groups = _by_form(entries)
    photos = [
        entry for files, group in groups if search.content_of(files) != MASK for entry in group
    ]
    if len(photos) == len(entries) or 2 * len(photos) < len({mask.name for mask in masks}):
        return entries
    folders, kept = {mask.file.folders for mask in masks}, {entry.file.path for entry in photos}
    likely = [
        entry
        for entry in entries
        if entry.file.path in kept
        or entry.file.folders in folders
        or role_of(entry.file.folders) == IMAGE
    ]
    # They may add pairs, but change none.
    both = zip(match(masks, photos), match(masks, likely), strict=True)
    return likely if all(before == after for before, after in both if before) else photos


def _without_unused(
    layout: Layout, search: Search, preset: Preset, masks: list[Entry]
) -> list[Entry]:
    unused = re.compile(preset.unused)
    layout.roles |= {file.path: UNUSED for file in search.files if unused.search(file.relative)}
    if preset.classes and not any(file.path.name in CVAT_FILES for file in search.files):
        layout.roles |= {mask.file.path: UNUSED for mask in masks if mask.split == "test"}
        return [mask for mask in masks if mask.split != "test"]  # the benchmark's are blank
    return masks


def _kind(search: Search, preset: Preset | None) -> str:
    if preset and preset.classes:
        return preset.kind
    names = {
        name for file in search.files for name in (*file.folders[-1:], file.stem + file.suffix)
    }
    kind = preset.kind if preset else "image and mask files"
    return next((tool for mark, tool in _TOOLS.items() if mark in names), kind)
