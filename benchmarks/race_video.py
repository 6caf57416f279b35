"""What drawing costs: an overlay video beside `stream()`, and `overlay()` beside an inference."""

import argparse
import tempfile
from collections import deque
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import TRAINED
from fcnkit import Segmenter
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.images.files import find_images, read_image
from fcnkit.core.sizes import Size
from fcnkit.data.video import Format, Frame
from fcnkit.data.video_writer import video_writer
from fcnkit.measure.latency import race
from fcnkit.workflows.predict.video import predict_video

FRAMES, HD = 10, Size(720, 1280)


def figures(result):
    return {"areas": result.areas}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photographs")
    photo = read_image(find_images(parser.parse_args().photos)[0])
    segment = Segmenter(TRAINED / "fcn8s.onnx", "cpu")
    for size in (Size(320, 480), HD):
        image = resize_image(photo, size)
        result = segment(image)
        calls = {
            "inference": partial(segment, image),
            "colorize": result.colorize,
            "overlay": result.overlay,
        }
        ms = {name: each.p50_ms for name, each in race(calls, 3, 0.05, warm_up=1).items()}
        print(
            size,
            *(f"{name} {each:.2f} ms ({each / ms['inference']:.1%})" for name, each in ms.items()),
        )

    frames = [np.roll(image, 9 * step, axis=1) for step in range(FRAMES)]
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.mp4"), Path(folder, "out.mp4")
        paths = {"overlay": target, "records": target.with_suffix(".jsonl")}
        with video_writer(source, Format(Fraction(25), HD.height, None)) as write:
            for step, frame in enumerate(frames):
                write(Frame(frame, Fraction(step, 25)))
        calls = {
            "stream": lambda: deque(segment.stream(frames), 0),
            "video": partial(predict_video, segment, str(source), paths, None, figures),
        }
        stream, video = (each.p50_ms / FRAMES for each in race(calls, 2, 0, warm_up=0).values())
    print(
        f"720p: stream {stream:.0f} ms a frame, video {video:.0f}: {stream / video:.0%} of its rate"
    )
