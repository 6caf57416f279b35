"""Recognising a data set's layout from its files."""

from contextlib import suppress
from pathlib import Path

from fcnkit.core.errors import InputError
from fcnkit.core.files import find_files
from fcnkit.data.layouts.base import Layout, Search
from fcnkit.data.layouts.cityscapes import find_cityscapes
from fcnkit.data.layouts.coco import find_coco
from fcnkit.data.layouts.folders import entries_below, find_folders, looks_like_a_mask
from fcnkit.data.options import DataOptions

LAYOUTS = (find_cityscapes, find_folders, find_coco)  # the first that finds a pair is used


def find_layout(options: DataOptions) -> Layout:
    if options.folder and not options.folder.is_dir():
        raise InputError(f"{options.folder} is not a folder; give the data set's folder")
    images, masks = (_named(path, options.folder) for path in (options.images, options.masks))
    root = (options.folder or masks or Path()).absolute()
    root = root if root.is_dir() else root.parent
    files = find_files(root) if options.folder else []
    named = [path for each in (images, masks) if each for path in find_files(each)]
    files = list(dict.fromkeys([*files, *named]))

    search, layout = Search(root, files, images, masks, options), None
    for find in LAYOUTS:
        layout = find(search) or layout
        if layout and any(layout.splits.values()):
            break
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
