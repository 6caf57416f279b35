"""Finding a data set's pairs, splits and classes, so that each of its files has one role."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fcnkit.core.errors import InputError
from fcnkit.core.files import missing_file
from fcnkit.data.files.inventory import File, group_by_form, shared_folders
from fcnkit.data.files.names import MASK, role_of, split_of
from fcnkit.data.labels.drawing import Drawing
from fcnkit.data.layouts.base import EVERY_SPLIT, Layout, Search
from fcnkit.data.layouts.class_files import read_own_classes
from fcnkit.data.layouts.coco import find_coco
from fcnkit.data.layouts.cvat import find_cvat
from fcnkit.data.layouts.folders import find_folders, is_marked_as_a_mask
from fcnkit.data.layouts.labelme import find_labelme
from fcnkit.data.layouts.leftovers import account_for_the_rest
from fcnkit.data.layouts.pairing import masks_option
from fcnkit.data.layouts.splits import assign_splits, has_unlabelled_train
from fcnkit.data.layouts.unsupported import refuse_unsupported
from fcnkit.data.layouts.yolo import find_yolo
from fcnkit.data.options import DataOptions

LAYOUTS = (find_coco, find_cvat, find_labelme, find_yolo, find_folders)


def find_layout(options: DataOptions) -> Layout:
    search = Search.of(options)
    layout, *rivals = _readings(search)
    if top := _better_top(search, layout):
        search = replace(search, top=top)
        layout, *rivals = _readings(search)
    layout.only_split = split_of(search.top)
    for each in (*rivals, layout):
        _give_roles(each)
    for rival in rivals:
        layout.roles = rival.roles | layout.roles
        layout.faults[EVERY_SPLIT].append(
            f"{search.root} holds labels in two forms: {masks_option(layout.found)} reads one "
            f"({layout.kind}), and {masks_option(rival.found)} the other ({rival.kind})"
        )
    assign_splits(layout, search)
    read_own_classes(layout, search)
    account_for_the_rest(layout, search)
    layout.files = search.files
    return layout


def _readings(search: Search) -> list[Layout]:
    """The layouts that find pairs, or else one that says why it finds none."""
    refuse_unsupported(search, nothing_else=False)
    layouts: list[Layout] = []
    errors = []
    for find in LAYOUTS:
        try:
            layouts += filter(None, [find(search)])
        except InputError as error:  # such as boxes, beside masks
            errors.append(error)
    if usable := [layout for layout in layouts if layout.pairs]:
        # Annotations whose images are not found are labels all the same.
        others = (layout for layout in layouts if not layout.pairs and layout.found)
        return usable + [layout for layout in others if not layout.found[0].labels.is_picture]
    _refuse_broken_links(search.files)  # the masks may lie behind one
    if errors:
        raise errors[0]
    if layouts:
        return layouts[:1]
    refuse_unsupported(search, nothing_else=True)
    groups = sorted(group_by_form(search.label_files).items(), key=lambda each: -len(each[1]))
    held = ", ".join(f"{len(files)} {form}" for form, files in groups[:5]) or "no file"
    raise InputError(
        f"{search.options.masks or search.options.folder} holds no data set that fcnkit knows "
        f"({held}). Name the files with --images and --masks, as in --images 'a/{{id}}.jpg' "
        "--masks 'b/{id}.png'"
    )


def _refuse_broken_links(files: Iterable[File]) -> None:
    for file in files:
        if not file.path.exists():
            raise missing_file(file.path)


def _better_top(search: Search, layout: Layout) -> tuple[str, ...] | None:
    """The folder that holds every pair, if stray pictures outside it gave its name a meaning."""
    top = shared_folders(
        file for each in layout.found for file in (each.image, each.labels) if file
    )
    unseen = top[len(search.top) :]
    if split_of(unseen):
        return None if has_unlabelled_train(layout, search) else top
    return top if layout.pairs and role_of(unseen) == MASK else None


def _give_roles(layout: Layout) -> None:
    for each in layout.found:
        layout.roles[each.labels.path] = "mask" if each.labels.is_picture else "annotations"
    for pair in layout.pairs:
        role = "annotations" if isinstance(pair.mask, Drawing) else "mask"
        layout.roles |= dict.fromkeys(pair.files[1:], role)
    layout.roles |= {each.image.path: "image" for each in layout.found if each.image}


def photographs(folder: Path) -> list[Path]:
    """A folder's images, without masks; of a data set, those of `train`."""
    layout = None
    with suppress(InputError):
        layout = find_layout(DataOptions(folder))
    if layout and (pairs := layout.splits.get("train")):
        _refuse_broken_links(layout.files)
        return [pair.image for pair in pairs]
    return unmarked_pictures(folder) if folder.is_dir() else []


def unmarked_pictures(folder: Path) -> list[Path]:
    """Those whose folders and names do not say that they are masks."""
    search = Search.of(DataOptions(folder))
    _refuse_broken_links(search.files)
    entries = (search.entry(file) for file in search.pictures if file.suffix != ".gif")
    return [entry.file.path for entry in entries if not is_marked_as_a_mask(entry)]
