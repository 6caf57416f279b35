"""The files that no layout used. Those that could change the labels are faults."""

from collections import Counter
from collections.abc import Iterator

from fcnkit.core.checksums import is_unchanged
from fcnkit.data.files.inventory import File, group_by_form
from fcnkit.data.files.names import MASK, is_derived, read_name
from fcnkit.data.files.patterns import Entry
from fcnkit.data.layouts.base import EVERY_SPLIT, Layout, Search, spread
from fcnkit.data.layouts.folders import are_other_masks
from fcnkit.data.layouts.pairing import extended_name, match, several_masks
from fcnkit.runtime.segmentation import MASK_KIND

LEFT_OVER = "left over"
_UNLABELLED = "unlabelled image"
_OTHER_MASK = "other mask"


def account_for_the_rest(layout: Layout, search: Search) -> None:
    roles, faults = layout.roles, layout.faults[EVERY_SPLIT]
    left = [file for file in search.files if file.path not in roles]
    for file in left:
        if not file.path.exists():
            faults.append(f"{file.path} is a link to nothing; mend the link, or remove it")
            roles[file.path] = LEFT_OVER

    if pictures := [file for file in left if file.is_picture and file.path not in roles]:
        others = list(_other_masks(layout, search))
        if others and not search.masks:
            usual = [(each.labels, each.image) for each in spread(layout.found, 30) if each.image]
            faults.append(several_masks(others, usual))
        chosen = {file.path for file in search.pictures}
        for file in pictures:
            is_image = file.path in chosen and not is_derived(search.entry(file).folders)
            roles.setdefault(file.path, _UNLABELLED if is_image else LEFT_OVER)
    unlabelled = [file for file in pictures if roles[file.path] == _UNLABELLED]
    if unlabelled:
        layout.notes.append(
            f"{len(unlabelled)} images have no mask and are left out, such as {unlabelled[0].path}"
        )

    stems = {file.stem for file in unlabelled}
    folders = {
        each.labels.folders
        for each in layout.found
        if each.image and each.labels.stem == each.image.stem
    }
    folders -= {each.image.folders for each in layout.found if each.image}
    for file in left:
        if (
            file.path not in roles
            and file.stem in stems
            and file.folders in folders
            and not search.masks
        ):
            faults.append(
                f"{file.path} may hold an image's labels, in another format than the files beside "
                "it; convert it, or remove it"
            )
        roles.setdefault(file.path, LEFT_OVER)


def _other_masks(layout: Layout, search: Search) -> Iterator[tuple[File, File]]:
    """Pictures that look like masks and are named after an image, each with that image."""
    roles = layout.roles
    pictures = [
        file
        for file in search.files
        if file.is_picture and roles.get(file.path, "image") == "image"
    ]
    sharing = Counter(file.folders for file in pictures if file.path in roles)
    # Where each image has a folder, that is its name.
    by_stem = {
        name: file
        for file in pictures
        if file.path in roles
        for name in (*file.folders[-1:], file.stem)
        if name == file.stem or (sharing[file.folders] == 1 and not read_name(name).split)
    }
    masks: list[Entry] = []
    for files in group_by_form(pictures).values():
        left = [file for file in files if file.path not in roles]
        if len(left) < len(files):  # among the images: only `a_2.png` beside `a.png` is suspect
            left = [file for file in left if extended_name(file.stem, by_stem)]
            if left and search.content_of([each for each in files if each.path in roles]) == MASK:
                continue
        if left and are_other_masks(search, left):
            # fcnkit's own predictions are labels only once somebody has corrected them.
            roles |= {
                file.path: "prediction" for file in left if is_unchanged(file.path, MASK_KIND)
            }
            left = [file for file in left if file.path not in roles]
            masks += map(search.entry, left)
            roles |= dict.fromkeys((file.path for file in left), _OTHER_MASK)
    images = [search.entry(file) for file in pictures if roles.get(file.path, "image") == "image"]
    for files in group_by_form([mask.file for mask in masks]).values():
        entries = list(map(search.entry, files))
        for mask, found in zip(entries, match(entries, images), strict=True):
            stem = mask.name if mask.name in by_stem else extended_name(mask.name, by_stem)
            if found or stem:
                yield mask.file, found[0].file if found else by_stem[stem or ""]
            else:
                roles[mask.file.path] = LEFT_OVER
