"""The files of a data set: as a list, grouped by the form of their names, and indexed by name."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from fcnkit.core.files import find_files
from fcnkit.core.images.files import IMAGE_SUFFIXES
from fcnkit.data.files.names import SPLIT_WORDS, TOKEN, is_derived, role_of_word, split_of

PICTURE_SUFFIXES = (*IMAGE_SUFFIXES, ".gif")
_MOST_NAMED_FOLDERS = 20  # side by side; more are scenes or samples, and are shown as `*`
_COMMON_WORD = 0.1  # the share of a folder's files that have a word which is part of their form
_NUMBER = re.compile(r"(?<![^\W_])[0-9a-f]{8,}|\d+")  # or a hash
_FEW = 8
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")

_Items = TypeVar("_Items", bound=Sequence[str])


class File(NamedTuple):
    path: Path
    folders: tuple[str, ...]  # below the data set's folder
    stem: str
    suffix: str  # in lower case

    @property
    def is_picture(self) -> bool:
        return self.suffix in PICTURE_SUFFIXES

    @property
    def relative(self) -> str:
        return "/".join((*self.folders, self.stem + self.suffix))


def normalised(name: str) -> str:
    """A path as any system spells it."""
    return unicodedata.normalize("NFC", name).replace("\\", "/")


def without_extension(name: str) -> str:
    """Less the image extension that a mask's name or a list may keep."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in PICTURE_SUFFIXES else name


def list_files(folder: Path) -> list[File]:
    skipped, files = len(folder.parts) - folder.is_file(), []
    for path in find_files(folder, with_broken_links=True):
        *folders, name = unicodedata.normalize("NFC", "/".join(path.parts[skipped:])).split("/")
        if name.lower() not in _SYSTEM_FILES and "__MACOSX" not in folders:
            stem, suffix = os.path.splitext(name)
            files.append(File(path, tuple(folders), stem, suffix.lower()))
    return files


def common_start(items: Sequence[_Items]) -> _Items:
    """Of names, or of sequences of names."""
    return os.path.commonprefix(items)  # type: ignore[arg-type,return-value]  # noqa: RUF071


def shared_folders(files: Iterable[File]) -> tuple[str, ...]:
    return tuple(common_start(list({file.folders for file in files})))


def group_by_form(files: Sequence[File]) -> dict[str, list[File]]:
    """Files whose paths have one form, such as `train/*_sat.jpg`."""
    children = defaultdict(set)
    for folders in {file.folders for file in files}:
        for depth, name in enumerate(folders):
            children[folders[:depth]].add(name)
    shown: dict[tuple[str, ...], str] = {}
    by_folder = defaultdict(list)
    for file in files:
        if file.folders not in shown:
            shown[file.folders] = "".join(
                f"{name}/" if len(children[file.folders[:depth]]) <= _MOST_NAMED_FOLDERS else "*/"
                for depth, name in enumerate(file.folders)
            )
        by_folder[shown[file.folders]].append(file)

    groups = defaultdict(list)
    for folder, members in by_folder.items():
        stems = [_NUMBER.sub("0", file.stem) for file in members]
        tokens = {stem: TOKEN.findall(stem) for stem in set(stems)}
        counts = Counter(token for stem in stems for token in set(tokens[stem]))
        least = max(_COMMON_WORD * len(members), 2)
        kept = {token for token, count in counts.items() if _is_fixed(token, count >= least)}
        forms = {stem: _form(each, kept) for stem, each in tokens.items()}
        for file, stem in zip(members, stems, strict=True):
            groups[f"{folder}{forms[stem]}{file.suffix}"].append(file)
    return {(each[0].relative if len(each) == 1 else form): each for form, each in groups.items()}


def _is_fixed(token: str, is_common: bool) -> bool:
    is_known = role_of_word(token.lower()) or token.lower() in SPLIT_WORDS
    return bool(is_known or (token.isalpha() and is_common) or not token.isalnum())


def _form(tokens: list[str], kept: set[str]) -> str:
    form = "".join(token if token in kept else "*" for token in tokens)
    # A single letter between numbers is as likely to be part of a code.
    return re.sub(r"\*(?:[-_. ]*(?:[^\W\d_](?=\*))?\*)+", "*", form)


class Index:
    """Finds the file that a list or an annotation names, though it has moved since."""

    def __init__(
        self, files: Iterable[File], is_unlikely: Callable[[File], bool] | None = None
    ) -> None:
        """Of a few files with one name, the unlikely ones are passed over."""
        self._is_unlikely = is_unlikely
        self._by_ending: dict[tuple[str, ...], list[File]] = defaultdict(list)
        self._folders: set[str] = set()
        for file in files:
            self._folders.update(file.folders)
            for start in range(len(file.folders) + 1):
                self._by_ending[(*file.folders[start:], file.stem)].append(file)

    def find(self, stated: str, near: File, split: str | None, strict: bool = True) -> list[File]:
        """The best matches. `near` names it; with `strict`, the extension must be the same."""
        stated = normalised(stated).strip()
        stem = without_extension(stated)
        suffix = stated[len(stem) :].lower()

        def with_suffix(files: list[File]) -> list[File]:
            same = [file for file in files if file.suffix == suffix]
            return same if same or (strict and suffix) else files

        beside = tuple(os.path.normpath("/".join([*near.folders, stem])).split(os.sep))
        found = [file for file in self._by_ending.get(beside, []) if file.folders == beside[:-1]]
        if found := with_suffix(found):
            return found
        parts = tuple(part for part in stem.split("/") if part not in ("", ".", ".."))
        for start in range(len(parts)):
            if found := with_suffix(self._by_ending.get(parts[start:], [])):
                if start == len(parts) - 1 > 0 and parts[-2] in self._folders:
                    # Else `b/1.jpg`, which is missing, would be taken for `a/1.jpg`.
                    found = [file for file in found if parts[-2] in file.folders]
                break
        if self._is_unlikely and 1 < len(found) <= _FEW:
            found = [file for file in found if not self._is_unlikely(file)] or found
        if len(found) > 1:
            found = [file for file in found if split_of(file.folders) == split] or found
            found = [file for file in found if not is_derived(file.folders)] or found
            depths = [len(shared_folders([file, near])) for file in found]
            deepest = max(depths)
            found = [file for file, depth in zip(found, depths, strict=True) if depth == deepest]
        return found
