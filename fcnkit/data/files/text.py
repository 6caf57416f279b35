"""Reading a data set's text, JSON, YAML and XML files, within limits and running no code."""

import json
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fcnkit.core.errors import InputError, require

MAX_TEXT_BYTES = 64 << 20
MAX_YAML_BYTES = 1 << 20
MAX_ANNOTATION_BYTES = 2 << 30
HEAD_BYTES = 4096


def head_of(path: Path) -> bytes:
    """The start of a file, which tells its format."""
    with _open(path) as file:
        return file.read(HEAD_BYTES)


def ends_of(path: Path, size: int) -> bytes:
    """So many bytes at the start of a file, and at its end."""
    with _open(path) as file:
        head = file.read(size)
        file.seek(max(path.stat().st_size - size, len(head)))
        return head + file.read()


def read_lines(path: Path) -> list[str]:
    """The lines of a UTF-8 text file that are not blank, without the spaces around them."""
    lines = [line.strip(" \xa0") for line in _text(path).splitlines() if line.strip(" \xa0\t,;")]
    for line in lines:
        if not line.replace("\xa0", " ").replace("\t", " ").isprintable():
            raise InputError(
                f"{path} has the line {line[:60]!r}, with an invisible character; "
                "save it as UTF-8 with one plain name a line"
            )
    return lines


def read_json(path: Path) -> Any:
    try:
        return json.loads(_content(path, MAX_ANNOTATION_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); save it again, as UTF-8") from error


def read_yaml(path: Path) -> Any:
    """Every scalar stays text, so that a class may be called `no` or `007`."""
    yaml = require("yaml", extra="train", purpose="Reading YAML")
    content = _content(path, MAX_YAML_BYTES)
    try:
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content)):
            raise InputError(f"{path} has a YAML alias (*name); write its value out")
        return yaml.load(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is not valid YAML ({cause}); correct it") from error


def read_xml(path: Path) -> ElementTree.Element:
    class WithoutEntities(ElementTree.TreeBuilder):
        def doctype(self, *_: object) -> None:
            raise InputError(f"{path} has a DOCTYPE, which may expand without limit; remove it")

    parser = ElementTree.XMLParser(target=WithoutEntities())
    try:
        return ElementTree.fromstring(_content(path, MAX_ANNOTATION_BYTES), parser)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML ({error}); export it again") from error


def _text(path: Path) -> str:
    try:
        return _content(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error


def _content(path: Path, most: int) -> bytes:
    with _open(path) as file:
        if path.stat().st_size > most:
            raise InputError(f"{path} is over {most >> 20} MB, the most for its kind; split it up")
        return file.read()


def _open(path: Path) -> Any:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
