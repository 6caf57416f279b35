"""Images and masks paired by name: Pascal VOC, CVAT, labelme, Roboflow, and plain folders."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fcnkit.core.errors import InputError
from fcnkit.core.image_files import IMAGE_SUFFIXES
from fcnkit.data.labels.class_file import find_class_file
from fcnkit.data.layouts.base import SPLIT_WORDS, Layout, Pair, Search, missing_image
from fcnkit.data.lists import read_lines

VOC_IMAGES, VOC_MASKS, VOC_LISTS = "JPEGImages", "SegmentationClass", "ImageSets/Segmentation"

_SPLIT = "|".join(SPLIT_WORDS)
_IMAGE = "images?|imgs?|img_dir|jpegimages|photos|frames|rgb"
_MASK = "masks?|labels?|annotations?|annots?|anns?|ann_dir|gt|ground_?truths?|segmentations?|segs?"
_ROLE = f"(?P<image>{_IMAGE})|(?P<mask>{_MASK})"
_FOLDERS = [
    re.compile(rf"(?:(?P<split>{_SPLIT})\d*)?[-_ ]?(?:{_ROLE})?", re.IGNORECASE),
    re.compile(f"(?:{_ROLE})[-_ ](?P<split>{_SPLIT})", re.IGNORECASE),
]
_MASK_SUFFIX = re.compile(r"(?<=.)(?:[-_. ](?i:mask|label|gt|seg|segmentation)|_L)$")
_SECOND_COLUMN = re.compile(r"(?i)(?<=\.(?:jpg|png|bmp|tif)) +\S.*\.(?:png|bmp|tif)$")
_ROLE_WORDS = re.compile(r"(?i)^(?:mask|label|image|img)[-_ ]?(?=.)|(?<=.)[-_ ](?:image|img)$")
_TOOLS = {
    "labelmap.txt": "CVAT segmentation masks",
    "_classes.csv": "Roboflow PNG masks",
    "segmentationclassvisualization": "labelme's VOC conversion",
}


class Entry(NamedTuple):
    path: Path
    split: str | None
    name: str  # its path, less its extension and the folders that give its split or role
    is_mask: bool | None  # None if no folder says


def find_folders(search: Search) -> Layout | None:
    root, files, images, masks, options = search
    if masks and masks.is_file():
        return None
    folders = {
        parent for folder in {path.parent for path in files} for parent in (folder, *folder.parents)
    }
    voc = sorted(each.parent for each in folders if each.name == VOC_MASKS and root in each.parents)
    if len(voc) > 1 and not masks:
        raise InputError(f"{root} holds both {voc[0]} and {voc[1]}; name one of them")
    kind = "image and mask folders"
    if voc and not masks:
        kind, root, masks = "Pascal VOC", voc[0], voc[0] / VOC_MASKS
        images = images or root / VOC_IMAGES

    entries = entries_below(root, files)
    mask_entries = (
        entries_below(masks, files, True) if masks else list(filter(looks_like_a_mask, entries))
    )
    if images == masks and masks:  # one folder, in which a suffix marks the masks
        mask_entries = list(filter(looks_like_a_mask, entries_below(masks, files)))
    if not mask_entries:
        return None
    taken = {entry.path for entry in mask_entries}
    image_entries = entries_below(images, files, False) if images else entries
    image_entries = [
        entry for entry in image_entries if entry.path not in taken and not looks_like_a_mask(entry)
    ]

    own = [path for path in files if root in path.parents]
    marks = {path.name.lower() for path in (*own, *folders) if root in path.parents}
    kind = next((tool for mark, tool in _TOOLS.items() if mark in marks), kind)
    layout = Layout(kind, root)
    try:
        layout.classes = find_class_file(own)
    except InputError:
        if options.classes is None:  # else the option takes its place
            raise
    lists = [
        path
        for path in own
        if path.suffix.lower() == ".txt"
        and (
            path.parent == root / VOC_LISTS
            or (path.parent in (root, root / "splits") and path.stem.lower() in SPLIT_WORDS)
        )
    ]
    _pair_up(layout, [*mask_entries, *image_entries], lists)
    return layout


def entries_below(root: Path, files: Iterable[Path], is_mask: bool | None = None) -> list[Entry]:
    entries = [
        _entry(path, path.relative_to(root).parts[:-1], path.stem)
        for path in files
        if path.suffix.lower() in IMAGE_SUFFIXES and root in path.parents
    ]
    if is_mask is None and not any(entry.is_mask for entry in entries):
        return [entry._replace(is_mask=None) for entry in entries]  # `images/` may hold both
    return entries if is_mask is None else [entry._replace(is_mask=is_mask) for entry in entries]


def _entry(path: Path, folders: Sequence[str], stem: str) -> Entry:
    split, role, kept = None, None, []
    for part in folders:
        if match := _FOLDERS[0].fullmatch(part) or _FOLDERS[1].fullmatch(part):
            split = SPLIT_WORDS[match["split"].lower()] if match["split"] else split
            role = bool(match["mask"]) if match["mask"] or match["image"] else role
        else:
            kept.append(part)
    return Entry(path, split, _name("/".join([*kept, stem])), role)


def looks_like_a_mask(entry: Entry) -> bool:
    suffixed = _MASK_SUFFIX.search(entry.name)
    # Beside the images, `_L` is as likely to be a stereo pair's left picture.
    return bool(suffixed and suffixed[0] != "_L") if entry.is_mask is None else entry.is_mask


def _pair_up(layout: Layout, entries: Sequence[Entry], lists: Sequence[Path]) -> None:
    """Fill the layout's splits: from its lists if it has any, else from its folders' names."""
    masks = [entry for entry in entries if looks_like_a_mask(entry)]
    images = [entry for entry in entries if not looks_like_a_mask(entry)]
    found = _matches(masks, images)
    if left := sorted({each.path for each in images} - {pair.image for pair in _pairs(found)}):
        layout.notes.append(f"{len(left)} images have no mask and are left out, such as {left[0]}")

    named = {SPLIT_WORDS.get(path.stem.lower(), path.stem): path for path in lists}
    if named.keys() & {"train", "val", "test"}:
        _split_by_lists(layout, found, named)
    else:
        for mask, outcome in found.items():
            layout.add(mask.split or "train", outcome)


def _split_by_lists(layout: Layout, found: dict[Entry, Pair | str], lists: dict[str, Path]) -> None:
    by_name: dict[tuple[str | None, str], Pair | str] = {}
    for mask, outcome in found.items():
        for name in {mask.name, outcome.name if isinstance(outcome, Pair) else mask.name}:
            by_name[mask.split, name] = by_name[None, name] = outcome
    for split, path in lists.items():
        layout.splits[split] = []
        for line in dict.fromkeys(read_lines(path)):
            # An entry may be a path, and be followed by its mask's.
            *folders, stem = (
                _name(_SECOND_COLUMN.sub("", line)).removeprefix("./").strip("/").split("/")
            )
            entry = _entry(path, folders, stem)
            keys = ((entry.split or split, entry.name), (None, entry.name))
            absent = (
                f"{path} has {line[:80]!r}, but there is no mask of that name; "
                "add the mask or remove the entry"
            )
            layout.add(split, next((by_name[key] for key in keys if key in by_name), absent))
    held = [layout.splits.get(split, []) for split in ("val", "test")]
    taken = {
        pair for pairs in (layout.splits.values() if "train" in lists else held) for pair in pairs
    }
    rest = [each for each in found.values() if each not in taken]
    if "train" not in lists:
        for outcome in rest:
            layout.add("train", outcome)
    elif rest:
        layout.notes.append(f"{len(rest)} masks are in no list, and are left out")


def _pairs(found: dict[Entry, Pair | str]) -> list[Pair]:
    return [each for each in found.values() if isinstance(each, Pair)]


def _matches(masks: Sequence[Entry], images: Sequence[Entry]) -> dict[Entry, Pair | str]:
    """Each mask's pair, or why it has none. A mask takes its image's split if it has none."""
    by_name = defaultdict(list)
    for image in images:
        by_name["exact", image.name].append(image)
        by_name["loose", _loose(image.name)].append(image)
    found: dict[Entry, Pair | str] = {}
    owners: dict[Path, Path] = {}
    for mask in masks:
        bare = _MASK_SUFFIX.sub("", mask.name)
        options = (
            [
                each
                for each in by_name.get(key, [])
                if mask.split in (each.split, None) or not each.split
            ]
            for key in (("exact", mask.name), ("exact", bare), ("loose", _loose(bare)))
        )
        fitting = next(filter(None, options), [])
        if not fitting:
            found[mask] = missing_image(mask.path)
            continue
        image, mask = fitting[0], mask._replace(split=mask.split or fitting[0].split)
        rivals = [each.path for each in fitting[:2]]
        if owners.setdefault(image.path, mask.path) != mask.path:
            rivals = [owners[image.path], mask.path]
        found[mask] = Pair(image.name, image.path, mask.path)
        if len(rivals) > 1:
            found[mask] = (
                f"{rivals[0]} and {rivals[1]} share a name; keep one of them, or name the right "
                "folders with --images and --masks"
            )
    return found


def _name(text: str) -> str:
    """As any system spells it, and less the image extension that a mask or a list may keep."""
    text = unicodedata.normalize("NFC", text).replace("\\", "/")
    suffix = PurePosixPath(text).suffix
    return text.removesuffix(suffix) if suffix.lower() in IMAGE_SUFFIXES else text


def _loose(name: str) -> str:
    """So that `image_01` meets `mask_01`."""
    folder, _, stem = name.rpartition("/")
    return f"{folder}/{_ROLE_WORDS.sub('', stem)}".casefold()
