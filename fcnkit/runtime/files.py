"""Writing files so that a crash or a mistyped path loses nothing."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fcnkit.runtime.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that appears under `path` only once it is whole."""
    path = Path(path)
    draft = path.parent / f".fcnkit-{secrets.token_hex(6)}.part"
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
