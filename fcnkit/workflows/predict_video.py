"""`predict` on a video file, a camera or a stream: an overlay video with the source's timing."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any

from fcnkit.core.errors import InputError, require
from fcnkit.core.images import Levels
from fcnkit.data.video import Frame, Video
from fcnkit.data.video_writer import recorder, video_writer
from fcnkit.runtime.segmenter import Segmenter


def predict_video(
    segment: Segmenter, source: str, path: Path, seconds: float | None
) -> dict[str, Any]:
    """A live source is recorded until `seconds`, Ctrl-C or an error; what was recorded is kept."""
    progress = require("tqdm", extra="video", purpose="Writing video").tqdm
    video = Video(source)
    areas, count = Counter[str](), 0
    times: deque[tuple[int, Fraction]] = deque()

    def images() -> Iterator[Levels]:
        with closing(video):  # by whichever thread reads it
            for index, frame in enumerate(video.frames()):
                if seconds is not None and frame.time >= seconds and index:
                    return
                times.append((index, frame.time))
                yield frame.pixels

    results = segment.stream(images(), drop_stale=video.is_endless)
    writer = recorder if video.is_live else video_writer
    try:
        with writer(path, video.format) as write, closing(results):
            for result in progress(
                results, video.name, video.frame_count, leave=False, disable=None, unit="frame"
            ):
                while times[0][0] < result.index:
                    times.popleft()
                write(Frame(result.overlay(), times[0][1]))
                areas.update(result.areas)
                count += 1
    except KeyboardInterrupt:
        if not (video.is_live and path.exists()):
            raise
    except InputError as error:
        if not (video.is_live and path.exists()):
            raise
        raise InputError(f"{error}. What was recorded before that is in {path}") from None
    shares = {name: total / count for name, total in areas.items() if total}
    return {"input": video.name, "overlay": str(path), "frames": count, "areas": shares}
