"""Finding image and mask pairs in the Pascal VOC layout."""

from pathlib import Path
from typing import NamedTuple

from fcnkit.data.lists import read_lines
from fcnkit.runtime.errors import InputError
from fcnkit.runtime.images import find_images

IMAGES, MASKS, LISTS = "JPEGImages", "SegmentationClass", "ImageSets/Segmentation"


class Pair(NamedTuple):
    image: Path
    mask: Path


class Layout:
    """A data folder. With no split lists, all of its pairs are the `train` split."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder; give the data set's folder")
        roots = _find_roots(folder)
        if not roots:
            raise InputError(
                f"{folder} holds no data set; put the images in {IMAGES}/ and PNG masks of the "
                f"same names in {MASKS}/ (the Pascal VOC layout)"
            )
        if len(roots) > 1:
            raise InputError(f"{folder} holds {roots[0]} and {roots[1]}; name one of them")
        self.root = roots[0]
        self._lists = {path.stem: path for path in _find_lists(self.root / LISTS)}
        self._images, self._masks = _by_name(self.root / IMAGES), _by_name(self.root / MASKS)

    @property
    def splits(self) -> list[str]:
        return list(self._lists) or ["train"]

    def pairs(self, split: str) -> list[Pair]:
        if split not in self.splits:
            raise InputError(
                f"{self.root} has no split {split!r}, only {', '.join(self.splits)}; "
                f"list its image names in {LISTS}/{split}.txt"
            )
        source = self._lists.get(split, self.root / MASKS)
        names = dict.fromkeys(read_lines(source) if self._lists else self._masks)
        if not names:
            raise InputError(f"{source} is empty; a split needs at least one labelled image")
        return [
            Pair(
                _only(self._images, name, self.root / IMAGES, source),
                _only(self._masks, name, self.root / MASKS, source),
            )
            for name in names
        ]


def _find_roots(folder: Path) -> list[Path]:
    candidates = [folder, *sorted(folder.glob("VOC*")), *sorted(folder.glob("VOCdevkit/VOC*"))]
    return [root for root in candidates if (root / IMAGES).is_dir() and (root / MASKS).is_dir()]


def photographs(folder: Path) -> list[Path]:
    """A folder's images, without masks; of a data set, those of `train`."""
    if _find_roots(folder):
        return [pair.image for pair in Layout(folder).pairs("train")]
    return [path for path in find_images(folder) if not path.stem.lower().endswith("_mask")]


def _find_lists(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.[tT][xX][tT]"))


def _by_name(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in find_images(folder):
        found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), []).append(path)
    return found


def _only(files: dict[str, list[Path]], name: str, folder: Path, source: Path) -> Path:
    matches = files.get(name, [])
    if not matches:
        raise InputError(
            f"{source} has {name[:80]!r}, but {folder} has no picture of that name (less its "
            "extension); add the picture or remove the entry"
        )
    if len(matches) > 1:
        raise InputError(f"{matches[0]} and {matches[1]} share a name; keep only one of them")
    return matches[0]
