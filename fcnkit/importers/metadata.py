"""What a training script saved beside its weights: its data set, class names and normalisation."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fcnkit.models.tensor_file import Placeholder

_DATASET_KEY = re.compile(r"(^|\.)data_?(set|name)(_?(name|type)|\.(name|type))?$")
_NAMES_KEY = re.compile(r"(^|\.)(classes|class_?names|label_?names|categories)$")
_NORMALISATION_KEY = re.compile(r"(?:^|\.)(?:(?:img|image|input|norm|pixel|data)_)?(mean|std)$")
# torchvision trains on COCO with VOC's classes, and SBD labels more of VOC's images.
_HAS_VOC_CLASSES = re.compile(r"(^|/)(pascal|sbd|voc(\d|_|aug|seg|dev|$)|(ms)?coco\d*/?$)")
# A path such as `./data` says nothing, so a path counts only if it has one of these in it.
_OTHER_DATASETS = re.compile(
    r"cityscapes|ade20k|camvid|deepscene|mapillary|kitti|nyu|bdd100k"
    r"|(?<![a-z])(sun(rgb)?d?|mhp)(?![a-z])"
)


@dataclass(frozen=True)
class Metadata:
    other_dataset: str | None = None  # if the file names one whose classes are not VOC's
    classes: tuple[str, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


def read_metadata(stored: Any, path: Path, class_count: int) -> Metadata:
    if path.suffix.lower() == ".safetensors":
        from safetensors import safe_open

        with safe_open(path, "pt") as file:
            stored = file.metadata()
    found: dict[str, Any] = {}
    for key, value in (*_entries(stored), ("data", path.name)):
        if isinstance(value, str):
            if _names_another_dataset(key, value.lower()):
                found.setdefault("other_dataset", value)
        elif _NAMES_KEY.search(key) and _holds(value, class_count, str):
            if len(set(value) - {""}) == class_count:
                found.setdefault("classes", tuple(value))
        elif (part := _NORMALISATION_KEY.search(key)) and _holds(value, 3, int | float):
            found.setdefault(part[1], tuple(value))
    return Metadata(**found)


def _names_another_dataset(key: str, value: str) -> bool:
    if "data" in key and _OTHER_DATASETS.search(value):
        return True
    return bool(value and _DATASET_KEY.search(key) and not _HAS_VOC_CLASSES.search(value))


def _holds(value: Any, count: int, kind: Any) -> bool:
    is_sequence = isinstance(value, list | tuple) and not isinstance(value, Placeholder)
    return is_sequence and len(value) == count and all(isinstance(each, kind) for each in value)


def _entries(stored: Any) -> Iterator[tuple[str, Any]]:
    """Every value, the outermost first, with its last two keys in lower case: `args.dataset`."""
    queue, seen = deque([("", stored)]), set()
    while queue:
        key, value = queue.popleft()
        yield key, value
        if isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))  # a pickle may refer to itself
            if isinstance(value, dict):
                last = key.rpartition(".")[2]
                queue += (
                    (f"{last}.{name}".lower(), each)
                    for name, each in dict.items(value)
                    if isinstance(name, str)
                )
            else:
                queue += ((key, each) for each in value)
