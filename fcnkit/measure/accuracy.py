"""Scoring masks against the truth."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fcnkit.runtime.confusion import Confusion
from fcnkit.runtime.images import Pixels


@dataclass(frozen=True)
class Accuracy:
    miou: float
    pixel_accuracy: float
    iou: dict[str, float]  # of the classes that occur in the truth or the prediction
    images: int


def score(
    predict: Callable[[Pixels], Pixels],
    examples: Iterable[tuple[Pixels, Pixels]],
    classes: Sequence[str],
) -> Accuracy:
    """One confusion matrix over whole images; void pixels do not count."""
    confusion, count = Confusion(len(classes)), 0
    for image, truth in examples:
        confusion.add(truth, predict(image))
        count += 1
    iou = {classes[label]: value for label, value in confusion.iou.items()}
    return Accuracy(confusion.miou, confusion.pixel_accuracy, iou, count)
