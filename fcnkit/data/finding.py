"""Recognising a data set's layout from its files."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fcnkit.core.errors import InputError
from fcnkit.core.files import find_files
from fcnkit.data.labels.class_file import own_legend
from fcnkit.data.layouts.base import SPLIT_WORDS, Layout
from fcnkit.data.layouts.cityscapes import find_cityscapes
from fcnkit.data.layouts.coco import find_coco
from fcnkit.data.layouts.folders import (
    VOC_IMAGES,
    VOC_LISTS,
    VOC_MASKS,
    entries_below,
    looks_like_a_mask,
    pair_up,
)
from fcnkit.data.options import DataOptions

_TOOLS = {
    "labelmap.txt": "CVAT segmentation masks",
    "_classes.csv": "Roboflow PNG masks",
    "segmentationclassvisualization": "labelme's VOC conversion",
}


def find_layout(options: DataOptions) -> Layout:
    if options.folder and not options.folder.is_dir():
        raise InputError(f"{options.folder} is not a folder; give the data set's folder")
    images, masks = (_named(path, options.folder) for path in (options.images, options.masks))
    root = (options.folder or masks or Path()).absolute()
    root = root if root.is_dir() else root.parent
    files = find_files(root) if options.folder else []
    named = [path for each in (images, masks) if each for path in find_files(each)]
    files = list(dict.fromkeys([*files, *named]))

    layout = find_cityscapes(root, files)
    if not layout and not (masks and masks.is_file()):
        layout = _find_folders(root, files, images, masks, options)
    if not (layout and any(layout.splits.values())):  # a photo's name may end as a mask's does
        wanted = [
            path
            for path in files
            if not (place := masks if path.suffix.lower() == ".json" else images)
            or place in (path, *path.parents)
        ]
        layout = find_coco(root, wanted) or layout
    if not layout:
        raise InputError(
            f"{masks or options.folder} holds no data set that fcnkit knows. Name its folders with "
            "--images and --masks, or arrange it as images/X.jpg and masks/X.png. GIF masks must "
            "first be saved as PNG, and labelme's own JSON files converted to VOC or COCO"
        )
    return layout


def photographs(folder: Path) -> list[Path]:
    """A folder's images, without masks; of a data set, those of `train`."""
    with suppress(InputError):
        if pairs := find_layout(DataOptions(folder)).splits.get("train"):
            return [pair.image for pair in pairs]
    entries = entries_below(folder, find_files(folder) if folder.is_dir() else [])
    return [entry.path for entry in entries if not looks_like_a_mask(entry)]


def _named(path: Path | None, folder: Path | None) -> Path | None:
    """Below the data set's folder if it is there, else as it stands."""
    if path is None:
        return None
    for place in (folder / path if folder else path, path):
        if place.exists():
            return place.absolute()
    raise InputError(f"{path} does not exist; check --images and --masks")


def _find_folders(
    root: Path, files: Sequence[Path], images: Path | None, masks: Path | None, options: DataOptions
) -> Layout | None:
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
        layout.legend = own_legend(own)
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
    pair_up(layout, [*mask_entries, *image_entries], lists)
    return layout
