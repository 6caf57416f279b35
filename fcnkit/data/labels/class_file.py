"""What a data set says of its classes: in a class file, or through --classes."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fcnkit.core.errors import InputError
from fcnkit.core.spec import check_class_count, check_class_names
from fcnkit.core.voc import VOC_COLOURS, VOID, Colour
from fcnkit.data.lists import read_lines

CLASS_FILE = "class_names.txt"
CLASS_FILES = (
    "labelmap.txt", "_classes.csv", CLASS_FILE, "class_dict.csv", "label_colors.txt", "classes.txt",
)  # fmt: skip
_COLOURED = re.compile(
    r"(.+?)\s*:\s*(?:(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(?::[^:]*){0,2}|:[^:]*:[^:]*)"
)
_COLOUR_FIRST = re.compile(r"(\d+ +){3}\S.*")  # CamVid's, and CVAT's for Cityscapes
_NUMBERED = re.compile(r"(\d+)(?: *[:,] *| +)(\S.*)")


@dataclass(frozen=True)
class ClassList:
    count: int
    names: tuple[str, ...] | None = None
    ids: tuple[int, ...] | None = None  # each class's mask value, if that is stated
    colours: tuple[Colour, ...] | None = None
    void_ids: tuple[int, ...] = ()

    @property
    def values(self) -> Sequence[int]:
        return self.ids or range(self.count)

    @classmethod
    def of(
        cls, names: Sequence[str], ids: Sequence[int] = (), colours: Sequence[Colour] = ()
    ) -> "ClassList":
        check_class_names(names)
        for kind, values in (("value", ids), ("colour", colours)):
            if len(set(values)) < len(values):
                shared = next(value for value in values if values.count(value) > 1)
                raise InputError(f"two classes have the {kind} {shared}; give each its own")
        if any(part > 255 for colour in colours for part in colour):
            raise InputError("a colour has a part above 255")
        return cls(len(names), tuple(names), tuple(ids) or None, tuple(colours) or None)


def numbered_names(values: Sequence[int]) -> tuple[str, ...]:
    return tuple(f"class{value}" if value else "background" for value in values)


def plain_name(name: str) -> str:
    """Tools spell the same class `_background_`, `__background__` and `Background`."""
    return name.strip("_").casefold()


def stated_classes(option: str | None, found: ClassList | None) -> ClassList | None:
    """--classes, if given; it renames the data's own classes, which keep their values."""
    if option is None:
        return found
    stated = parse_classes(option)
    if not found or stated.ids or stated.colours:
        return stated
    if stated.count == found.count:
        places = {plain_name(name): place for place, name in enumerate(found.names or ())}
        for place, name in enumerate(stated.names or ()):
            if places.get(plain_name(name), place) != place:
                raise InputError(
                    f"--classes puts {name!r} in another place than the data's own {found.names}, "
                    "which would swap their meanings; keep that order, or drop the option"
                )
        return replace(found, names=stated.names or found.names)
    if found.ids or found.colours:
        raise InputError(
            f"--classes gives {stated.count} classes, and the data's own files {found.count}; "
            "drop the option, or give a file with each class's value or colour"
        )
    return stated


def parse_classes(option: str) -> ClassList:
    """Read --classes: a count, names with commas, or a class file."""
    if option.strip().isdecimal():
        check_class_count(int(option))
        return ClassList(int(option))
    if "," not in option or (len(option) < 255 and Path(option).is_file()):
        if not Path(option).is_file():
            raise InputError(
                f"--classes is {option!r}; it must be a count, names with commas, or a file"
            )
        return read_class_file(Path(option))
    return ClassList.of([name.strip() for name in option.split(",")])


def find_class_file(files: Sequence[Path]) -> ClassList | None:
    """From the most telling kind of class file among these. Its copies must agree."""
    for name in CLASS_FILES:
        class_lists = {read_class_file(path): path for path in files if path.name.lower() == name}
        if len(class_lists) > 1:
            first, second, *_ = class_lists.values()
            raise InputError(f"{first} and {second} differ; make them the same")
        if class_lists:
            return next(iter(class_lists))
    return None


def read_class_file(path: Path) -> ClassList:
    lines = read_lines(path)
    try:
        if path.suffix.lower() == ".csv":
            return _from_table(lines)
        entries = [line for line in lines if not line.startswith("#")]
        if path.name.lower() == CLASS_FILES[0] or any(map(_COLOURED.fullmatch, entries)):
            return _from_label_map(entries)
        if len(entries) < len(lines):
            raise InputError("a line with # would be a class and shift the ids after it; remove it")
        if lines and all(map(_COLOUR_FIRST.fullmatch, lines)):
            rows = [line.split(maxsplit=3) for line in lines]
            return _coloured([(name, (int(r), int(g), int(b))) for r, g, b, name in rows])
        if lines and all(map(_NUMBERED.fullmatch, lines)):
            return _from_table(["value,name", *(_NUMBERED.sub(r"\1,\2", line) for line in lines)])
        lines = ["background", *lines] if len(lines) == 1 else lines
        # labelme's labels.txt lists void first, with no id.
        return ClassList.of(lines[1:] if lines[:1] == ["__ignore__"] else lines)
    except InputError as error:
        raise InputError(f"{path} is no usable class file: {error}") from error


def _from_label_map(lines: list[str]) -> ClassList:
    """CVAT's `name:r,g,b::`. A label with no colour, such as a body part, is in no mask."""
    if not any(":" in line for line in lines):
        return ClassList.of(lines)
    entries = []
    for line in lines:
        if not (match := _COLOURED.fullmatch(line)):
            raise InputError(f"the line {line[:60]!r} must have the form name:r,g,b")
        if match[2]:
            entries.append((match[1], (int(match[2]), int(match[3]), int(match[4]))))
    return _coloured(entries)


def _from_table(lines: list[str]) -> ClassList:
    """Roboflow's `value, name`, or `name, r, g, b`, below a header or not."""
    separator = ";" if lines and lines[0].count(";") > lines[0].count(",") else ","
    cells = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = [row for each in cells if (row := [cell.strip() for cell in each if cell.strip()])]
    columns = len(rows[0]) if rows else 0  # Roboflow does not quote a name with a comma in it
    rows = rows if rows and any(cell.isdecimal() for cell in rows[0]) else rows[1:]
    if all(len(row) == 4 and all(map(str.isdecimal, row[1:])) for row in rows):
        return _coloured([(name, (int(r), int(g), int(b))) for name, r, g, b in rows])
    for row in rows:
        if len(row) < 2 or not row[0].isdecimal():
            raise InputError(
                f"the row {', '.join(row)[:60]!r} must be `value, name` or `name, r, g, b`"
            )
    rows.sort(key=lambda row: int(row[0]))
    return ClassList.of(
        [", ".join(row[1:]) if columns == 2 else row[1] for row in rows],
        ids=[int(row[0]) for row in rows],
    )


def _coloured(entries: list[tuple[str, Colour]]) -> ClassList:
    classes = [entry for entry in entries if entry[1] != VOC_COLOURS[VOID]]
    return ClassList.of([name for name, _ in classes], colours=[colour for _, colour in classes])
