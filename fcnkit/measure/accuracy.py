"""Scoring masks against the truth."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fcnkit.core.confusion import Confusion
from fcnkit.core.images.arrays import Pixels
from fcnkit.data.split import Split
from fcnkit.runtime.segmenter import Segmenter


@dataclass(frozen=True)
class Accuracy:
    miou: float
    pixel_accuracy: float
    iou: dict[str, float]  # of the classes that occur in the truth or the prediction
    precision: dict[str, float]  # of those that are predicted
    recall: dict[str, float]  # of those in the truth
    images: int


@dataclass
class Scores:
    """One confusion matrix over whole images; void pixels do not count."""

    classes: Sequence[str]
    confusion: Confusion
    by_image: dict[int, float] = field(default_factory=dict)  # each one's own mIoU

    @classmethod
    def over(
        cls, segment: Segmenter, split: Split, places: Iterable[int] | None = None
    ) -> "Scores":
        scores = cls(segment.spec.classes, Confusion(len(segment.spec.classes)))
        for place in range(len(split)) if places is None else places:
            image, truth = split[place]
            scores.add(place, truth, segment(image).mask)
        return scores

    @classmethod
    def of(cls, parts: Sequence["Scores"]) -> "Scores":
        by_image = {place: miou for part in parts for place, miou in part.by_image.items()}
        return cls(parts[0].classes, Confusion.of([part.confusion for part in parts]), by_image)

    def add(self, place: int, truth: Pixels, prediction: Pixels) -> None:
        own = Confusion(len(self.classes))
        own.add(truth, prediction)
        self.confusion, self.by_image[place] = Confusion.of([self.confusion, own]), own.miou

    @property
    def accuracy(self) -> Accuracy:
        confusion = self.confusion
        iou = {self.classes[label]: value for label, value in confusion.iou.items()}
        precision, recall = (
            {
                self.classes[label]: float(confusion.intersections[label] / totals[label])
                for label in np.flatnonzero(totals).tolist()
            }
            for totals in (confusion.counts.sum(axis=0), confusion.counts.sum(axis=1))
        )
        return Accuracy(
            confusion.miou, confusion.pixel_accuracy, iou, precision, recall, len(self.by_image)
        )
