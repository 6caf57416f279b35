"""What an engine builds, kept between processes. Losing it costs only time."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fcnkit import __version__
from fcnkit.core.errors import FcnkitError
from fcnkit.core.files import CACHE_VARIABLE, SCRATCH, atomic_write, cache_folder

_SUFFIX = ".fcnkit-cache"
_DIGEST_BYTES = 32

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Cache:
    """An entry is one file: a hash of its name and content, then the content. A key is JSON."""

    subfolder: str
    max_entries: int
    max_bytes: float = float("inf")

    def read(self, key: object) -> bytearray | None:
        """None if there is no entry, or if it does not match its hash."""
        path = self._path(key)
        try:
            with open(path, "rb") as file:
                digest = file.read(_DIGEST_BYTES)
                content = bytearray(os.fstat(file.fileno()).st_size - len(digest))
                file.readinto(content)
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)  # the least recently used go first
        return content if _digest(path, content) == digest else None

    def write(self, key: object, content: bytes) -> None:
        """Replaces the entry whole: of two processes that race, the later one simply wins."""
        if len(content) > self.max_bytes:
            return
        path = self._path(key)
        try:
            with atomic_write(path, SCRATCH) as file:
                file.writelines([_digest(path, content), content])
        except FcnkitError as error:
            log.warning("not cached, so it will be built again (%s); set %s", error, CACHE_VARIABLE)
            return
        with suppress(OSError):
            self._evict(path.parent)

    def _evict(self, folder: Path) -> None:
        total = 0
        newest_first = sorted(folder.glob(f"*{_SUFFIX}"), key=os.path.getmtime, reverse=True)
        for place, entry in enumerate(newest_first):
            total += entry.stat().st_size - _DIGEST_BYTES
            if place >= self.max_entries or total > self.max_bytes:
                entry.unlink()

    def _path(self, key: object) -> Path:
        name = hashlib.sha256(json.dumps([__version__, key], sort_keys=True).encode()).hexdigest()
        return cache_folder() / self.subfolder / f"{name[:32]}{_SUFFIX}"


def _digest(path: Path, content: bytes | bytearray) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(content)
    return digest.digest()
