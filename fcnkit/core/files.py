"""Finding files, and writing them so that a crash or a mistyped path loses nothing."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fcnkit.core.errors import InputError

PathLike = str | os.PathLike[str]

CACHE_VARIABLE = "FCNKIT_CACHE"
MAX_FILES = 2_000_000


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(base or os.path.expanduser("~/.cache")) / "fcnkit"


def find_files(folder: Path) -> list[Path]:
    """Every file below a folder, through links too, sorted, without hidden files and folders."""
    files, entered = [folder] if folder.is_file() else [], set()

    def fail(error: OSError) -> None:
        if isinstance(error, PermissionError) and Path(error.filename).name != "lost+found":
            raise InputError(
                f"cannot list {error.filename}: {error.strerror}; check its permissions"
            )

    for place, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        real = os.path.realpath(place)
        if any((real, str(parent)) in entered for parent in Path(place).parents):
            folders.clear()  # a link back to a folder above it
            continue
        entered.add((real, str(Path(place))))
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(place, name) for name in names if not name.startswith(".")]
        if len(files) > MAX_FILES:
            raise InputError(f"{folder} holds over {MAX_FILES:,} files; name a folder inside it")
    return sorted(files)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that appears under `path` only once it is whole."""
    path = Path(path)
    draft = path.parent / f".fcnkit-{os.urandom(6).hex()}.part"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        raise _unwritable(path, error.strerror or str(error)) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_bytes(path: PathLike, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def check_output(path: Path, suffixes: tuple[str, ...], *inputs: Path) -> None:
    """Refuse, before any long work, an output that cannot or must not be written."""
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"the output {path} is also an input; give another name")
    if path.is_dir():
        raise InputError(f"the output {path} is a folder; give a file name")
    if path.suffix.lower() not in suffixes:
        raise InputError(f"the output is {path}; its name must end in {' or '.join(suffixes)}")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise _unwritable(path, f"{folder} is not a writable folder")


def _unwritable(path: Path, cause: str) -> InputError:
    return InputError(f"cannot write {path}: {cause}; choose another place or make room")


def set_aside(path: Path) -> Path | None:
    """Rename X.ext, if it exists, to the first free X.old1.ext, X.old2.ext and so on."""
    if not path.exists():
        return None
    names = (path.with_stem(f"{path.stem}.old{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
