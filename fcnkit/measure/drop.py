"""How much accuracy one model gives up against another, and how sure that figure is."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 1000

Overlaps = NDArray[np.int64]  # [image, intersection or union or true pixels, class]


@dataclass(frozen=True)
class Drop:
    """Fractions; a loss is positive."""

    miou: float
    interval: tuple[float, float]  # 95%, from resampling the images for both models alike
    worst_class: int
    worst_class_drop: float
    halves_a_class: bool  # a class with a low IoU can vanish within any limit on points

    @classmethod
    def between(cls, before: Overlaps, after: Overlaps) -> "Drop":
        count = len(before)
        draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, RESAMPLES)
        resampled = _true_class_drop(*(np.tensordot(draws, each, 1) for each in (before, after)))
        low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
        totals = before.sum(axis=0), after.sum(axis=0)
        old, new = map(_iou, totals)
        # A stray pixel of an absent class enters mIoU; losing one must not hide a real loss.
        miou = float(max(mean_iou(totals[0]) - mean_iou(totals[1]), _true_class_drop(*totals)))
        halved = bool(((new < old / 2) & (old >= 0.02)).any())
        return cls(miou, (low, high), int((old - new).argmax()), float((old - new).max()), halved)


def mean_iou(totals: NDArray[np.int64]) -> NDArray[np.float64]:
    """Over the classes that occur; the last two axes are as in `Overlaps`."""
    return _iou(totals).sum(axis=-1) / np.maximum(np.count_nonzero(totals[..., 1, :], axis=-1), 1)


def _true_class_drop(before: NDArray[np.int64], after: NDArray[np.int64]) -> NDArray[np.float64]:
    true_classes = np.maximum(np.count_nonzero(before[..., 2, :], axis=-1), 1)
    return (_iou(before) - _iou(after)).sum(axis=-1) / true_classes


def _iou(totals: NDArray[np.int64]) -> NDArray[np.float64]:
    return totals[..., 0, :] / np.maximum(totals[..., 1, :], 1)
