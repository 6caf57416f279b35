"""How likely a mask is to be wrong: the model's total doubt, over the area that it expects to find.

Doubt is 1 minus the best class's probability. Its mean alone says little, since it is low wherever
the objects are small, and those are the images that a model gets wrong.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.images.arrays import Floats, resize_mask
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.runtime.engines.base import SCORE_STEP, Run

# Of the image. Without it, an image that is surely empty would divide one tiny sum by another.
_LEAST_FOREGROUND = 0.01


class Doubt(NamedTuple):
    """Means over an image."""

    doubt: float
    foreground: float  # the probability of all classes but the background

    @property
    def uncertainty(self) -> float:
        return self.doubt / (self.foreground + _LEAST_FOREGROUND)


def doubt_of(run: Run, spec: ModelSpec, counted: NDArray[np.bool_] | None = None) -> Doubt | None:
    """Of a run's first image, or its `counted` pixels. None if the model gives only a mask."""
    if not (planes := _best_and_foreground(run, spec)):
        return None
    best, foreground = planes
    if counted is not None:
        chosen = resize_mask(counted.view(np.uint8), Size(*best.shape)) > 0
        if chosen.any():
            best, foreground = best[chosen], foreground[chosen]
    return Doubt(float((1 - best).mean()), float(foreground.mean()))


def _best_and_foreground(run: Run, spec: ModelSpec) -> tuple[Floats, Floats] | None:
    background, sample = spec.background, np.s_[0, ..., ::SCORE_STEP, ::SCORE_STEP]
    if (coarse := run.scores()) is None and spec.extra == "confidence":
        best = run.extra()[sample][0]
        if background is None:
            return best, np.ones_like(best)
        # Only the winner's probability is known, so an object's doubt goes to the background.
        return best, np.where(run.masks()[sample] == background, 1 - best, best)
    if coarse is None and spec.extra != "logits":
        return None
    scores = run.extra()[sample] if coarse is None else coarse[0].astype(np.float32, copy=False)
    odds = np.exp(scores - scores.max(axis=0))
    best = 1 / odds.sum(axis=0)
    return best, np.ones_like(best) if background is None else 1 - odds[background] * best
