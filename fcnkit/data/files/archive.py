"""Unpacking a data set that was downloaded as a `.zip`, once, into the cache."""

import hashlib
import logging
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from fcnkit.core.errors import InputError
from fcnkit.core.files import MAX_FILES, cache_folder

MAX_BYTES = 100 << 30
MAX_RATIO = 100  # of the unpacked size to the file's; images hardly shrink at all
_SMALL = 256 << 20  # the ratio of a smaller data set does not matter

log = logging.getLogger("fcnkit")


def unpacked(archive: Path) -> Path:
    """The data set's folder: the archive's only one, if it has just that."""
    folder = _unpack(archive)
    inside = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    return inside[0] if len(inside) == 1 and inside[0].is_dir() else folder


def _unpack(archive: Path) -> Path:
    status = archive.stat()
    key = repr((archive.resolve(), status.st_size, status.st_mtime_ns)).encode()
    folder = cache_folder().absolute() / "zips" / hashlib.sha256(key).hexdigest()[:12]
    folder /= archive.stem.strip(".") or "data"
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (
            zipfile.ZipFile(archive) as source,
            tempfile.TemporaryDirectory(dir=folder.parent) as draft,
        ):
            members = _members(archive, source, shutil.disk_usage(draft).free)
            log.info("unpacking %s into %s", archive, folder)
            for member, parts in members:
                target = Path(draft, "data", *parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                with source.open(member) as packed, target.open("xb") as file:
                    shutil.copyfileobj(packed, file)
            if not folder.is_dir():  # another process may have been faster
                Path(draft, "data").rename(folder)
    except (OSError, zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError) as error:
        if not folder.is_dir():
            raise InputError(
                f"cannot unpack {archive}: {error}; download it again, or unpack it yourself"
            ) from error
    return folder


def _members(
    archive: Path, source: zipfile.ZipFile, free: int
) -> list[tuple[zipfile.ZipInfo, tuple[str, ...]]]:
    """Each file and its path. `zipfile` gives no more of a file than the size that it states."""
    files = [each for each in source.infolist() if not each.filename.endswith(("/", "\\"))]
    total = sum(each.file_size for each in files)
    most = min(max(MAX_RATIO * archive.stat().st_size, _SMALL), MAX_BYTES, free)
    if total > most or not 0 < len(files) <= MAX_FILES:
        raise InputError(
            f"{archive} unpacks to {len(files):,} files and {total >> 20:,} MB, and the most here "
            f"is {MAX_FILES:,} and {most >> 20:,} MB; if you trust it, unpack it yourself"
        )
    paths = [PureWindowsPath(each.filename) for each in files]  # which takes either slash
    for path in paths:
        if path.anchor or ".." in path.parts:
            raise InputError(
                f"{archive} has the path {path.as_posix()}, which leaves its folder; pack it again"
            )
    return [(each, path.parts) for each, path in zip(files, paths, strict=True)]
