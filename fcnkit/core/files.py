"""Finding files, and writing them so that a crash or a mistyped path loses nothing.

Every output is written here, under one rule: fcnkit replaces a file only if it wrote that file, as
the same kind of output, and nobody has changed it since. Anything else is set aside or refused.
"""

import filecmp
import itertools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fcnkit.core.checksums import add_checksum, is_unchanged
from fcnkit.core.errors import InputError
from fcnkit.core.urls import is_url, shown_name

PathLike = str | os.PathLike[str]

CACHE_VARIABLE = "FCNKIT_CACHE"
MAX_FILES = 2_000_000
SCRATCH = "scratch"  # the kind of a cache entry or a running job's state, which is always replaced
_COPY = "copy"  # the kind of a file that keeps its bytes, and so gets no checksum


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(base or os.path.expanduser("~/.cache")) / "fcnkit"


def find_files(folder: Path, *, with_broken_links: bool = False) -> list[Path]:
    """Every file below a folder, through links too, sorted, without hidden files and folders.

    A broken link may stand for a whole folder, so it is an error, unless the caller asks for those.
    """
    if not folder.is_dir():
        return [folder] if folder.is_file() else []
    files: list[Path] = []
    waiting: list[tuple[Path, tuple[str, ...]]] = [(folder, ())]
    while waiting:
        place, above = waiting.pop()
        if (real := os.path.realpath(place)) in above:  # a link back to a folder above it
            continue
        for entry in _visible_entries(place):
            path = place / entry.name
            if entry.is_symlink() and not os.path.exists(path):
                if not with_broken_links:
                    raise missing_file(path)
                files.append(path)
            elif entry.is_dir():
                waiting.append((path, (*above, real)))
            else:
                files.append(path)
        if len(files) > MAX_FILES:
            raise InputError(f"{folder} holds over {MAX_FILES:,} files; name a folder inside it")
    return sorted(files)


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except OSError as error:
        if folder.name == "lost+found":  # the file system's own, which only root may read
            return []
        raise InputError(
            f"cannot list {folder}: {error.strerror}; check its permissions"
        ) from error


def missing_file(path: PathLike) -> InputError:
    """The error for a path that leads nowhere."""
    name = os.fspath(path)
    if is_url(name):
        return InputError(f"{shown_name(name)} is a URL, and a file or folder is needed here")
    if os.path.islink(path):
        return InputError(
            f"{name} is a broken link to {os.readlink(path)}; restore or mount what it points to, "
            "or delete the link"
        )
    return InputError(f"{name} does not exist; check the path")


@contextmanager
def atomic_write(path: PathLike, kind: str = "") -> Iterator[BinaryIO]:
    """Open a file that appears under `path` only once it is whole. `kind` says what it is."""
    path = Path(path)
    draft = path.parent / f".fcnkit-{os.urandom(6).hex()}.part"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "x+b") as file:
            yield file
            file.flush()
            loses_nothing = kind == SCRATCH or _have_same_bytes(draft, path)
            if kind != _COPY:
                add_checksum(file, path.suffix, kind)
            file.flush()
            os.fsync(file.fileno())
        if not loses_nothing:
            make_room(path, kind)
        os.replace(draft, path)
    except OSError as error:
        raise unwritable(path, error.strerror or str(error)) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_bytes(path: PathLike, content: bytes, kind: str = "") -> None:
    with atomic_write(path, kind) as file:
        file.write(content)


def copy_file(source: Path, path: Path) -> None:
    """Byte for byte. Nothing is written if the copy is already there."""
    if not _have_same_bytes(source, path):
        with open(source, "rb") as original, atomic_write(path, _COPY) as file:
            shutil.copyfileobj(original, file)


def check_copy(source: Path, path: Path) -> None:
    """Another image of that name may have labels beside it, so it is never set aside."""
    check_output(path, (path.suffix.lower(),))
    if not (may_replace(path, _COPY) or _have_same_bytes(source, path)):
        raise InputError(f"{path} exists, and is not a copy of {source}; give -o another folder")


def may_replace(path: Path, kind: str) -> bool:
    """The rule. An absent or empty file has nothing to lose."""
    return not path.is_file() or not path.stat().st_size or is_unchanged(path, kind)


def make_room(path: Path, kind: str) -> None:
    if not may_replace(path, kind):
        log_kept(set_aside(path))


def set_aside(path: Path, *companions: Path) -> dict[Path, Path]:
    """Rename X.ext to the first free X.old1.ext, X.old2.ext and so on. Returns the new names.

    `companions`, whose names also begin with X, get the same number. Absent files are passed over.
    """
    for number in itertools.count(1):
        names = {
            each: each.with_name(f"{path.stem}.old{number}{each.name.removeprefix(path.stem)}")
            for each in (path, *companions)
        }
        if not any(map(os.path.lexists, names.values())):
            break
    return {old: old.rename(new) for old, new in names.items() if old.is_file()}


def log_kept(names: dict[Path, Path]) -> None:
    for old, new in names.items():
        logging.getLogger("fcnkit").warning("kept the earlier %s as %s", old, new)


def check_replaceable(path: Path, kind: str) -> None:
    """For where a true mask may lie: to set that aside would damage a data set."""
    if not may_replace(path, kind):
        raise InputError(
            f"{path} exists, and is not an unchanged {kind} from fcnkit, so it may be a true mask "
            "or other work of yours; write to another place, or delete that file"
        )


def check_output(path: Path, suffixes: tuple[str, ...], *inputs: Path) -> None:
    """Refuse, before any long work, an output that cannot or must not be written."""
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"the output {path} is also an input; give another name")
    if path.is_dir():
        raise InputError(f"the output {path} is a folder; give a file name")
    if path.suffix.lower() not in suffixes:
        raise InputError(f"the output is {path}; its name must end in {' or '.join(suffixes)}")
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.exists():
        raise missing_file(folder)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise unwritable(path, f"{folder} is not a writable folder")


def unwritable(path: Path, cause: str) -> InputError:
    return InputError(f"cannot write {path}: {cause}; choose another place or make room")


def _have_same_bytes(draft: Path, path: Path) -> bool:
    with suppress(OSError):
        return filecmp.cmp(draft, path, shallow=False)
    return False
