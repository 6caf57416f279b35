"""Trying one candidate on the validation images: its latency, and what it costs in accuracy."""

import logging
import time
from dataclasses import dataclass, replace

import numpy as np

from fcnkit.core.confusion import Confusion
from fcnkit.data.split import Split
from fcnkit.measure.drop import Drop, Overlaps, mean_iou
from fcnkit.measure.latency import WARM_UP_CALLS
from fcnkit.runtime.engines.base import Engine
from fcnkit.runtime.segmenter import Segmenter

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Budget:
    """In points of IoU."""

    max_drop: float
    max_class_drop: float

    def allows(self, drop: Drop) -> bool:
        return (
            100 * drop.miou <= self.max_drop
            and 100 * drop.worst_class_drop <= self.max_class_drop
            and not drop.halves_a_class
        )


@dataclass(frozen=True)
class Settings:
    precision: str = "fp32"
    float_layers: int = 0  # the most sensitive ones, under int8
    max_side: int | None = None
    pruned: float = 0  # the share of prunable channels that is gone

    def __str__(self) -> str:
        parts = [self.precision]
        parts += [f"{self.float_layers} in float"] if self.float_layers else []
        parts += [f"{self.pruned:.0%} pruned"] if self.pruned else []
        parts += [f"max side {self.max_side}"] if self.max_side else []
        return ", ".join(parts)


@dataclass(frozen=True)
class Trial:
    settings: Settings
    milliseconds: float  # array in to mask out; the median, which leaves out set-up costs
    miou: float
    drop: Drop
    fits: bool


class Evaluator:
    """The first model that it tries is the one that the others are held against."""

    def __init__(self, split: Split, budget: Budget) -> None:
        self._split, self._budget = split, budget
        self._original: Overlaps | None = None
        self.trials: list[Trial] = []

    def evaluate(self, engine: Engine, settings: Settings) -> Trial:
        stored = engine.spec  # a stored max_side may be a ratio, which Segmenter's own never is
        engine.spec = replace(stored, max_side=settings.max_side or stored.max_side)
        segment, seconds, engine.spec = Segmenter(engine), [], stored
        rows: list[tuple[Overlaps, ...]] = []
        for image, truth in self._split:
            for _ in range(0 if rows else WARM_UP_CALLS):
                segment(image)
            began = time.perf_counter()
            mask = segment(image).mask
            seconds.append(time.perf_counter() - began)
            confusion = Confusion(len(engine.spec.classes))
            confusion.add(truth, mask)
            rows.append((confusion.intersections, confusion.unions, confusion.counts.sum(axis=1)))
        overlaps = np.array(rows)
        if self._original is None:
            self._original = overlaps
        drop, miou = Drop.between(self._original, overlaps), float(mean_iou(overlaps.sum(axis=0)))
        trial = Trial(
            settings, 1000 * float(np.median(seconds)), miou, drop, self._budget.allows(drop)
        )
        self.trials.append(trial)
        log.info("%s: %.1f ms, mIoU %.2f%%", settings, trial.milliseconds, 100 * miou)
        return trial
