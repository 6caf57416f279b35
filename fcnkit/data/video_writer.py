"""Writing H.264 in MP4, through PyAV."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

from fcnkit.core.errors import InputError, require
from fcnkit.core.files import atomic_write
from fcnkit.data.video import Format, Frame

Write = Callable[[Frame], None]

_CLOCK = Fraction(1, 90_000)  # MPEG's own, which holds every usual rate exactly
_QUALITY = {"preset": "superfast", "crf": "20"}
# An ordinary MP4 has its index at the end. This kind has one in each quarter of a second.
_FRAGMENTED = {
    "movflags": "empty_moov+default_base_moof",
    "frag_duration": "250000",
    "flush_packets": "1",
}


@contextmanager
def video_writer(path: Path, like: Format) -> Iterator[Write]:
    """A file that appears only once it is whole."""
    with atomic_write(path, "overlay") as file, _encoder(file, like, {}, _QUALITY) as write:
        yield write


@contextmanager
def recorder(path: Path, like: Format) -> Iterator[Write]:
    """A new file that plays at every moment, since a live source cannot be read again."""
    settings = _QUALITY | {"tune": "zerolatency"}  # or the encoder would hold frames back
    file = _GrowingFile(path)
    try:
        with _encoder(file, like, _FRAGMENTED, settings) as encode:

            def write(frame: Frame) -> None:
                encode(frame)
                file.commit()

            yield write
    finally:
        file.finish()


class _GrowingFile:
    """Takes the muxer's bytes, and adds them to the file only as whole fragments."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending = bytearray()
        self._file: BinaryIO | None = None
        self._whole_bytes = 0
        self._has_failed = False

    def write(self, content: bytes) -> int:
        self._pending += content
        return len(content)

    def commit(self) -> None:
        if self._has_failed or b"moof" not in self._pending:  # a header alone plays nothing
            return
        content, self._pending = memoryview(self._pending), bytearray()
        self._has_failed = True  # until it is all written: nothing may follow a gap
        try:
            if not self._file:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = open(self._path, "xb", buffering=0)  # noqa: SIM115
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise InputError(
                f"cannot write {self._path}: {error.strerror}; choose another place or make room"
            ) from error
        self._whole_bytes, self._has_failed = self._file.tell(), False

    def finish(self) -> None:
        try:
            self.commit()
        finally:
            if self._file:
                with self._file, suppress(OSError):
                    self._file.truncate(self._whole_bytes)
                    os.fsync(self._file.fileno())
                if not self._whole_bytes:
                    self._path.unlink()


@contextmanager
def _encoder(
    file: Any, like: Format, muxer_options: dict[str, str], codec_options: dict[str, str]
) -> Iterator[Write]:
    """Takes upright frames, each at its own time. The first one sets the size."""
    av = require("av", extra="video", purpose="Writing video")
    with av.open(file, "w", format="mp4", container_options=dict(muxer_options)) as container:
        stream: Any = container.add_stream("libx264", like.rate, dict(codec_options))
        codec = stream.codec_context
        stream.time_base = codec.time_base = _CLOCK
        duration = round(1 / like.rate / _CLOCK)

        def encode(image: Any) -> None:
            for packet in stream.encode(image):
                packet.duration = packet.duration or duration  # or players drop the last frame
                container.mux(packet)

        def write(frame: Frame) -> None:
            if not codec.is_open:
                codec.height, codec.width = size = frame.pixels.shape[:2]
                codec.pix_fmt = "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"
                codec.colorspace = 6  # BT.601, which FFmpeg converts RGB by
                if shape := like.pixel_shape:
                    is_turned = size[0] != like.stored_height
                    codec.sample_aspect_ratio = 1 / shape if is_turned else shape
            image = av.VideoFrame.from_ndarray(frame.pixels, format="rgb24")
            image.pts, image.time_base = round(frame.time / _CLOCK), _CLOCK
            encode(image)

        yield write
        encode(None)
