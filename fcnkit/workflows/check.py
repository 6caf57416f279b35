"""`check`: all that is wrong or suspect in a data set, at once."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fcnkit.core.errors import InputError
from fcnkit.core.files import check_output
from fcnkit.core.images.files import save_image
from fcnkit.data.dataset import scan_dataset
from fcnkit.data.files.inventory import group_by_form
from fcnkit.data.layouts.base import Layout
from fcnkit.data.options import DataOptions
from fcnkit.data.split import Split
from fcnkit.data.warnings import dataset_warnings, suggested_max_side
from fcnkit.report.pictures import contact_sheet

SHEET_IMAGES = 24


@dataclass
class Files:
    role: str
    count: int
    pattern: str


@dataclass
class Findings:
    passed: bool
    found: str
    faults: list[str]  # what would stop `train`
    notes: list[str]
    files: list[Files] = field(default_factory=list)
    images: dict[str, int] = field(default_factory=dict)  # by split
    classes: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)  # by name and split
    sheet: Path | None = None


def check_data(data: DataOptions, sheet: Path, stride: int) -> Findings:
    dataset = scan_dataset(data)
    findings = Findings(not dataset.faults, str(dataset), dataset.faults, dataset.notes)
    findings.files = _files(dataset.layout)
    splits = {name: split for name, split in dataset.splits.items() if split}
    if "train" not in splits:
        return findings
    if max_side := suggested_max_side(splits["train"]):
        findings.notes.append(f"`train` will shrink these large photos to --max-side {max_side}")
    findings.notes += dataset_warnings(dataset, stride, max_side)
    findings.images = {name: len(split) for name, split in splits.items()}
    for label, name in enumerate(dataset.spec.classes):
        pixels = {part: split.class_pixels[:, label] for part, split in splits.items()}
        findings.classes[name] = {
            part: {"images": int(np.count_nonzero(each)), "pixels": int(each.sum())}
            for part, each in pixels.items()
        }

    try:
        _draw(splits, sheet)
        findings.sheet = sheet
    except InputError as error:  # the findings matter more
        findings.notes.append(f"no contact sheet: {error}")
    return findings


def _files(layout: Layout) -> list[Files]:
    """Every file's role, by folder and pattern."""
    by_role = defaultdict(list)
    for file in layout.files:
        by_role[layout.roles[file.path]].append(file)
    return [
        Files(role, len(files), pattern)
        for role in sorted(
            by_role, key=lambda role: (role not in ("image", "mask", "annotations"), role)
        )
        for pattern, files in group_by_form(by_role[role]).items()
    ]


def _draw(splits: dict[str, Split], sheet: Path) -> None:
    inputs = (path for split in splits.values() for pair in split.pairs for path in pair.files)
    check_output(sheet, (".png", ".jpg", ".jpeg"), *inputs)
    training = splits["train"]
    shown = (
        (training.samples[place].pair.image.name, *training[place]) for place in _varied(training)
    )
    save_image(contact_sheet(shown, training.spec), sheet, "contact sheet")


def _varied(split: Split) -> list[int]:
    """The image with most of each class, then an even spread."""
    largest = split.class_pixels.argmax(axis=0)[split.class_pixels.any(axis=0)]
    spread = np.linspace(0, len(split) - 1, SHEET_IMAGES).round().astype(int)
    return list(dict.fromkeys([*largest.tolist(), *spread.tolist()]))[:SHEET_IMAGES]
