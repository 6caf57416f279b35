"""What a layout is given, and what it returns."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from fcnkit.core.errors import InputError
from fcnkit.data.files.archive import unpacked
from fcnkit.data.files.inventory import (
    File,
    Index,
    common_start,
    group_by_form,
    list_files,
    shared_folders,
)
from fcnkit.data.files.names import MASK, split_of
from fcnkit.data.files.patterns import EVERY_FILE, Entry, Pattern, fixed_part, is_pattern
from fcnkit.data.files.text import head_of
from fcnkit.data.labels.class_list import ClassList
from fcnkit.data.labels.drawing import Drawing
from fcnkit.data.labels.masks import content_of
from fcnkit.data.labels.pair import Pair
from fcnkit.data.options import DataOptions

SHEET_END = ".sheet.jpg"
EVERY_SPLIT = ""  # where a fault belongs that concerns no one split
CLASS_FILES = "/classes"  # and one that a trained model may have settled
UNUSED = "not needed"  # the role of a file that is known to add nothing

_Item = TypeVar("_Item")


class Choice(NamedTuple):
    """What --images or --masks names."""

    folder: Path
    pattern: Pattern
    files: list[File]

    @property
    def is_plain(self) -> bool:
        return self.pattern.text == EVERY_FILE


@dataclass
class Search:
    root: Path
    files: list[File]  # all of the data set's
    images: Choice | None
    masks: Choice | None
    options: DataOptions
    top: tuple[str, ...]  # the folders that hold all the data, whose names so say nothing
    _contents: dict[Path, str | None] = field(default_factory=dict)

    @classmethod
    def of(cls, options: DataOptions) -> "Search":
        folder = options.folder
        if folder and folder.is_file() and folder.suffix.lower() == ".zip":
            folder = unpacked(folder)
        if folder and not folder.is_dir():
            raise InputError(f"{folder} is no folder or .zip file; give the data set's folder")
        root = folder and Path(os.path.abspath(folder))
        files = list_files(root) if root else []
        images = _choose("--images", options.images, root, files)
        masks = _choose("--masks", options.masks, root, files)
        if masks and not root:
            root = masks.folder
            is_yolos = masks.files[0].suffix in (".yaml", ".yml")  # whose labels lie beside it
            files = list_files(root) if masks.is_plain or is_yolos else []
        chosen = [file for choice in (masks, images) if choice for file in choice.files]
        by_path = {file.path: file for file in (*files, *chosen)}
        files = [file for file in by_path.values() if not file.relative.endswith(SHEET_END)]
        top = shared_folders(file for file in files if file.is_picture)
        return cls(root or Path(), files, images, masks, options, top)

    @property
    def label_files(self) -> list[File]:
        return self.masks.files if self.masks else self.files

    @cached_property
    def pictures(self) -> list[File]:
        """Those that may be images."""
        return [file for file in (self.images or self).files if file.is_picture]

    @cached_property
    def index(self) -> Index:
        return Index(self.pictures, self._is_among_masks)

    @cached_property
    def stems(self) -> set[str]:
        return {file.stem for file in self.pictures}

    def entry(self, file: File) -> Entry:
        return Entry.of(file, len(common_start([self.top, file.folders])))

    def content_of(self, files: Sequence[File]) -> str | None:
        """What most of these files of one form look like."""
        votes = []
        for file in spread(files, 3):
            if file.path not in self._contents:
                self._contents[file.path] = content_of(file.path)
            votes.append(self._contents[file.path])
        return next((vote for vote in votes if 2 * votes.count(vote) > len(votes)), None)

    def _is_among_masks(self, file: File) -> bool:
        return self.content_of(self._forms[file.path]) == MASK

    @cached_property
    def _forms(self) -> dict[Path, list[File]]:
        groups = group_by_form(self.pictures).values()
        return {file.path: files for files in groups for file in files}

    def starting_like(self, suffix: str, start: bytes) -> list[File]:
        """The files of one format."""
        files = (file for file in self.label_files if file.suffix == suffix and file.path.is_file())
        return [file for file in files if re.search(start, head_of(file.path))]

    def split_named_by(self, file: File) -> str | None:
        """For a file that labels many images, such as `instances_val2017.json`."""
        return split_of((file.stem,)) or self.entry(file).split


class Found(NamedTuple):
    outcome: Pair | str  # or why there is none
    image: File | None
    labels: File
    split: str | None


@dataclass
class Layout:
    kind: str
    root: Path
    classes: ClassList | None = None
    found: list[Found] = field(default_factory=list)
    list_files: dict[Path, str] = field(default_factory=dict)  # splits that the format names
    roles: dict[Path, str] = field(default_factory=dict)
    faults: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by split
    notes: list[str] = field(default_factory=list)
    # `find_layout` fills in the rest.
    splits: dict[str, list[Pair]] = field(default_factory=dict)
    other_lists: list[str] = field(default_factory=list)  # splits that are read only by name
    only_split: str | None = None  # which holds all the data, and so became `train`
    files: list[File] = field(default_factory=list)

    @property
    def pairs(self) -> list[Pair]:
        return [each.outcome for each in self.found if isinstance(each.outcome, Pair)]

    def add_drawing(
        self, search: Search, file: File, stated: str, drawing: Drawing, split: str | None
    ) -> None:
        """For the image that the annotation `file` calls `stated`."""
        images = search.index.find(stated, file, split)
        if len(images) != 1:
            why = ambiguous_image(drawing, images) if images else missing_image(drawing)
            self.found.append(Found(why, None, file, split))
            return
        name = os.path.splitext(stated.replace("\\", "/"))[0]
        pair = Pair(name, images[0].path, drawing)
        self.found.append(Found(pair, images[0], file, split or search.entry(images[0]).split))


def missing_image(mask: object) -> str:
    return (
        f"{mask} has no image of that name; add the image, or say where the images are: "
        "--images FOLDER, or patterns such as --images 'a/{id}.jpg' --masks 'b/{id}_gt.png'"
    )


def ambiguous_image(mask: object, images: Sequence[File]) -> str:
    return (
        f"{mask} may belong to {images[0].path} or to {images[1].path}, which share a name; keep "
        "one, or choose with --images"
    )


def option(name: str, value: str) -> str:
    """As it is typed."""
    return f"{name} {shlex.quote(value)}"


def spread(items: Sequence[_Item], count: int) -> Sequence[_Item]:
    """An even sample."""
    return items[:: max(-(-len(items) // count), 1)]


def _choose(name: str, value: object, root: Path | None, files: list[File]) -> Choice | None:
    """A folder, file or pattern below the data set's folder if it is there, else as it stands."""
    if value is None:
        return None
    text = str(value).replace(os.sep, "/")
    places = [root, root.joinpath(*shared_folders(files)[:1]), Path()] if root else [Path()]
    for place in dict.fromkeys(places):
        if is_pattern(text) and not os.path.exists(place / text):
            fixed, rest = fixed_part(text)
        else:
            fixed, rest = text, EVERY_FILE
        base = Path(os.path.abspath(place / fixed))
        if not os.path.exists(base):
            continue
        below = files if root and root in (base, *base.parents) else list_files(base)
        if base.is_file():
            return Choice(
                base.parent, Pattern(base.parent, "*"), [f for f in below if f.path == base]
            )
        pattern = Pattern(base, rest)
        if chosen := [entry.file for entry in pattern.entries(below)]:
            return Choice(base, pattern, chosen)
    raise InputError(f"{name} is {text}, and no file is there; check the path")
