"""Reading video files, cameras and streams, through PyAV."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fcnkit.core.errors import InputError, require
from fcnkit.core.images.arrays import Levels
from fcnkit.core.urls import is_url, shown_name

VIDEO_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".ts",
    ".mts",
    ".wmv",
    ".3gp",
    ".flv",
)
STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "rtp", "http", "https", "srt", "udp", "tcp")
TIMEOUT_SECONDS = 15
_FORMATS_WITH_DURATION = ("mov", "matroska", "avi")  # for the others FFmpeg only estimates it
_SLACK_SECONDS = 0.05  # a stored duration is rounded, and may include the sound's padding
# Thermal and scientific cameras fill only a part of these, so the model's range must scale them.
_16_BIT_FORMATS = {"gray16": "gray16le", "rgb48": "rgb48le", "gbrp16": "rgb48le"}
_CAMERAS = {"linux": ("v4l2", "/dev/video{}"), "darwin": ("avfoundation", "{}")}


class Frame(NamedTuple):
    pixels: Levels  # upright; RGB bytes, or 16-bit values as they are stored
    time: Fraction  # in seconds


class Format(NamedTuple):
    rate: Fraction
    stored_height: int  # before any rotation
    pixel_shape: Fraction | None  # width over height


def is_live(source: str) -> bool:
    """A camera (`0`, `/dev/video0`, or `video=NAME` on Windows) or a URL."""
    is_camera = source.startswith(("/dev/video", "video=")) or source.isdecimal()
    is_file = os.path.isfile(source) or os.path.isdir(source)
    return (is_camera or is_url(source)) and not is_file


class Video:
    def __init__(self, source: str) -> None:
        self._av = require("av", extra="video", purpose="Reading video")
        self.is_live = is_live(source)
        self.name = shown_name(source) if self.is_live else source
        # A file may be a playlist in disguise, which must not reach the network.
        place, kind, options = f"file:{source}", None, {"protocol_whitelist": "file"}
        if self.is_live:
            place, options = source, {}
            if is_url(source):
                _check_scheme(source)
            else:
                kind, pattern = _CAMERAS.get(sys.platform, ("dshow", "{}"))
                place = pattern.format(source) if source.isdecimal() else source
        # Before 19, PyAV refuses a file whose tags are not UTF-8; from 19 it has no such option.
        is_strict = int(self._av.__version__.partition(".")[0]) < 19
        tags = {"metadata_errors": "ignore"} if is_strict else {}
        with self._translated_errors():
            self._container = self._av.open(
                place, format=kind, options=options, timeout=TIMEOUT_SECONDS, **tags
            )
        if not (self._container.streams.video and self._container.streams.video[0].codec_context):
            self.close()
            raise InputError(
                f"{self.name} holds no video of a kind that FFmpeg decodes; convert it"
            )
        self._stream = stream = self._container.streams.video[0]
        rate = Fraction(stream.average_rate or stream.guessed_rate or 25)
        self.format = Format(rate, stream.codec_context.height, stream.sample_aspect_ratio)
        self.frame_count: int | None = stream.frames or None
        self.duration = (self._container.duration or 0) / self._av.time_base  # 0: not known
        self.is_endless = self.is_live and not self.duration  # a URL may name a file
        self._is_avi = self._container.format.name == "avi"
        self._read_up_to = Fraction(0)  # in seconds

    def frames(self, every: float = 0) -> Iterator[Frame]:
        """At most one in `every` seconds. A cut-short file is an error, after its whole frames."""
        step = 1 / self.format.rate
        time, due = -step, Fraction(0)
        start: Fraction | None = None
        with self._translated_errors():
            for frame, stamp in self._decoded():
                start = stamp if start is None else start
                if stamp is not None and start is not None and stamp - start > time:
                    time = stamp - start
                else:
                    time += step
                if time >= due:
                    due = time + Fraction(every)
                    yield Frame(_upright(frame), time)
        if time < 0 or self._read_up_to + 2 * step + _SLACK_SECONDS < self._stored_duration():
            raise InputError(
                f"{self.name} is cut short at {max(float(time), 0):.1f} s; copy it again"
            )

    def _decoded(self) -> Iterator[tuple[Any, Fraction | None]]:
        """Each frame, with its time on the file's own clock.

        An AVI stores no time to show a frame at. It has one slot for each frame, left empty if the
        frame was dropped, and the frames are shown at the times of the filled slots.
        """
        slots: deque[Fraction] = deque()
        for packet in self._container.demux():  # of every stream: the sound may last longer
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = (stamp + (packet.duration or 0)) * packet.time_base
                self._read_up_to = max(self._read_up_to, end)
            if packet.stream is not self._stream:
                continue
            if self._is_avi and packet.size and packet.dts is not None:
                if not self._stream.codec_context.has_b_frames:
                    slots.clear()  # frames never come late, so a slot still here gave none
                slots.append(packet.dts * packet.time_base)
            for frame in packet.decode():
                if self._is_avi:
                    yield frame, slots.popleft() if slots else None
                else:
                    yield frame, None if frame.pts is None else frame.pts * frame.time_base

    def _stored_duration(self) -> float:
        """In seconds; 0 if the source has none that can be trusted."""
        if self.is_live or not self._container.format.name.startswith(_FORMATS_WITH_DURATION):
            return 0
        if self._is_avi:  # FFmpeg shortens a cut AVI's duration, but not its count of slots
            return max(self.duration, self._stream.frames * self._stream.time_base)
        return self.duration

    def close(self) -> None:
        self._container.close()

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except (self._av.FFmpegError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "FFmpeg has no such input"
            raise InputError(f"cannot read {self.name}: {cause}; check that it plays") from None


def _check_scheme(url: str) -> None:
    if not url.startswith(tuple(f"{scheme}://" for scheme in STREAM_SCHEMES)):
        raise InputError(
            f"cannot read {shown_name(url)}: a stream's URL must begin with one of "
            f"{', '.join(STREAM_SCHEMES)}, in lower case, and then ://"
        )


def _upright(frame: Any) -> Levels:
    """As its display matrix says, which a front camera's may mirror."""
    pixels = frame.to_ndarray(format=_16_BIT_FORMATS.get(frame.format.name[:-2], "rgb24"))
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()  # x, y go to ax + cy, bx + dy
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
