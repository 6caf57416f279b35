"""The cache of built engines and of the builder's timings. Losing it costs only time."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

from fcnkit import __version__
from fcnkit.core.errors import FcnkitError
from fcnkit.core.files import CACHE_VARIABLE, SCRATCH, cache_folder, write_bytes
from fcnkit.runtime.engines.tensorrt.files import ENGINE_FORMAT, BuiltEngine, Fingerprint

MAX_ENTRIES = 32

log = logging.getLogger("fcnkit")


def read_entry(key: object) -> bytes | None:
    """An entry's content; None if there is none, or if it does not match its hash."""
    path = _entry_path(key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # the least recently used go first
    digest, content = stored[:32], stored[32:]
    return content if hashlib.sha256(content).digest() == digest else None


def write_entry(key: object, content: bytes) -> None:
    """One file, replaced whole: of two processes that race, the later one simply wins."""
    try:
        write_bytes(_entry_path(key), hashlib.sha256(content).digest() + content, SCRATCH)
    except FcnkitError as error:
        log.warning("not cached, so it will be built again (%s); set %s", error, CACHE_VARIABLE)
        return
    with suppress(OSError):
        entries = sorted(cache_folder().glob("*.fcnkit-cache"), key=os.path.getmtime)
        for entry in entries[:-MAX_ENTRIES]:
            entry.unlink()


def cached_engine(fingerprint: Fingerprint) -> BuiltEngine | None:
    content = read_entry(fingerprint.to_dict())
    if content is None:
        return None
    length = int.from_bytes(content[:8], "little")
    record, plan = content[8 : 8 + length], content[8 + length :]
    built = BuiltEngine.from_record(plan, record, cache_folder())
    return built if built.fingerprint == fingerprint else None


def cache_engine(built: BuiltEngine) -> None:
    record = built.record()
    write_entry(
        built.fingerprint.to_dict(), len(record).to_bytes(8, "little") + record + built.plan
    )


def _entry_path(key: object) -> Path:
    text = json.dumps([__version__, ENGINE_FORMAT, key], sort_keys=True)
    name = hashlib.sha256(text.encode()).hexdigest()
    return cache_folder() / f"{name[:32]}.fcnkit-cache"
