"""A split: pairs whose masks have been checked, read with the data set's class map."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.errors import InputError
from fcnkit.core.images.arrays import Pixels
from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.data.labels.masks import MaskReader
from fcnkit.data.labels.pair import Pair
from fcnkit.data.survey import Sample


@dataclass(frozen=True)
class Split:
    """Items are (HxWx3 image, HxW labels with 255 as void)."""

    samples: Sequence[Sample]
    spec: ModelSpec
    reader: MaskReader
    labels: dict[int, int]  # of each key

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Pixels, Pixels]:
        sample = self.samples[index]
        pair = sample.pair
        try:
            labels = self.reader(pair, sample.size, sample.turn).labelled(self.labels)
        except KeyError as error:
            raise InputError(f"{pair.mask} has changed since it was checked; run again") from error
        return read_image(pair.image, self.spec), labels

    def __iter__(self) -> Iterator[tuple[Pixels, Pixels]]:
        return (self[index] for index in range(len(self)))

    def part(self, which: slice) -> "Split":
        return replace(self, samples=self.samples[which])

    @property
    def pairs(self) -> list[Pair]:
        return [each.pair for each in self.samples]

    @property
    def sizes(self) -> list[Size]:
        return [each.size for each in self.samples]

    @property
    def class_pixels(self) -> NDArray[np.int64]:
        """[image, class]"""
        return self._areas_and_edges[..., 0]

    @property
    def widths(self) -> NDArray[np.float64]:
        """[image, class]: twice a region's area over its outline, which for a line is its width."""
        areas, edges = np.moveaxis(self._areas_and_edges, 2, 0)
        return np.where(edges > 0, 2 * areas / np.maximum(edges, 1), np.nan)

    @cached_property
    def _areas_and_edges(self) -> NDArray[np.int64]:
        totals = np.zeros((len(self), len(self.spec.classes) + 1, 2), np.int64)  # void comes last
        for total, each in zip(totals, self.samples, strict=True):
            rows = [min(self.labels[key], len(total) - 1) for key in each.keys.tolist()]
            np.add.at(total, rows, each.areas_and_edges)
        return totals[:, :-1]
