"""Reading and writing video, through PyAV."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fcnkit.core.errors import InputError, require
from fcnkit.core.files import atomic_write
from fcnkit.core.images import Pixels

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
STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "http", "https", "srt", "udp", "tcp")
TIMEOUT_SECONDS = 15
_CLOCK = Fraction(1, 90_000)  # MPEG's own, which holds every usual rate exactly
_FORMATS_WITH_DURATION = ("mov", "matroska", "avi")  # for the others FFmpeg only estimates it
_SLACK_SECONDS = 0.05  # a stored duration is rounded, and may include the sound's padding
_CAMERAS = {"linux": ("v4l2", "/dev/video{}"), "darwin": ("avfoundation", "{}")}


class Frame(NamedTuple):
    pixels: Pixels  # upright RGB
    time: Fraction  # in seconds


class Format(NamedTuple):
    rate: Fraction
    stored_height: int  # before any rotation
    pixel_shape: Fraction | None  # width over height


def is_live(source: str) -> bool:
    """A camera (`0`, `/dev/video0`, or `video=NAME` on Windows) or a stream URL."""
    is_camera = source.startswith(("/dev/video", "video=")) or source.isdecimal()
    is_url = source.partition("://")[0].lower() in STREAM_SCHEMES and "://" in source
    return is_url or (is_camera and not (Path(source).is_file() or Path(source).is_dir()))


def shown_name(source: str) -> str:
    """A URL less its password and query, which must reach no log or file name."""
    scheme, is_url, rest = source.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}" if is_url else source


class Video:
    def __init__(self, source: str) -> None:
        self._av = require("av", extra="video", purpose="Reading video")
        self.name, self.is_live = shown_name(source), is_live(source)
        # A file may be a playlist in disguise, which must not reach the network.
        place, kind, options = f"file:{source}", None, {"protocol_whitelist": "file"}
        if self.is_live:
            place, options = source, {}
            if "://" not in source:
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
        self.is_endless = self.is_live and not self._container.duration  # a URL may name a file

    def frames(self, every: float = 0) -> Iterator[Frame]:
        """At most one in `every` seconds. A cut-short file is an error, after its whole frames."""
        step = 1 / self.format.rate
        time, due = -step, Fraction(0)
        start: Any = None
        is_counted = self._container.format.name == "avi"  # which stores no times to show frames at
        reached = Fraction(0)
        with self._translated_errors():
            for packet in self._container.demux():  # of every stream: the sound may last longer
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    reached = max(reached, (stamp + (packet.duration or 0)) * packet.time_base)
                for frame in packet.decode() if packet.stream is self._stream else ():
                    shown: Any = (
                        None if frame.pts is None or is_counted else frame.pts * frame.time_base
                    )
                    start = shown if start is None else start
                    is_in_order = shown is not None and shown - start > time
                    time = shown - start if is_in_order else time + step
                    if time >= due:
                        due = time + Fraction(every)
                        yield Frame(_upright(frame), time)
        stated = (self._container.duration or 0) / self._av.time_base
        stated = max(stated, (self.frame_count or 0) * step) if is_counted else stated
        has_duration = self._container.format.name.startswith(_FORMATS_WITH_DURATION)
        is_exact = has_duration and not self.is_live
        if time < 0 or (is_exact and reached + 2 * step + _SLACK_SECONDS < stated):
            raise InputError(
                f"{self.name} is cut short at {max(float(time), 0):.1f} s; copy it again"
            )

    def close(self) -> None:
        self._container.close()

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except (self._av.FFmpegError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "FFmpeg has no such input"
            raise InputError(f"cannot read {self.name}: {cause}; check that it plays") from None


def _upright(frame: Any) -> Pixels:
    """As its display matrix says, which a front camera's may mirror."""
    pixels, matrix = frame.to_ndarray(format="rgb24"), frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()  # x, y go to ax + cy, bx + dy
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


@contextmanager
def video_writer(path: Path, like: Format) -> Iterator[Callable[[Frame], None]]:
    """An H.264 file of upright frames, each at its own time. The first one sets the size."""
    av = require("av", extra="video", purpose="Writing video")
    with atomic_write(path) as file, av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream(
            "libx264", like.rate, {"preset": "superfast", "crf": "20"}
        )
        codec = stream.codec_context
        stream.time_base = codec.time_base = _CLOCK
        duration = round(1 / like.rate / _CLOCK)

        def encode(picture: Any) -> None:
            for packet in stream.encode(picture):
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
            picture = av.VideoFrame.from_ndarray(frame.pixels, format="rgb24")
            picture.pts, picture.time_base = round(frame.time / _CLOCK), _CLOCK
            encode(picture)

        yield write
        encode(None)
