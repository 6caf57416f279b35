"""A labelled data set: its splits, its classes, and the checks made before anything uses it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fcnkit.data.layout import Layout, Pair
from fcnkit.data.lists import parse_classes, read_class_file
from fcnkit.data.masks import StoredMask, read_mask
from fcnkit.runtime.errors import InputError
from fcnkit.runtime.images import Pixels, open_image, orientation, read_image, upright_size
from fcnkit.runtime.sizes import Size
from fcnkit.runtime.spec import ModelSpec, check_class_count
from fcnkit.runtime.voc import VOC_CLASSES, VOID, Colour

CLASS_FILE = "class_names.txt"
_VOC_NAME = re.compile(r"20(0[7-9]|1[0-2])_\d{6}")


@dataclass(frozen=True)
class DataOptions:
    """The options that describe data, shared by every command that reads it."""

    classes: str | None = None
    ignore_index: int | None = None  # None: 255, unless the masks make that doubtful


@dataclass(frozen=True)
class Split:
    """Pairs whose masks have been checked. Items are (HxWx3 image, HxW labels with 255 as void)."""

    pairs: Sequence[Pair]
    ignore_index: int
    values: dict[int, Path]  # each mask value that occurs, and the first mask that has it
    label_ids: Sequence[int] | None = None  # each class's mask value, if that is not its id

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Pixels, Pixels]:
        pair = self.pairs[index]
        values = read_mask(pair.mask).values
        labels = values.astype(np.uint8)
        for label, value in enumerate(self.label_ids or ()):
            labels[values == value] = label
        labels[values == self.ignore_index] = VOID
        return read_image(pair.image), labels

    def __iter__(self) -> Iterator[tuple[Pixels, Pixels]]:
        return (self[index] for index in range(len(self)))

    def labelled_as(self, spec: ModelSpec) -> "Split":
        """The split with the model's class ids, once every value is known to have one."""
        count = len(spec.classes)
        known = spec.label_ids or range(count)
        if strangers := [value for value in self.values if value not in known]:
            value, ids = max(strangers), spec.label_ids or f"0 to {count - 1}"
            raise InputError(
                f"{self.values[value]} has the class id {value}, but the {count} classes have the "
                f"ids {ids}; give every class with --classes or, if it marks unlabelled pixels, "
                f"use --ignore-index {value}"
            )
        return replace(self, label_ids=spec.label_ids)


class Dataset:
    def __init__(self, folder: Path, options: DataOptions) -> None:
        self.layout = Layout(folder)
        self._ignore_index = VOID if options.ignore_index is None else options.ignore_index
        self._void_is_stated = options.ignore_index is not None
        self._first_void: Path | None = None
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
                if value == self._ignore_index:
                    self._first_void = self._first_void or pair.mask
                else:
                    self._check_colour(value, mask, pair.mask)
                    labels.setdefault(value, pair.mask)
        if not labels:
            raise InputError(
                f"every pixel of the split {name!r} is {self._ignore_index}, which means "
                "unlabelled; check the masks and --ignore-index"
            )
        return Split(pairs, self._ignore_index, labels)

    def split_for(self, name: str, spec: ModelSpec) -> Split:
        """A split, read as the model's training masks were, if its classes are the model's."""
        if not self._void_is_stated:
            self._ignore_index = spec.ignore_index
        split = self.split(name)
        _check_same_classes(self.stated_classes, tuple(spec.classes))
        return split.labelled_as(spec)

    def spec(self, splits: Sequence[Split]) -> ModelSpec:
        """The classes of a new model: as stated, else VOC's for VOC's own data, else numbered."""
        values = sorted({value for split in splits for value in split.values})
        names = self.stated_classes if isinstance(self.stated_classes, tuple) else None
        stated = (
            len(self.stated_classes)
            if isinstance(self.stated_classes, tuple)
            else self.stated_classes
        )
        count, voc_count = stated or values[-1] + 1, len(VOC_CLASSES)
        voc_files = not stated and all(
            _VOC_NAME.fullmatch(pair.mask.stem) for pair in splits[0].pairs
        )
        if len(values) == 1:
            raise InputError(self._doubt(values))
        sparse = values[-1] >= 2 * len(values) and stated in (None, len(values)) and not voc_files
        if not (names or sparse) and values[-1] < voc_count and (count == voc_count or voc_files):
            return ModelSpec(VOC_CLASSES, ignore_index=self._ignore_index)
        if sparse and self._first_void and not self._void_is_stated:
            raise InputError(self._doubt(values))
        ids = values if sparse else range(count)
        check_class_count(len(ids))
        numbered = [f"class{value}" if value else "background" for value in ids]
        label_ids = values if sparse else None
        return ModelSpec(names or numbered, label_ids=label_ids, ignore_index=self._ignore_index)

    def _doubt(self, values: list[int]) -> str:
        if not self._first_void:
            return f"the masks hold only the value {values[0]}, so there is nothing to learn"
        return (
            f"the masks hold {values[:20]} and, as in {self._first_void}, {self._ignore_index}. "
            f"If that is a class, use --ignore-index -1; if it marks unlabelled pixels, use "
            f"--ignore-index {self._ignore_index}, with two other classes at least"
        )

    def _check_colour(self, value: int, mask: StoredMask, path: Path) -> None:
        if 0 <= value < len(mask.palette):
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
