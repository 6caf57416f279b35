"""What a network is trained on: the labelled images, and perhaps unlabelled ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fcnkit.core.images.arrays import Pixels, resize_image
from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOID
from fcnkit.data.split import Split
from fcnkit.data.unlabelled import Unlabelled

LABELLED_SHARE = 1 / 3  # of an epoch, roughly; the labelled images are repeated to make it up


@dataclass
class TrainingSet:
    """The unlabelled images' masks are all void, unless a subclass has pseudo-labels."""

    labelled: Split
    unlabelled: Unlabelled = field(default_factory=Unlabelled)

    def __post_init__(self) -> None:
        known, unknown = len(self.labelled), len(self.unlabelled.paths)
        repeats = max(round(unknown * LABELLED_SHARE / (1 - LABELLED_SHARE) / known), 1)
        self.order = [*range(known)] * repeats + [*range(known, known + unknown)]

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> tuple[Pixels, Pixels]:
        place = self.order[index] - len(self.labelled)
        if place < 0:
            return self.labelled[self.order[index]]
        image = read_image(self.unlabelled.paths[place], self.labelled.spec)
        size = self.unlabelled.sizes[place]
        return resize_image(image, size), self.pseudo_labels(index, size)

    def pseudo_labels(self, index: int, size: Size) -> Pixels:
        return np.full(size, VOID, np.uint8)

    def teacher_targets(self, index: int) -> Tensor:
        """[channel, row, column] over the whole image, at any resolution; cut with each crop."""
        return torch.zeros(0, 1, 1)

    @property
    def names(self) -> list[str]:
        return [pair.name for pair in self.labelled.pairs]

    @property
    def fingerprint(self) -> str:
        """By which a resumed run knows its data."""
        return repr((self.names, self.labelled.class_pixels.tolist()))

    @property
    def sizes(self) -> Sequence[Size]:
        sizes = [*self.labelled.sizes, *self.unlabelled.sizes]
        return [sizes[place] for place in self.order]

    @property
    def class_pixels(self) -> NDArray[np.int64]:
        return np.concatenate([self.labelled.class_pixels, self.pseudo_label_pixels()])[self.order]

    def pseudo_label_pixels(self) -> NDArray[np.int64]:
        return np.zeros((len(self.unlabelled.paths), len(self.labelled.spec.classes)), np.int64)
