"""Formats that fcnkit knows and does not read, each with the export to choose instead."""

import re
from collections import Counter
from typing import NamedTuple

from fcnkit.core.errors import InputError
from fcnkit.data.files.inventory import File
from fcnkit.data.files.text import ends_of
from fcnkit.data.layouts.base import Search

_ENDS = 1 << 16  # bytes at each end of a JSON file that are searched


class Format(NamedTuple):
    name: str
    path: str  # an expression for a file's path
    content: bytes | None  # and one for its text
    instead: str
    has_pictures: bool = False  # which would be taken for masks


_JSON = r"\.json$"
FORMATS = (
    Format(
        "COCO panoptic", _JSON, rb'"segments_info"',
        "export COCO instances; if you have that file, name it with --masks", True,
    ),
    Format(
        "Label Studio's brush export", r"(^|/)task-\d+-annotation-\d+-by-[^/]*\.(png|npy)$", None,
        "its names do not say which image each file is for. Export polygons as COCO, or rename "
        "the files to masks/CLASS/IMAGE.png and use --masks 'masks/{class}/{id}.png'", True,
    ),
    Format(
        "from the full ADE20K, whose colours number objects", r"(^|/)ADE_[^/]*_seg\.png$", None,
        "use its scene parsing release, ADEChallengeData2016", True,
    ),
    Format("Label Studio's JSON", _JSON, rb'"(brush|polygon)labels"', "export polygons as COCO"),
    Format("Supervisely's JSON", _JSON, rb'"classTitle"|"geometry_config"', "export it as COCO"),
    Format("VGG Image Annotator's JSON", _JSON, rb'"shape_attributes"', "export it as COCO"),
    Format("Datumaro's JSON", _JSON, rb'"label_id"\s*:', 'export it as "Segmentation mask 1.1"'),
    Format("Pascal VOC's boxes", r"\.xml$", rb"<bndbox>", "export segmentation masks"),
    Format(
        "an array or volume", r"\.(npy|npz|mat|h5|nii|nii\.gz|nrrd|dcm)$", None,
        "save each image and mask as a PNG or TIFF file",
    ),
    Format("an archive", r"\.(zip|tar|t?gz|7z|rar)$", None, "unpack it, or give a .zip as DATA"),
)  # fmt: skip
_MOST_READ = 20  # files of one folder


def refuse_unsupported(search: Search, nothing_else: bool) -> None:
    """Beside labels that can be read, only those are refused whose pictures would be misread."""
    files = [each for each in search.label_files if each.suffix not in (".jpg", ".jpeg")]
    for each in FORMATS:
        if each.has_pictures or nothing_else:
            path, seen = re.compile(each.path), Counter[tuple[str, ...]]()
            for file in (file for file in files if path.search(file.relative)):
                seen[file.folders] += 1
                if seen[file.folders] <= _MOST_READ and _holds(file, each.content):
                    raise InputError(
                        f"{file.path} is {each.name}, which fcnkit does not read: {each.instead}"
                    )


def _holds(file: File, content: bytes | None) -> bool:
    if content is None or not file.path.is_file():
        return content is None
    return bool(re.search(content, ends_of(file.path, _ENDS)))
