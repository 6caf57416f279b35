"""A 1080p frame through a model at side 512, against two OpenCV resizes around our own engine."""

import argparse
import tempfile
from collections import deque
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
from PIL import Image

from fcnkit import Segmenter
from fcnkit.core.confusion import Confusion
from fcnkit.core.images.arrays import Pixels, resize_image, resize_mask
from fcnkit.core.sizes import Size
from fcnkit.data.dataset import read_for_scoring
from fcnkit.data.options import DataOptions
from fcnkit.data.video import Format, Frame, Video
from fcnkit.data.video_writer import video_writer
from fcnkit.measure.latency import race
from fcnkit.runtime.engines.base import Engine, EngineOptions
from fcnkit.runtime.engines.choose import open_engine
from fcnkit.workflows.predict import run

FRAME, SIDE = Size(1080, 1920), 512
FORMAT = Format(Fraction(25), FRAME.height, None)
PHOTOS, PAN = 4, 5  # each photo is panned across for this many frames


def script(engine: Engine, frame: Pixels) -> Pixels:
    """With OpenCV's quickest filters."""
    size = Size(*frame.shape[:2])
    small = cv2.resize(frame, size.shrunk(SIDE)[::-1], interpolation=cv2.INTER_LINEAR)
    return cv2.resize(engine.masks(small[None])[0], size[::-1], interpolation=cv2.INTER_NEAREST)


def copy_video(source: Path, target: Path) -> None:
    with video_writer(target, FORMAT) as write:
        deque(map(write, Video(str(source)).frames()), 0)


def predict(engine: Engine, source: Path, folder: Path) -> None:
    """All that the command does, but for loading the model."""
    with patch.object(run, "open_model", return_value=engine), patch.object(engine, "close"):
        run.predict(Path(), [source], folder, engine.name, EngineOptions(), max_side=SIDE)


def time_one_frame(calls: dict[str, Callable[[Pixels], Pixels]], frames: list[Pixels]) -> None:
    turns = {
        name: partial(lambda call, source: call(next(source)), call, cycle(frames[::PAN]))
        for name, call in calls.items()
    }
    theirs, ours = (each.p50_ms for each in race(turns, 8, 0, PHOTOS, warm_up=1).values())
    print(f"one frame: script {theirs:.1f} ms, fcnkit {ours:.1f} ms, {ours / theirs:.2f} times")


def time_many_frames(engine: Engine, segment: Segmenter, frames: list[Pixels], here: Path) -> None:
    (here / "frames").mkdir()
    with video_writer(here / "in.mp4", FORMAT) as write:
        for number, frame in enumerate(frames):
            Image.fromarray(frame).save(here / f"frames/{number:02}.jpg", quality=90)
            write(Frame(frame, number / FORMAT.rate))
    calls = {
        "one at a time": lambda: deque(map(segment, frames), 0),
        "stream": lambda: deque(segment.stream(frames), 0),
        "predict on JPEGs": partial(predict, engine, here / "frames", here / "out"),
        "predict on a video": partial(predict, engine, here / "in.mp4", here / "out"),
        "decoding and encoding alone": partial(copy_video, here / "in.mp4", here / "copy.mp4"),
    }
    ms = {name: each.p50_ms / len(frames) for name, each in race(calls, 2, 0, warm_up=0).items()}
    for name, each in ms.items():
        print(f"{name}: {each:.1f} ms a frame, {ms['one at a time'] / each:.0%} of the rate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an .onnx, exported with --scale pixel")
    parser.add_argument("data", type=Path, help="labelled images, which are enlarged to frames")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--only", choices=["frame", "many", "miou"], nargs="+")
    given = parser.parse_args()
    parts = given.only or ["frame", "many", "miou"]
    engine = open_engine(given.model, given.engine, EngineOptions())
    segment = Segmenter(engine, max_side=SIDE)
    (split,) = read_for_scoring(DataOptions(given.data), "val", engine.spec).splits.values()
    calls = {"script": partial(script, engine), "fcnkit": lambda frame: segment(frame).mask}
    photos = [resize_image(split[place][0], FRAME, "bicubic") for place in range(PHOTOS)]
    frames = [np.roll(photo, 9 * step, axis=1) for photo in photos for step in range(PAN)]
    print(f"{given.model.name}: {segment}")
    if parts != ["miou"]:
        segment.warm_up(FRAME)
    if "frame" in parts:
        time_one_frame(calls, frames)
    if "many" in parts:
        with tempfile.TemporaryDirectory() as folder:
            time_many_frames(engine, segment, frames, Path(folder))
    if "miou" in parts:
        confusions = {name: Confusion(len(engine.spec.classes)) for name in calls}
        for image, truth in split:
            size = Size(*truth.shape)
            frame = resize_image(image, size.scaled(FRAME.width, max(size)), "bicubic")
            for name, call in calls.items():
                confusions[name].add(truth, resize_mask(call(frame), size))
        print("mIoU:", ", ".join(f"{name} {each.miou:.2%}" for name, each in confusions.items()))


if __name__ == "__main__":
    main()
