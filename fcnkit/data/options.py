"""The options that describe data, shared by every command that reads it."""

from dataclasses import dataclass
from pathlib import Path

from fcnkit.core.errors import InputError, check_choice


@dataclass(frozen=True)
class DataOptions:
    folder: Path | None = None
    images: Path | str | None = None  # a folder or a pattern
    masks: Path | str | None = None  # either, or a file of annotations
    classes: str | None = None
    ignore_index: int | None = None  # None: 255, unless the masks say otherwise
    exif: str | None = None  # which way up the masks are, where only one of a pair has the tag
    snap_masks: bool = False
    resize_masks: bool = False
    bands: str | None = None  # which three to take from a TIFF, as in "4,3,2"

    def __post_init__(self) -> None:
        if not self.folder and not (self.images and self.masks):
            raise InputError("no data is named; give DATA, or both --images and --masks")
        if self.exif is not None:
            check_choice("--exif", self.exif, ("upright", "stored"))
