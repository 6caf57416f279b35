"""What `tune` is asked for: the fastest model within a loss, or the best within a latency."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fcnkit.core.errors import InputError
from fcnkit.measure.drop import Drop
from fcnkit.workflows.tune.trials import Trial

USUAL_DROP = 0.5
CLASS_DROP_FACTOR = 10  # one class's IoU swings far more than the mean of them all
HEADROOM = 0.95  # of a latency; less than that may be the machine's noise
NEAR_MISS = 1.1  # times the budget; a first timing may be that much too slow
AIMED_SPEED_UP = 1.6
A_POINT = 0.01  # of mIoU; neighbouring sizes differ that much by chance


class Budget(ABC):
    @abstractmethod
    def fits(self, trial: Trial) -> bool: ...

    @abstractmethod
    def contenders(self, trials: Sequence[Trial]) -> list[Trial]:
        """Those that may win once they are timed again, the likeliest first."""

    @abstractmethod
    def best(self, trials: Sequence[Trial]) -> Trial | None:
        """The first trial is the plain export."""

    @abstractmethod
    def tolerates(self, drop: Drop) -> bool:
        """Whether a precision loses so little that no slower one need be tried."""

    @abstractmethod
    def first_side(self, count: int, milliseconds: Callable[[int], float]) -> int:
        """Where to start, among so many ever smaller sides."""

    @abstractmethod
    def is_promising(self, trial: Trial, larger: Sequence[Trial]) -> bool:
        """Whether to go on to smaller sides. Shrinking can even raise the score, because it lets a
        small network see more of each object."""

    @abstractmethod
    def aim(self, trials: Sequence[Trial]) -> float | None:
        """The latency to train another network for; None if training has nothing to gain."""

    @abstractmethod
    def limits(self, plain: Trial) -> tuple[float | None, float | None]:
        """The least mIoU and the most milliseconds."""


@dataclass(frozen=True)
class AccuracyBudget(Budget):
    """In points of IoU."""

    max_drop: float
    max_class_drop: float

    def __post_init__(self) -> None:
        if not math.isfinite(self.max_drop + self.max_class_drop):
            raise InputError("--max-drop and --max-class-drop must be finite numbers")

    def fits(self, trial: Trial) -> bool:
        return self.tolerates(trial.drop)

    def contenders(self, trials: Sequence[Trial]) -> list[Trial]:
        return sorted(filter(self.fits, trials), key=lambda trial: trial.milliseconds)

    def best(self, trials: Sequence[Trial]) -> Trial:
        fastest = self.contenders(trials)[0]
        return fastest if fastest.milliseconds < HEADROOM * trials[0].milliseconds else trials[0]

    def tolerates(self, drop: Drop) -> bool:
        return (
            100 * drop.miou <= self.max_drop
            and 100 * drop.worst_class_drop <= self.max_class_drop
            and not drop.halves_a_class
        )

    def first_side(self, count: int, milliseconds: Callable[[int], float]) -> int:
        return 0

    def is_promising(self, trial: Trial, larger: Sequence[Trial]) -> bool:
        return self.fits(trial) or not larger or trial.miou > larger[-1].miou

    def aim(self, trials: Sequence[Trial]) -> float:
        return self.best(trials).milliseconds / AIMED_SPEED_UP

    def limits(self, plain: Trial) -> tuple[float, None]:
        return plain.miou - self.max_drop / 100, None


@dataclass(frozen=True)
class TimeBudget(Budget):
    max_ms: float

    def __post_init__(self) -> None:
        if not 0 < self.max_ms < math.inf:
            raise InputError(f"--max-ms is {self.max_ms}; it must be a finite number above 0")

    def fits(self, trial: Trial) -> bool:
        return trial.milliseconds <= self.max_ms

    def contenders(self, trials: Sequence[Trial]) -> list[Trial]:
        near = (trial for trial in trials if trial.milliseconds <= NEAR_MISS * self.max_ms)
        return sorted(near, key=lambda trial: (-trial.miou, trial.milliseconds))

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        fitting = list(filter(self.fits, self.contenders(trials)))
        safe = [trial for trial in fitting if trial.milliseconds <= HEADROOM * self.max_ms]
        return safe[0] if safe else min(fitting, key=lambda t: t.milliseconds, default=None)

    def tolerates(self, drop: Drop) -> bool:
        return drop.miou < A_POINT

    def first_side(self, count: int, milliseconds: Callable[[int], float]) -> int:
        limit = NEAR_MISS * self.max_ms
        return bisect.bisect(range(count - 1), False, key=lambda n: milliseconds(n) <= limit)

    def is_promising(self, trial: Trial, larger: Sequence[Trial]) -> bool:
        best = self.best(larger)
        return not best or trial.miou >= best.miou - A_POINT

    def aim(self, trials: Sequence[Trial]) -> float | None:
        best = self.best(trials)
        has_enough = best and best.miou >= trials[0].miou - A_POINT
        return None if has_enough else HEADROOM * self.max_ms

    def limits(self, plain: Trial) -> tuple[None, float]:
        return None, self.max_ms


def budget_of(max_ms: float | None, max_drop: float | None, max_class_drop: float | None) -> Budget:
    if max_ms is None:
        drop = USUAL_DROP if max_drop is None else max_drop
        class_drop = CLASS_DROP_FACTOR * drop if max_class_drop is None else max_class_drop
        return AccuracyBudget(drop, class_drop)
    if (max_drop, max_class_drop) != (None, None):
        raise InputError(
            "--max-ms asks for the most accurate model in that time, and --max-drop and "
            "--max-class-drop for the fastest within a loss; give one kind of budget"
        )
    return TimeBudget(max_ms)
