"""Finding a data set's own class file. All that it has must agree."""

import re
from collections import defaultdict
from contextlib import suppress

from fcnkit.core.errors import InputError
from fcnkit.data.files.inventory import PICTURE_SUFFIXES, File
from fcnkit.data.files.names import words_of
from fcnkit.data.files.text import ends_of, head_of
from fcnkit.data.labels.class_file import CLASS_FILE, CLASS_FILE_SUFFIXES, read_class_file
from fcnkit.data.labels.class_list import BLACK, ClassList
from fcnkit.data.layouts.base import CLASS_FILES, UNUSED, Layout, Search, option
from fcnkit.data.layouts.folders import CVAT_FILES

_USUAL_NAMES = (*CVAT_FILES, CLASS_FILE, "_classes.csv", "class_dict.csv", "classes.txt")
_WORDS = re.compile(
    r"class(es|names?|map)?|label(s|maps?)?|categor\w+|names|colou?r\w*|palette|legend"
)
_LAST_WORDS = re.compile(r"map\w*|dict|list|ids?|ind\w+|info|table|rgb|seg|defs?|values|name|\d+")
_UNREAD_SUFFIXES = (".pbtxt", ".xlsx", ".xls", ".ods", ".xml", ".toml", ".ini")
_MAX_BYTES = 1 << 20
_MOST_NAMES = 10  # in one folder; more are not class files, but each belong to an image


def read_own_classes(layout: Layout, search: Search) -> None:
    """With --classes, or classes that the annotations name, no class file is a fault."""
    read: dict[File, ClassList] = {}
    faults, unread = [], []
    for file in _candidates(layout, search):
        is_usual = file.path.name.lower() in _USUAL_NAMES
        is_named = is_usual or _is_named_for_classes(file)
        if file.suffix in _UNREAD_SUFFIXES:
            unread += [f"{file.path} may name the classes; save it as CSV"] if is_named else []
            continue
        try:
            classes = read_class_file(file.path)
        except InputError as error:
            if is_usual or (is_named and not _is_about_images(file, layout, search)):
                faults.append(f"{error}. Correct it, or use --classes")
                layout.roles[file.path] = "class file"
            continue
        if not is_usual and _holds_something_else(file, classes, search):
            continue
        if is_named:
            read[file] = classes
        elif _is_table(file, classes):
            advice = option("--classes", file.relative)
            unread.append(f"{file.path} may name the classes; if so, use {advice}")
    layout.roles |= {file.path: "class file" for file in read}

    if unread and not read and not layout.classes:
        faults.append(f"{unread[0]}; if it does not, give their names or count with --classes")
    ranked = sorted(
        read, key=lambda file: (not read[file].colours, not read[file].ids, -read[file].count)
    )
    if other := next(
        (file for file in ranked if not read[ranked[0]].agrees_with(read[file])), None
    ):
        faults.append(_disagreement(ranked[0], other))
    elif ranked:  # the one that says most
        layout.classes = _beside_the_formats(layout, read[ranked[0]], ranked[0])
    if not search.options.classes and not (layout.classes and layout.classes.by_name):
        layout.faults[CLASS_FILES] += faults


def _is_named_for_classes(file: File) -> bool:
    """As `voc_classes.txt` and `label_map.json` are, and `class_weights.txt` is not."""
    words = words_of(file.stem) or [""]
    ends_well = _WORDS.fullmatch(words[-1]) or _LAST_WORDS.fullmatch(words[-1])
    return file.suffix == ".names" or bool(ends_well and any(map(_WORDS.fullmatch, words)))


def _is_table(file: File, classes: ClassList) -> bool:
    """For a file whose name does not say so, since any text reads as a list of names."""
    has_key = re.search(rb'names"?\s*:|"classes"', head_of(file.path))
    if classes.ids or classes.colours or has_key:
        return True
    # Any one line reads as a class after the background.
    return classes.places.get("background") == 0 and b"background" in head_of(file.path).lower()


def _disagreement(first: File, second: File) -> str:
    start = f"{first.path} and {second.path} give different classes"
    if first.stem == second.stem and first.suffix == second.suffix:  # each is for its own masks
        return f"{start}, so a value would have two meanings; export all with one list of classes"
    one, other = (option("--classes", file.relative) for file in (first, second))
    return f"{start}; make them the same, or choose with {one} or {other}"


def _beside_the_formats(layout: Layout, own: ClassList, file: File) -> ClassList:
    """For a format that has classes of its own."""
    known = layout.classes
    if not known:
        return own
    if known.by_name:  # the file can only put them in order
        with suppress(InputError):
            if known.places.keys() - {"background"} <= own.places.keys():
                return known.overruled_by(own)
    elif file.path.name in CVAT_FILES:  # its ids count a background that its Cityscapes file omits
        lacks_it = own.colours and BLACK not in own.colours and not own.ids
        return own.with_background() if lacks_it else own
    elif 2 * len(known.places.keys() & own.places.keys()) < known.count:
        return own
    layout.roles[file.path] = UNUSED
    return known


def _candidates(layout: Layout, search: Search) -> list[File]:
    """Small text files with no role, which belong to no one image."""
    by_folder = defaultdict(list)
    for file in search.files:
        is_text = file.suffix in (*CLASS_FILE_SUFFIXES, *_UNREAD_SUFFIXES)
        if is_text and file.path not in layout.roles and file.stem not in search.stems:
            by_folder[file.folders, file.suffix].append(file)
    files = []
    for own in by_folder.values():
        if len(own) > _MOST_NAMES:
            own = [
                each
                for each in own
                if _WORDS.match(each.stem.lower().lstrip("_")) or each.path.name in _USUAL_NAMES
            ]
        files += [
            each for each in own if not re.match("(?i)readme|licen[cs]e|requirements", each.stem)
        ]
    return [
        each for each in files if each.path.is_file() and each.path.stat().st_size <= _MAX_BYTES
    ]


def _holds_something_else(file: File, classes: ClassList, search: Search) -> bool:
    """Annotations, images' names, or settings and counts, which are no mask's values."""
    first_words = (re.split(r"[\s,;]", name)[0] for name in classes.names or ())
    if 2 * sum(_is_an_image(name, search) for name in first_words) >= classes.count:
        return True
    is_coco = re.search(rb'"annotations"\s*:', ends_of(file.path, _MAX_BYTES))
    return bool(is_coco) or (not _is_named_for_classes(file) and min(classes.values) > 1)


def _is_about_images(file: File, layout: Layout, search: Search) -> bool:
    """As a table of each image's class is. A few small numbers may be ids, not images' names."""
    words = set(re.split(r'[\s,;:"/]+', head_of(file.path).decode(errors="replace")))
    is_document = file.suffix in (".json", ".yaml", ".yml") and "class" not in file.stem.lower()
    images = [word for word in words if _is_an_image(word, search)]
    if not all(each.labels.stem in words for each in layout.found):
        images = [word for word in images if not (word.isdecimal() and len(word) <= 3)]
    return is_document or len(images) > 1


def _is_an_image(name: str, search: Search) -> bool:
    return name in search.stems or name.lower().endswith(PICTURE_SUFFIXES)
