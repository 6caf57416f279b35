"""A labelled data set, checked and split before anything uses it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fcnkit.core.errors import InputError
from fcnkit.core.image_files import check_bands_apply
from fcnkit.core.spec import ModelSpec, parse_bands
from fcnkit.data.finding import find_layout
from fcnkit.data.holdout import Holdout, fingerprint, held_out_before, hold_out
from fcnkit.data.labels.class_file import stated_classes
from fcnkit.data.labels.class_map import build_class_map
from fcnkit.data.labels.masks import MaskReader
from fcnkit.data.layouts.base import SPLIT_WORDS, Layout
from fcnkit.data.options import DataOptions
from fcnkit.data.split import Split
from fcnkit.data.survey import Sample, bit_depth_notes, survey, with_value_range

ALL = "all"  # a split of every labelled image


@dataclass
class Dataset:
    layout: Layout
    splits: dict[str, Split] = field(default_factory=dict)  # none, if the classes are unclear
    faults: list[str] = field(default_factory=list)  # what makes it unusable
    notes: list[str] = field(default_factory=list)

    @property
    def spec(self) -> ModelSpec:
        return next(iter(self.splits.values())).spec

    @property
    def source_sides(self) -> tuple[int, int]:
        """For the spec: the longer side of the median training image, and of the largest image."""
        sides = {name: sorted(map(max, split.sizes)) for name, split in self.splits.items()}
        longest = max(side for each in sides.values() for side in each)
        return sides["train"][len(sides["train"]) // 2], longest

    def __str__(self) -> str:
        counts = ", ".join(f"{len(split)} {name}" for name, split in self.splits.items())
        return f"{self.layout.root}: {self.layout.kind}" + (f"; images: {counts}" if counts else "")


def read_dataset(
    options: DataOptions, names: Sequence[str], model: ModelSpec | None = None
) -> Dataset:
    """Those splits, labelled with the model's class ids if there is one. Any fault is an error."""
    dataset = scan_dataset(options, names, model)
    if faults := dataset.faults:
        more = f" (`fcnkit check` lists all {len(faults)} faults)" if len(faults) > 1 else ""
        raise InputError(faults[0] + more)
    return dataset


def scan_dataset(
    options: DataOptions, names: Sequence[str] | None = None, model: ModelSpec | None = None
) -> Dataset:
    """Like `read_dataset`, but it gathers the faults. No names means every split."""
    layout = find_layout(options)
    classes = stated_classes(options.classes, layout.classes)
    listed = {"train": [], **layout.splits}
    makes_val = not listed.get("val")
    listed[ALL] = list(dict.fromkeys(pair for pairs in listed.values() for pair in pairs))
    known = list(dict.fromkeys(["train", "val", *listed]))
    names = [SPLIT_WORDS.get(name, name) for name in names or known[:-1]]
    for name in set(names) - set(known):
        raise InputError(f"{layout.root} has no split {name!r}, only {', '.join(known)}")
    sources = {name: listed["train" if name == "val" and makes_val else name] for name in names}

    reader = MaskReader(options, classes.colours if classes else None)
    bands = parse_bands(options.bands)
    check_bands_apply(bands, (pair.image for pair in listed[ALL]))
    bands = bands or (model.bands if model else None)
    surveyed = survey(
        list(dict.fromkeys(pair for pairs in sources.values() for pair in pairs)), reader, bands
    )
    dataset = Dataset(layout, notes=list(layout.notes))
    concerned = {*names, *(["train"] if makes_val and "val" in names else [])}
    faults = [
        fault for name, each in layout.faults.items() if {name, ALL} & concerned for fault in each
    ]
    faults += [each for each in surveyed.values() if isinstance(each, str)]
    dataset.faults = list(dict.fromkeys(faults))
    valid = {pair: each for pair, each in surveyed.items() if isinstance(each, Sample)}
    if not valid:
        dataset.faults = dataset.faults or [_empty(layout, names[0])]
        return dataset
    try:
        class_map = build_class_map(list(valid.values()), classes, options.ignore_index, model)
    except InputError as error:
        dataset.faults.append(str(error))
        return dataset
    dataset.faults += class_map.faults

    samples = {
        name: [valid[pair] for pair in pairs if pair in valid] for name, pairs in sources.items()
    }
    spec = replace(class_map.spec, bands=bands)
    if makes_val and (pool := samples.get("train") or samples.get("val")):
        made = held_out_before(pool, model.held_out) if model else None
        if not made and model and "train" not in names:
            note = "there is no val split, nor one that training made, so every image is scored"
            made = Holdout([], pool, note)
        made = made or hold_out(pool)
        samples |= {name: getattr(made, name) for name in ("train", "val") if name in samples}
        spec = spec if model else replace(spec, held_out=[*map(fingerprint, made.val)])
        dataset.notes.append(made.note)
    if not model:
        seen_in_training = [*samples.get("train", []), *samples.get("val", [])]
        spec = with_value_range(spec, seen_in_training)
        dataset.notes += bit_depth_notes(spec, seen_in_training)
    dataset.splits = {
        name: Split(each, spec, reader, class_map.labels) for name, each in samples.items()
    }
    needed = names if model else ["train"]
    if not dataset.faults:
        dataset.faults = [_empty(layout, name) for name in needed if samples.get(name) == []]
    return dataset


def _empty(layout: Layout, name: str) -> str:
    return f"the split {name!r} of {layout.root} has no labelled image; add some"
