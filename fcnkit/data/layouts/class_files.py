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
_WORDS = re.compile(r"class\w*|label\w*|categor\w+|names|colou?r\w*|palette|legend")
_MAX_BYTES = 1 << 20
_MOST_NAMES = 10  # in one folder; more are not class files, but each belong to an image


def read_own_classes(layout: Layout, search: Search) -> None:
    """With --classes, a class file that cannot be used is no fault."""
    read: dict[File, ClassList] = {}
    faults, unread = [], []
    for file in _candidates(layout, search):
        is_usual = file.path.name.lower() in _USUAL_NAMES
        is_named = is_usual or any(map(_WORDS.fullmatch, words_of(file.stem + file.suffix)))
        try:
            classes = read_class_file(file.path)
        except InputError as error:
            if is_usual or (is_named and not _is_about_images(file, search)):
                faults.append(f"{error}. Or give the classes with --classes")
                layout.roles[file.path] = "class file"
            continue
        is_coco = re.search(rb'"annotations"\s*:', ends_of(file.path, _MAX_BYTES))
        if is_coco or (not is_usual and _names_images(classes, search)):
            continue
        if is_named:
            read[file] = classes
        elif (
            classes.ids
            or classes.colours
            or re.search(rb'names"?\s*:|"classes"', head_of(file.path))
        ):
            unread.append(file)
    layout.roles |= {file.path: "class file" for file in read}

    # The one that says most is used.
    ranked = sorted(
        read, key=lambda file: (not read[file].colours, not read[file].ids, -read[file].count)
    )
    own = read[ranked[0]] if ranked else None
    if other := next((file for file in ranked if own and not own.agrees_with(read[file])), None):
        first, second = (option("--classes", file.relative) for file in (ranked[0], other))
        faults.append(
            f"{ranked[0].path} and {other.path} give different classes; make them the same, or "
            f"choose with {first} or {second}"
        )
        own = None
    if unread and not read and not layout.classes:
        faults.append(
            f"{unread[0].path} may name the classes; if so, use "
            f"{option('--classes', unread[0].relative)}; if not, give --classes their names"
        )
    if not search.options.classes and not (layout.classes and layout.classes.by_name):
        layout.faults[CLASS_FILES] += faults
    if own:
        layout.classes = _beside_the_formats(layout, own, ranked[0])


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
        return (
            own.with_background()
            if own.colours and BLACK not in own.colours and not own.ids
            else own
        )
    elif 2 * len(known.places.keys() & own.places.keys()) < known.count:
        return own
    layout.roles[file.path] = UNUSED
    return known


def _candidates(layout: Layout, search: Search) -> list[File]:
    by_folder = defaultdict(list)
    for file in search.files:
        if (
            file.suffix in CLASS_FILE_SUFFIXES
            and file.path not in layout.roles
            and file.stem not in search.stems
        ):
            by_folder[file.folders, file.suffix].append(file)
    return [
        file
        for files in by_folder.values()
        for file in files
        if len(files) <= _MOST_NAMES
        or _WORDS.match(file.stem.lower().lstrip("_"))
        or file.path.name in _USUAL_NAMES
        if file.path.is_file() and file.path.stat().st_size <= _MAX_BYTES
        if not re.match("(?i)readme|licen[cs]e|requirements", file.stem)
    ]


def _names_images(classes: ClassList, search: Search) -> bool:
    first_words = (re.split(r"[\s,;]", name)[0] for name in classes.names or ())
    named = sum(
        name in search.stems or name.lower().endswith(PICTURE_SUFFIXES) for name in first_words
    )
    return 2 * named >= classes.count


def _is_about_images(file: File, search: Search) -> bool:
    """As a table of each image's class is."""
    words = re.split(r'[\s,;:"/]+', head_of(file.path).decode(errors="replace"))
    named = {
        word for word in words if word in search.stems or word.lower().endswith(PICTURE_SUFFIXES)
    }
    return len(named) > 1 or file.suffix in (".json", ".yaml", ".yml")
