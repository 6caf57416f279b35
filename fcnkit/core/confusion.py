"""The confusion matrix behind every score and every parity gate."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.images.arrays import Pixels


class Confusion:
    """Pixel counts by true class (rows) and predicted class (columns)."""

    def __init__(self, class_count: int) -> None:
        self._class_count = class_count
        self._pairs = np.zeros(256 * 256, np.int64)  # every pair of bytes, so void needs no filter

    @classmethod
    def of(cls, parts: Sequence["Confusion"]) -> "Confusion":
        whole = cls(parts[0]._class_count)
        for part in parts:
            whole._pairs += part._pairs
        return whole

    def add(self, truth: Pixels, prediction: Pixels) -> None:
        pairs = truth.astype(np.uint16) << 8 | prediction
        self._pairs += np.bincount(pairs.ravel(), minlength=self._pairs.size)

    @property
    def counts(self) -> NDArray[np.int64]:
        """Void pixels, and any other value beyond the classes, are left out."""
        return self._pairs.reshape(256, 256)[: self._class_count, : self._class_count]

    @property
    def intersections(self) -> NDArray[np.int64]:
        return np.diag(self.counts)

    @property
    def unions(self) -> NDArray[np.int64]:
        return self.counts.sum(axis=0) + self.counts.sum(axis=1) - self.intersections

    @property
    def iou(self) -> dict[int, float]:
        """By class id, for the classes that occur in the truth or the prediction."""
        both, either = self.intersections, self.unions
        return {int(label): float(both[label] / either[label]) for label in either.nonzero()[0]}

    @property
    def miou(self) -> float:
        iou = self.iou
        return sum(iou.values()) / max(len(iou), 1)

    @property
    def pixel_accuracy(self) -> float:
        return float(self.intersections.sum() / max(self.counts.sum(), 1))
