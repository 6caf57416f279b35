"""Trying one way to run a model: its latency on frames, and its accuracy on validation images."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from fcnkit.core.confusion import Confusion
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.sizes import Size
from fcnkit.data.split import Split
from fcnkit.measure.drop import Drop, Overlaps
from fcnkit.measure.latency import race
from fcnkit.runtime.engines.base import Engine
from fcnkit.runtime.segmenter import Segmenter

TIMED_FRAMES = 5  # real images, since a mask with more edges takes longer
TURN_SECONDS = 0.1

_Name = TypeVar("_Name")

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Settings:
    network: str
    engine: str
    precision: str = "fp32"  # of the file
    run_precision: str | None = None
    float_layers: int = 0  # the most sensitive ones, under int8
    max_side: int | None = None

    def __str__(self) -> str:
        precisions = [self.precision, self.run_precision]
        if self.precision == "fp32" and self.run_precision:
            precisions = [self.run_precision]
        parts = [self.network, self.engine, "+".join(filter(None, precisions))]
        parts += [f"{self.float_layers} in float"] if self.float_layers else []
        parts += [f"max side {self.max_side}"] if self.max_side else []
        return ", ".join(parts)


@dataclass
class Trial:
    settings: Settings
    milliseconds: float  # array in to mask out, the median
    miou: float
    drop: Drop  # from the plain export
    fits: bool = False


class Evaluator:
    def __init__(self, validation: Split, frame_size: Size | None) -> None:
        """With no `frame_size`, latency is for the commonest size of the validation images."""
        self.validation = validation
        self.frame_size = frame_size or _usual(validation.sizes)
        places = np.linspace(0, len(validation) - 1, TIMED_FRAMES).astype(int).tolist()
        self._frames = [resize_image(validation[place][0], self.frame_size) for place in places]

    def overlaps(self, segment: Segmenter) -> Overlaps:
        images, truths = itertools.tee(self.validation)
        rows = []
        results = segment.stream(image for image, _ in images)
        for result, (_, truth) in zip(results, truths, strict=True):
            confusion = Confusion(len(segment.spec.classes))
            confusion.add(truth, result.mask)
            rows.append((confusion.intersections, confusion.unions, confusion.counts.sum(axis=1)))
        return np.array(rows)

    def milliseconds(self, rivals: Mapping[_Name, Segmenter], rounds: int) -> dict[_Name, float]:
        """Timed in turns."""
        calls = {name: self._call(segment) for name, segment in rivals.items()}
        found = race(calls, rounds, TURN_SECONDS, turn_calls=2, warm_up=0)
        return {name: latency.p50_ms for name, latency in found.items()}

    def _call(self, segment: Segmenter) -> Callable[[], object]:
        segment.warm_up(self.frame_size)
        frames = itertools.cycle(self._frames)
        return lambda: segment(next(frames)).mask


def at_side(engine: Engine, side: int | None) -> Segmenter:
    """As if the model stored that `max_side`, which may be a ratio, as Segmenter's own never is."""
    stored = engine.spec
    engine.spec = replace(stored, max_side=side or stored.max_side)
    segment, engine.spec = Segmenter(engine), stored
    return segment


def _usual(sizes: list[Size]) -> Size:
    size, count = Counter(sizes).most_common(1)[0]
    by_area = sorted(sizes, key=lambda each: each.height * each.width)
    return size if 4 * count >= len(sizes) else by_area[len(sizes) // 2]
