"""A checksum inside each file that fcnkit writes, which shows later that nobody has changed it.

It covers the content and the kind of output, such as "mask" or "report". It stands at the end of
the file, in a comment or another field that readers skip.
"""

import hashlib
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

_BLOCK_BYTES = 1 << 20


class _Field(NamedTuple):
    wrap: Callable[[bytes], bytes]
    ending: bytes = b""  # what must follow it, as the file's last bytes


def _png_chunk(name: bytes, content: bytes) -> bytes:
    crc = zlib.crc32(name + content)
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", crc)


_JPEG = _Field(lambda text: b"\xff\xfe" + struct.pack(">H", len(text) + 2) + text, b"\xff\xd9")
_MARKUP = _Field(lambda text: b"\n<!-- %s -->\n" % text)
_JSON = _Field(lambda text: b', "checksum": "%s"' % text, b"}")
_FIELDS = {
    ".png": _Field(
        lambda text: _png_chunk(b"tEXt", b"Checksum\0" + text), _png_chunk(b"IEND", b"")
    ),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".html": _MARKUP,
    ".htm": _MARKUP,
    ".xml": _MARKUP,
    ".json": _JSON,
    ".geojson": _JSON,
    ".tif": _Field(lambda text: text),  # readers follow offsets, and none leads here
    ".mp4": _Field(lambda text: struct.pack(">I4s", len(text) + 8, b"free") + text),
    ".onnx": _Field(lambda text: b"\x32" + bytes([len(text)]) + text),  # the model's doc_string
}


def add_checksum(file: BinaryIO, suffix: str, kind: str) -> None:
    """To a whole file that is open for reading and writing, if its format has a place for one."""
    field = _FIELDS.get(suffix.lower())
    length = file.seek(0, os.SEEK_END) - len(field.ending) if field else 0
    if field and length > 1:  # `{}` has no member for a comma to follow
        text = _checksum(file, length, kind)
        if file.read() == field.ending:
            file.seek(length)
            file.write(field.wrap(text) + field.ending)


def is_unchanged(path: Path, kind: str) -> bool:
    """Did fcnkit write this file, as this kind of output, and is it still as it was?"""
    if not (field := _FIELDS.get(path.suffix.lower())):
        return False
    try:
        with open(path, "rb") as file:
            tail_length = len(field.wrap(_checksum(file, 0, kind)) + field.ending)
            text = _checksum(file, file.seek(0, os.SEEK_END) - tail_length, kind)
            return file.read() == field.wrap(text) + field.ending
    except OSError:
        return False


def _checksum(file: BinaryIO, length: int, kind: str) -> bytes:
    """Of the first `length` bytes; the file is left just behind them."""
    digest = hashlib.sha256(kind.encode() + b"\0")
    file.seek(0)
    for start in range(0, length, _BLOCK_BYTES):
        digest.update(file.read(min(_BLOCK_BYTES, length - start)))
    return b"fcnkit " + digest.hexdigest().encode()
