"""Reading a class file, or the value of --classes."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fcnkit.core.errors import InputError
from fcnkit.core.spec import check_class_count
from fcnkit.core.voc import VOID, Colour
from fcnkit.data.files.text import read_json, read_lines, read_yaml
from fcnkit.data.labels.class_list import BLACK, ClassList

CLASS_FILE = "class_names.txt"
CLASS_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".names", ".json", ".yaml", ".yml")

# What a header may call each column, the clearest first.
_NAME_HEADERS = (
    "(class|label|category)?names?|title", "class(es)?", "labels?|category|object|description",
)  # fmt: skip
_ID_HEADERS = (
    "(pixel|gr[ae]y|mask|label|class)?(value|level)|pixel|gr[ae]y",
    "(class|label|category|train)?(id|idx|index|number|code)|no|class|label",
)
_COLOUR_HEADER = "(rgb|hex)?(colou?r)?(rgb|hex)?(code)?"
_CHANNEL_HEADERS = ("r|red", "g|green", "b|blue")
_TITLE_LINES = 5  # at most, above a header
_CLASSES_KEYS = ("id2label", "label_map", "labels", "classes", "names", "categories", "label2id")

_LABEL_MAP = re.compile(r"(.+?)\s*:\s*(?:(\d+\s*,\s*\d+\s*,\s*\d+)\s*(?::[^:]*){0,2}|:[^:]*:[^:]*)")
_GAP = r"[\s,;:=|]+"
_ID = r"(?P<id>-?\d+)"
_NAME = r"(?P<name>.*[^\s,;:=|])"
_COLOUR = rf"(?P<colour>#[0-9a-fA-F]{{6}}|\d+{_GAP}\d+{_GAP}\d+)"
_ROW_FORMS = [
    re.compile(_GAP.join(columns) + r"[\s,;]*")
    for columns in (
        (_ID, _NAME, _COLOUR), (_ID, _COLOUR, _NAME), (_NAME, _ID, _COLOUR), (_COLOUR, _NAME),
        (_NAME, _COLOUR), (_ID + r"[.)]?", _NAME), (_NAME, _ID),
    )
]  # fmt: skip
# What people write between an id and its name: `1 - cat`, `cat -> 1`, `cat (1)`.
_LINK = re.compile(r"(?<=\d)\s+-\s+|\s+-\s+(?=\d+$)|\s*[-=]+>\s*|\s*\((\d+)\)$")
_NUMBER_CELL = re.compile(r"(^|[\t,;])\s*[\d.]+\s*($|[\t,;])")
_BRACKETED = re.compile(r"[(\[]\s*(\d+)[,\s]+(\d+)[,\s]+(\d+)\s*[)\]]")

Row = Mapping[str, Any]  # with a "name", and perhaps an "id" and a "colour"


def parse_classes(option: str, folder: Path | None = None) -> ClassList:
    """A count, names with commas, `id=name` with commas, or a file, here or in `folder`."""
    if option.strip().isdecimal():
        check_class_count(int(option))
        return ClassList(int(option))
    for path in (Path(option), *([folder / option] if folder else [])):
        if len(option.encode()) < 255 and path.is_file():
            return read_class_file(path)
    if "," not in option and "=" not in option:
        raise InputError(
            f"--classes is {option!r}; it must be a count, names with commas, or a file"
        )
    items = [item.strip() for item in option.split(",")]
    if not any(re.search(r"^\d+ *=|= *\d+$", item) for item in items):
        return ClassList.of(items)
    if not (rows := _rows_by_form(items)):
        raise InputError(f"--classes is {option[:80]!r}; give every class as id=name, or none")
    return _class_list(rows)


def read_class_file(path: Path) -> ClassList:
    suffix = path.suffix.lower()
    read = {".json": read_json, ".yaml": read_yaml, ".yml": read_yaml}.get(suffix)
    content = read(path) if read else read_lines(path)
    try:
        rows = _rows_of_document(content) if read else _rows_of_lines(content, suffix == ".csv")
        return replace(_class_list(rows), file=str(path))
    except (InputError, KeyError, TypeError, ValueError, IndexError, csv.Error) as error:
        cause = error if isinstance(error, InputError) else "it is not a table of classes"
        raise InputError(f"{path} is no usable class file: {cause}") from error


def _class_list(rows: Sequence[Row]) -> ClassList:
    if rows and "id" in rows[0]:  # no mask holds a negative id
        rows = sorted((row for row in rows if _id(row) >= 0), key=_id)
    rows = [
        row for row in rows if row["name"] != "__ignore__" or "id" in row
    ]  # as labelme lists it
    names = [str(row["name"]).strip().strip('"') for row in rows]
    ids = [_id(row) for row in rows if "id" in row]
    colours = [_colour(row["colour"]) for row in rows if row.get("colour") not in (None, "")]
    if len(names) == 1:
        names, ids = ["background", *names], ids and [0, ids[0] or 1]
        colours = colours and [BLACK, *colours]
    classes = ClassList.of(names, ids, colours if len(colours) == len(names) else ())
    # What is void at 255 is no output of a model either.
    is_void = classes.without_void().void_ids == (VOID,)
    return classes.without_void() if is_void else classes


def _id(row: Row) -> int:
    if not re.fullmatch(r"-?\d+(\.0)?", text := str(row["id"]).strip()):
        raise InputError(f"the id of {row['name']!r} is {text[:20]!r}; it must be a whole number")
    return int(text.removesuffix(".0"))


def _colour(value: object) -> Colour:
    parts = re.findall(r"[\d.]+", re.sub(r"\.0\b", "", str(value)))
    if match := re.fullmatch("#?([0-9a-fA-F]{6})", str(value).strip()):
        red, green, blue = bytes.fromhex(match[1])
    elif parts[2:] and parts[3:] in ([], ["255"]) and "." not in "".join(parts):  # or opaque RGBA
        red, green, blue = map(int, parts[:3])
    else:
        raise InputError(f"the colour {str(value)[:40]!r} must be r,g,b or #rrggbb")
    return red, green, blue


def _rows_of_lines(lines: list[str], is_csv: bool) -> list[Row]:
    lines = [
        _BRACKETED.sub(lambda match: f"#{bytes(map(int, match.groups())).hex()}", line)
        for line in lines
    ]
    entries = [line.strip() for line in lines if not re.match("#(?![0-9a-fA-F]{6})", line)]
    if (matches := list(map(_LABEL_MAP.fullmatch, entries))) and all(matches):
        # CVAT's. A label with no colour, such as a body part, is in no mask.
        return [{"name": match[1], "colour": match[2]} for match in matches if match and match[2]]
    for place, line in enumerate(lines[:_TITLE_LINES]):
        if rows := _rows_below_header(line.lstrip("# "), lines[place + 1 :]):
            return rows
    # In a plain list, `name` or `label` may be a class.
    headers = "|".join(_NAME_HEADERS) if is_csv else "names|classes|(class|label)names?"
    if entries[1:] and re.fullmatch(headers, _key(entries[0])):
        return _rows_of_lines(entries[1:], False)
    if rows := _rows_by_form(entries):
        return rows
    is_header = entries and re.search("[\t,;]", entries[0]) and not re.search(r"\d", entries[0])
    if is_header and (rows := _rows_by_form(entries[1:])):
        return rows
    for line in entries:
        if re.search(r"""[\t,;:=][\s"]*\d|^"?\d+[\s"]*[\t,;:=]|^[\[{]\s*(['"]|$)""", line):
            raise InputError(
                f"its lines, such as {line[:60]!r}, do not all have one form; give each class one "
                "line, below a header such as id,name or name,r,g,b"
            )
    numbered = [line for line in entries if re.match(r"\d+\s", line)]
    if 2 * len(numbered) > len(entries):
        raise InputError(f"{numbered[0][:60]!r} has an id and other lines have none; give all one")
    if len(entries) < len(lines):
        raise InputError("a line with # would be a class and shift the ids after it; remove it")
    if len(entries) == 1 and re.search("[\t,;]", entries[0]):
        entries = re.split("[\t,;]", entries[0].strip("\t,;"))
    return [{"name": line.rstrip("\t,;")} for line in entries]


def _rows_by_form(lines: Sequence[str]) -> list[Row] | None:
    """For a table with no header: the first order of columns that fits every line."""
    lines = [_LINK.sub(r" \1", line.replace('"', "")) for line in lines]
    for form in _ROW_FORMS:
        rows: list[Row] = [match.groupdict() for line in lines if (match := form.fullmatch(line))]
        # `type 1` and `type 2` are names.
        if rows and len(rows) == len(lines) == len({row["name"] for row in rows}):
            if all(re.search(_NUMBER_CELL, row["name"]) for row in rows):
                raise InputError("it has several columns of numbers; add a header, such as id,name")
            return rows
    return None


def _rows_below_header(line: str, lines: list[str]) -> list[Row] | None:
    separator = max("\t;,|:", key=line.count) if re.search("[\t;,|:]", line) else " "
    line = re.sub(r"(?i)\b(pixel|class|label|gr[ae]y) (?=value|id|name|index)", r"\1", line)
    body = [each for each in lines if not re.match("#(?![0-9a-fA-F]{6})", each)]
    cells = csv.reader([line, *body], delimiter=separator, skipinitialspace=True)
    header, *table = [[cell.strip() for cell in row] for row in cells]
    while header and not header[-1]:
        header.pop()
    if not table or any(re.fullmatch(r"\d+|#\w{6}", cell) for cell in header):
        return None
    names = _columns(header, _NAME_HEADERS)
    others = _columns(header, (*_ID_HEADERS, _COLOUR_HEADER, *_CHANNEL_HEADERS))
    if not (names and header[1:]) or (separator == " " and len({*names, *others}) < len(header)):
        return None
    if separator == " " and (rows := _rows_by_form(body)) and len(header) < len(table[0]):
        return rows
    for row in table:  # Roboflow does not quote a name with a comma in it
        while len(row) > len(header) and not row[-1]:
            row.pop()
        span = slice(names[0], names[0] + max(len(row) - len(header), 0) + 1)
        row[span] = [(" " if separator == " " else f"{separator} ").join(row[span])]
        row += [""] * (len(header) - len(row))
    return _rows_of_table(header, table)


def _rows_of_table(header: list[str], table: list[list[Any]]) -> list[Row]:
    columns = [list(column) for column in zip(*table, strict=True)]
    numeric = [all(re.fullmatch(r"-?\d+(\.0)?", str(cell)) for cell in each) for each in columns]
    name = min(_columns(header, _NAME_HEADERS), key=numeric.__getitem__)
    fields = {"name": columns[name]}
    channels = [_columns(header, [each])[:1] for each in _CHANNEL_HEADERS]
    if all(channels):
        fields["colour"] = list(zip(*(columns[place] for (place,) in channels), strict=True))
    elif colour := _columns(header, [_COLOUR_HEADER]):
        fields["colour"] = columns[colour[0]]
    ids = next(filter(None, ({*_columns(header, [each])} - {name} for each in _ID_HEADERS)), set())
    in_order = list(map(str, range(len(table))))
    if not ids and "colour" not in fields:  # a column of numbers may be the ids, under any header
        unknown = [
            place for place, each in enumerate(columns) if numeric[place] and each != in_order
        ]
        if unknown := [place for place in unknown if place != name]:
            raise InputError(f"the column {header[unknown[0]]!r} may hold the ids; call it id")
    if len({tuple(columns[place]) for place in ids}) > 1:
        both = " and ".join(repr(header[place]) for place in sorted(ids))
        raise InputError(f"the masks' values may be in the columns {both}; call that one value")
    if ids:
        fields["id"] = columns[ids.pop()]
    return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]


def _key(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _columns(header: Sequence[str], kinds: Sequence[str]) -> list[int]:
    keys = list(enumerate(map(_key, header)))
    return [place for kind in kinds for place, key in keys if key and re.fullmatch(kind, key)]


def _rows_of_document(document: Any) -> list[Row]:
    """Of JSON or YAML: names, records, or a map between names and ids or colours."""
    outer = document if isinstance(document, dict) else {}
    key = next((key for key in _CLASSES_KEYS if isinstance(outer.get(key), dict | list)), None)
    classes = outer[key] if key else document
    if "label_mapping" in outer:
        raise InputError("it has a label_mapping; give a file with each class's value in the masks")
    if isinstance(classes, dict) and all(isinstance(each, dict) for each in classes.values()):
        classes = [
            {"id" if name.isdecimal() else "name": name, **each} for name, each in classes.items()
        ]
    if isinstance(classes, list) and all(isinstance(each, dict) for each in classes):
        header = list(classes[0])
        return _rows_of_table(header, [[each[cell] for cell in header] for each in classes])
    if isinstance(classes, list):
        return [{"name": name + ""} for name in classes]
    if not isinstance(classes, dict):
        raise TypeError
    if not all(map(str.isdecimal, classes)):
        is_id = all(re.fullmatch(r"-?\d{1,5}", str(each)) for each in classes.values())
        return [{"name": name, "id" if is_id else "colour": each} for name, each in classes.items()]
    if key == "names":  # YOLO's numbers leave out the background
        return [{"name": classes[str(place)]} for place in range(len(classes))]
    colours = outer.get("segmentation_colors")  # Datumaro's
    return [
        {"id": value, "name": name + "", "colour": colours[place] if colours else None}
        for place, (value, name) in enumerate(
            sorted(classes.items(), key=lambda each: int(each[0]))
        )
    ]
