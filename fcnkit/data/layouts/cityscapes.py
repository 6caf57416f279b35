"""Cityscapes (Cordts et al.): its benchmark's 19 classes; every other label id is void."""

from dataclasses import replace

from fcnkit.data.labels.class_file import ClassList, find_class_file
from fcnkit.data.layouts.base import Layout, Pair, Search, missing_image, split_named_in

IMAGE_END = "_leftImg8bit"
_CLASSES = {
    7: ("road", (128, 64, 128)), 8: ("sidewalk", (244, 35, 232)), 11: ("building", (70, 70, 70)),
    12: ("wall", (102, 102, 156)), 13: ("fence", (190, 153, 153)), 17: ("pole", (153, 153, 153)),
    19: ("traffic light", (250, 170, 30)), 20: ("traffic sign", (220, 220, 0)),
    21: ("vegetation", (107, 142, 35)), 22: ("terrain", (152, 251, 152)),
    23: ("sky", (70, 130, 180)), 24: ("person", (220, 20, 60)), 25: ("rider", (255, 0, 0)),
    26: ("car", (0, 0, 142)), 27: ("truck", (0, 0, 70)), 28: ("bus", (0, 60, 100)),
    31: ("train", (0, 80, 100)), 32: ("motorcycle", (0, 0, 230)), 33: ("bicycle", (119, 11, 32)),
}  # fmt: skip
_NAMES, _COLOURS = zip(*_CLASSES.values(), strict=True)
_BY_TRAIN_ID = ClassList.of(_NAMES, colours=_COLOURS)
_BY_LABEL_ID = replace(
    _BY_TRAIN_ID, ids=tuple(_CLASSES), void_ids=tuple(sorted(set(range(34)) - set(_CLASSES)))
)
_MASK_ENDS = {"_gtFine_labelIds": _BY_LABEL_ID, "_gtFine_labelTrainIds": _BY_TRAIN_ID}


def find_cityscapes(search: Search) -> Layout | None:
    root, files = search.root, search.files
    images = {
        path.stem.removesuffix(IMAGE_END): path for path in files if path.stem.endswith(IMAGE_END)
    }
    for end, classes in _MASK_ENDS.items():
        if masks := [path for path in files if path.stem.endswith(end)]:
            own = find_class_file([path for path in files if path.name == "label_colors.txt"])
            layout = Layout("Cityscapes", root, own if own and classes.ids else classes)
            for mask in masks:
                name = mask.stem.removesuffix(end)
                split = split_named_in([mask.parent.parent.name, mask.parent.name]) or "train"
                if own or split != "test":  # the benchmark's test masks are blank
                    pair = Pair(name, images[name], mask) if name in images else missing_image(mask)
                    layout.add(split, pair)
            return layout
    return None
