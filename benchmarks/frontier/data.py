"""A labelled set, decoded once, and the folder of what is made from it."""

from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks.frontier import FRONTIER
from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions
from fcnkit.data.split import Split

Example = tuple[np.ndarray, np.ndarray]  # an image and its labels


class LabelledSet:
    def __init__(self, root: Path) -> None:
        self.root, self.name, self.folder = root, root.name, FRONTIER / root.name

    @cached_property
    def splits(self) -> dict[str, Split]:
        return read_dataset(DataOptions(self.root), ["train", "val"]).splits

    @cached_property
    def train(self) -> list[Example]:
        return list(self.splits["train"])

    @cached_property
    def val(self) -> list[Example]:
        return list(self.splits["val"])

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.splits["train"].spec.classes)
