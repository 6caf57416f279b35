"""A labelled data set: its splits, its classes, and the checks made before anything uses it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fcnkit.data.layout import Layout, Pair
from fcnkit.data.lists import numbered_classes, parse_classes, read_class_file
from fcnkit.data.masks import StoredMask, read_mask
from fcnkit.runtime.errors import InputError
from fcnkit.runtime.images import Pixels, open_image, orientation, read_image, upright_size
from fcnkit.runtime.sizes import Size
from fcnkit.runtime.spec import MAX_CLASSES
from fcnkit.runtime.voc import VOC_CLASSES, VOID, Colour

CLASS_FILE = "class_names.txt"


@dataclass(frozen=True)
class DataOptions:
    """The options that describe data, shared by every command that reads it."""

    classes: str | None = None
    ignore_index: int = VOID


@dataclass(frozen=True)
class Split:
    """Pairs whose masks have been checked. Items are (HxWx3 image, HxW labels with 255 as void)."""

    pairs: Sequence[Pair]
    ignore_index: int
    labels: dict[int, Path]  # each class id that occurs, and the first mask that has it

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Pixels, Pixels]:
        pair = self.pairs[index]
        values = read_mask(pair.mask).values
        labels = values.astype(np.uint8)
        labels[values == self.ignore_index] = VOID
        return read_image(pair.image), labels

    def __iter__(self) -> Iterator[tuple[Pixels, Pixels]]:
        return (self[index] for index in range(len(self)))

    def check_fits(self, class_count: int) -> None:
        highest = max(self.labels)
        if highest >= class_count:
            raise InputError(
                f"{self.labels[highest]} has the class id {highest}, but {class_count} classes "
                f"have the ids 0 to {class_count - 1}; give every class with --classes or, if "
                f"it marks unlabelled pixels, use --ignore-index {highest}"
            )


class Dataset:
    def __init__(self, folder: Path, options: DataOptions) -> None:
        self.layout = Layout(folder)
        self._ignore_index = options.ignore_index
        self._colours: dict[int, tuple[Colour, Path]] = {}
        self.stated_classes: int | tuple[str, ...] | None = None
        if options.classes is not None:
            self.stated_classes = parse_classes(options.classes)
        elif (self.layout.root / CLASS_FILE).is_file():
            self.stated_classes = read_class_file(self.layout.root / CLASS_FILE)

    def split(self, name: str) -> Split:
        """Read every mask of a split once, and stop at the first that cannot be trusted."""
        pairs = self.layout.pairs(name)
        labels: dict[int, Path] = {}
        for pair in pairs:
            mask = read_mask(pair.mask)
            _check_geometry(pair, mask)
            for value in np.unique(mask.values).tolist():
                if value != self._ignore_index:
                    self._check_value(value, mask, pair.mask)
                    labels.setdefault(value, pair.mask)
        if not labels:
            raise InputError(
                f"every pixel of the split {name!r} is {self._ignore_index}, which means "
                "unlabelled; check the masks and --ignore-index"
            )
        return Split(pairs, self._ignore_index, labels)

    def split_for(self, name: str, model_classes: Sequence[str]) -> Split:
        """A split, once its classes are known to be the model's."""
        split = self.split(name)
        _check_same_classes(self.stated_classes, tuple(model_classes))
        split.check_fits(len(model_classes))
        return split

    def class_names(self, splits: Sequence[Split]) -> tuple[str, ...]:
        """The stated names, else VOC's for VOC's own files or 21 classes, else numbered ones."""
        if isinstance(self.stated_classes, tuple):
            return self.stated_classes
        count = self.stated_classes or max(max(split.labels) for split in splits) + 1
        voc_files = self.stated_classes is None and all(
            re.fullmatch(r"(20(0[7-9]|1[0-2])_)\d{6}", pair.mask.stem) for pair in splits[0].pairs
        )
        if count == len(VOC_CLASSES) or (voc_files and count < len(VOC_CLASSES)):
            return VOC_CLASSES
        return numbered_classes(count)

    def _check_value(self, value: int, mask: StoredMask, path: Path) -> None:
        if not 0 <= value < MAX_CLASSES:
            raise InputError(
                f"{path} has the value {value}; class ids are 0 to {MAX_CLASSES - 1}. Renumber it "
                f"or, if it marks unlabelled pixels, use --ignore-index {value}"
            )
        if value < len(mask.palette):
            colour, first = self._colours.setdefault(value, (mask.palette[value], path))
            if colour != mask.palette[value]:
                raise InputError(
                    f"palette index {value} is {colour} in {first} but {mask.palette[value]} in "
                    f"{path}, so it may mean two classes; save all masks with one palette"
                )


def _check_geometry(pair: Pair, mask: StoredMask) -> None:
    with open_image(pair.image) as image:
        turned, size = orientation(image), upright_size(image)
    if turned != mask.orientation:
        raise InputError(
            f"{pair.image} has EXIF orientation {turned} and its mask {mask.orientation}, so it "
            "is unclear which way up it was labelled; save both upright, without the tag"
        )
    if size != mask.values.shape:
        raise InputError(
            f"{pair.image} is {size.spelled_out()} but {pair.mask} is "
            f"{Size(*mask.values.shape)}; a mask must have its image's size"
        )


def _check_same_classes(stated: int | tuple[str, ...] | None, learned: tuple[str, ...]) -> None:
    if stated is None or stated in (learned, len(learned)):
        return
    count = stated if isinstance(stated, int) else len(stated)
    difference = f"the data has {count} classes and the model {len(learned)}"
    if not isinstance(stated, int) and count == len(learned):
        label = next(label for label in range(count) if stated[label] != learned[label])
        difference = (
            f"class {label} is {stated[label]!r} in the data, {learned[label]!r} in the model"
        )
    raise InputError(
        f"{difference}, so the scores would mean nothing; if the ids do match, pass the model's "
        "own names or count with --classes"
    )
