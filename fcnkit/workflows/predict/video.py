"""`predict` on a video file, a camera or a stream: an overlay, and a record of each frame."""

import json
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

from fcnkit.core.errors import InputError, require
from fcnkit.core.files import atomic_write, unwritable
from fcnkit.core.images.arrays import Levels
from fcnkit.data.video import Frame, Video
from fcnkit.data.video_writer import recorder, video_writer
from fcnkit.report.pictures import overlay_with_inset_legend
from fcnkit.runtime.segmentation import Segmentation
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.workflows.predict.outputs import Outputs


def predict_video(
    segment: Segmenter,
    source: str,
    paths: Outputs,
    seconds: float | None,
    finished: Callable[[Segmentation], dict[str, Any]],
) -> dict[str, Any]:
    """A live source is recorded until `seconds`, Ctrl-C or an error; what was recorded is kept.

    `finished` may change a result's mask, and gives its figures.
    """
    video, path = Video(source), paths["overlay"]
    progress = require("tqdm", extra="video", purpose="A video's progress bar").tqdm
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
        with (
            _lines(paths["records"], video.is_live) as add_line,
            writer(path, video.format) as write,
            closing(results),
        ):
            for result in progress(
                results, video.name, video.frame_count, leave=False, disable=None, unit="frame"
            ):
                while times[0][0] < result.index:
                    times.popleft()
                time, figures = times[0][1], finished(result)
                write(Frame(overlay_with_inset_legend(result), time))
                record = {"frame": result.index, "time": round(float(time), 6), **figures}
                add_line(record | {"regions": _regions(result)})
                if "masks" in paths:
                    result.save(paths["masks"] / f"{result.index:06}.png")
                areas.update(figures["areas"])
                count += 1
    except KeyboardInterrupt:
        if not (video.is_live and path.exists()):
            raise
    except InputError as error:
        if not (video.is_live and path.exists()):
            raise
        raise InputError(f"{error}. What was recorded before that is in {path}") from None
    shares = {name: total / count for name, total in areas.items()}
    written = {role: str(path) for role, path in paths.items()}
    return {"input": video.name, **written, "frames": count, "areas": shares}


def _regions(result: Segmentation) -> list[dict[str, Any]]:
    """Without outlines, which would take more room than the masks."""
    return [
        {
            "name": region.name,
            "area": region.area,
            "box": region.box,
            "centroid": [round(each, 2) for each in region.centroid],
        }
        for region in result.regions()
    ]


@contextmanager
def _lines(path: Path, is_live: bool) -> Iterator[Callable[[dict[str, Any]], object]]:
    """A live source's file is new and grows line by line, so another program can follow it."""
    if is_live:

        def append(record: dict[str, Any]) -> None:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with open(path, "a") as file:
                    file.write(f"{json.dumps(record)}\n")
            except OSError as error:
                raise unwritable(path, str(error.strerror)) from error

        yield append
    else:
        with atomic_write(path, "records") as file:
            yield lambda record: file.write(f"{json.dumps(record)}\n".encode())
