"""Patterns of paths, such as `masks/{class}/{id}.png`: choosing files by one, and writing one."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from fcnkit.core.errors import InputError
from fcnkit.data.files.inventory import File, common_start, normalised, without_extension
from fcnkit.data.files.names import SPLIT_WORDS, TOKEN, read_name, split_of

EVERY_FILE = "**/{id}.*"
MAX_FIELDS = 4  # in one name; the time to match grows as a power of it
_FIELD = re.compile(r"(\{[^{}/]*\}|\*\*/|\*)")
_SHORT_SPLITS = {"tr": "train", "default": "train", "va": "val", "te": "test", "ts": "test"}


class Entry(NamedTuple):
    """A file, and what its path says of it."""

    file: File
    name: str  # its {id}
    folders: tuple[str, ...]  # those that the pattern leaves open
    split: str | None
    label: str | None = None  # its {class}

    @classmethod
    def of(cls, file: File, skipped: int = 0) -> "Entry":
        """`skipped` outer folders say nothing of it."""
        folders = file.folders[skipped:]
        return cls(file, without_extension(file.stem), folders, split_of(folders))


def is_pattern(text: str) -> bool:
    return bool(_FIELD.search(text))


def fixed_part(text: str) -> tuple[str, str]:
    """A pattern's folders up to its first field, and the rest."""
    cut = text.rfind("/", 0, len(_FIELD.split(text)[0])) + 1
    return text[:cut], text[cut:]


class Pattern:
    def __init__(self, base: Path | None, text: str) -> None:
        """With no `base`, it is matched with paths below the data set's folder."""
        self.base, self.text = base, normalised(text)
        pieces = _FIELD.split(self.text)
        for field in set(pieces[1::2]) - {"{id}", "{split}", "{class}", "*", "**/"}:
            raise InputError(f"{text} has {field}; a pattern has {{id}}, {{split}}, {{class}} or *")
        if max(len(_FIELD.findall(name)) for name in text.split("/")) > MAX_FIELDS or (
            pieces.count("**/") > 2
        ):
            raise InputError(f"{text} has over {MAX_FIELDS} fields in a name, or over two **")
        self._free = re.compile(self._expression(pieces, set()), re.IGNORECASE | re.DOTALL)
        # Given an id before the path, this tells whether the path can have that id.
        given = r"(?P<id>[^/]+)\0" + self._expression(pieces, {"id"})
        self._given = re.compile(given, re.IGNORECASE | re.DOTALL)

    @property
    def combines(self) -> bool:
        """Whether it lets an image have several masks."""
        return self.text != EVERY_FILE and bool(re.search(r"\{class\}|(?<!\.)\*", self.text))

    def entries(self, files: Iterable[File], ids: Collection[str] = ()) -> list[Entry]:
        """Where a name can be cut in several ways, the way that gives one of `ids` is taken."""
        base, entries = os.path.join(self.base, "") if self.base else "", []
        for file in files:
            if not str(file.path).startswith(base):
                continue
            relative = normalised(str(file.path)[len(base) :]) if base else file.relative
            if not (match := self._free.fullmatch(relative)):
                continue
            if ids and "id" in self._free.groupindex and match["id"] not in ids:
                tries = (f"{part}\0{relative}" for part in parts_of(match["id"]) if part in ids)
                match = next(filter(None, map(self._given.fullmatch, tries)), match)
            entries.append(self._entry(file, relative, match.groupdict()))
        return entries

    def _entry(self, file: File, relative: str, fields: dict[str, str]) -> Entry:
        open_folders = (text for key, text in fields.items() if key.startswith("folder"))
        folders = tuple(filter(None, "/".join(open_folders).split("/")))
        split: str | None
        if word := fields.get("split"):
            split = read_name(word).split or _SHORT_SPLITS.get(word.lower(), word)
        else:
            named = (fields.get("class"), fields.get("id"))
            split = split_of(tuple(name for name in relative.split("/")[:-1] if name not in named))
        name = without_extension(fields.get("id", file.stem))
        return Entry(file, name, folders, split, fields.get("class"))

    @staticmethod
    def _expression(pieces: list[str], seen: set[str]) -> str:
        expression = ""
        for place, piece in enumerate(pieces):
            in_folder = "/" in "".join(pieces[place:])
            if place % 2 == 0:
                expression += re.escape(piece)
            elif piece == "**/":
                expression += f"(?P<folder{place}>(?:[^/]+/)*)"
            elif piece == "*":
                expression += f"(?P<folder{place}>[^/]*?)" if in_folder else "[^/]*?"
            elif (field := piece[1:-1]) in seen:
                expression += f"(?P={field})"
            else:
                seen.add(field)
                expression += f"(?P<{field}>[^/]+{'' if field == 'id' else '?'})"
        return expression


def parts_of(name: str) -> list[str]:
    """The runs of whole words and numbers in a name, longest first."""
    cuts = [0, *itertools.accumulate(map(len, TOKEN.findall(name)))]
    parts = [name[start:end] for start, end in itertools.combinations(cuts, 2)]
    return sorted(parts, key=len, reverse=True)


def pattern_of(file: File, partner: File) -> str:
    """A pattern for files like this one, whose {id} is what it shares with its image or mask."""
    own, other = TOKEN.findall(file.stem), TOKEN.findall(partner.stem)
    start, _, length = SequenceMatcher(None, own, other, autojunk=False).find_longest_match()
    shared = "".join(own[start : start + length])
    before, after = "".join(own[:start]), "".join(own[start + length :])
    core = shared.strip("-_. ")
    name = before + shared.replace(core, "{id}", 1) + after if core else file.stem
    is_marked = len(file.folders) > 1 or name != "{id}"  # else `*` would match the images too
    folders = [
        "*" if each in partner.folders and is_marked else _any_split(each) for each in file.folders
    ]
    if file.stem in partner.folders and not core:  # each image has a folder of its own
        name = "{id}"
    elif not core and file.folders and file.folders[-1:] == partner.folders[-1:]:
        folders[-1] = "{id}"
    return "/".join([*folders, _any_split(name) + file.suffix])


def _any_split(name: str) -> str:
    if not read_name(name).split:
        return name
    words = "|".join(sorted(SPLIT_WORDS, key=len, reverse=True))
    return re.sub(f"(?i)(?:{words}|(?<=^images|^labels)T[rs]$)", "*", name)


def joined_pattern(patterns: Sequence[str], field: str) -> str | None:
    """One pattern for all of these, with `field` where they differ, if that is in one name."""
    rows = [re.findall(r"\{id\}|[^\W_]+|.", pattern) for pattern in patterns]
    head = common_start(rows)
    tail = common_start([row[len(head) :][::-1] for row in rows])[::-1]
    middles = ["".join(row[len(head) : len(row) - len(tail)]) for row in rows]
    if any("/" in each or "{id}" in each for each in middles) or (field != "*" and "" in middles):
        return None
    return "".join([*head, field, *tail])
