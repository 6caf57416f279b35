"""What a layout is given and what it returns, and the names of splits."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from fcnkit.core.images import Pixels
from fcnkit.data.labels.class_file import ClassList
from fcnkit.data.options import DataOptions

SPLIT_WORDS = {
    "train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip


class Search(NamedTuple):
    root: Path
    files: list[Path]
    images: Path | None  # where --images and --masks point
    masks: Path | None
    options: DataOptions


class Drawn(Protocol):
    """A mask that is no picture file. `str()` says where it comes from."""

    def draw(self) -> Pixels: ...


@dataclass(frozen=True)
class Pair:
    name: str  # the same wherever the data set is moved to
    image: Path
    mask: Path | Drawn

    @property
    def files(self) -> list[Path]:
        return [self.image, self.mask] if isinstance(self.mask, Path) else [self.image]


@dataclass
class Layout:
    kind: str
    root: Path
    classes: ClassList | None = None
    splits: dict[str, list[Pair]] = field(default_factory=dict)
    faults: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by split
    notes: list[str] = field(default_factory=list)

    def add(self, split: str, entry: Pair | str) -> None:
        """A pair, or why there is none."""
        pairs = self.splits.setdefault(split, [])
        if isinstance(entry, Pair):
            pairs.append(entry)
        else:
            self.faults[split].append(entry)


def split_named_in(parts: Iterable[str]) -> str | None:
    """The last split that these names mention, as `instances_val2017` does."""
    words = re.findall("[a-z]+", " ".join(parts).lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)


def missing_image(mask: object) -> str:
    return (
        f"{mask} has no image of that name; add the image or, if the images are missing from the "
        "export, name their folder with --images"
    )
