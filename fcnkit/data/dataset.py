"""A labelled data set, checked and split before anything uses it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fcnkit.core.errors import InputError
from fcnkit.core.images.files import check_bands_apply
from fcnkit.core.spec import ModelSpec, parse_bands
from fcnkit.core.voc import Colour
from fcnkit.data import remembered
from fcnkit.data.files.names import SPLIT_WORDS
from fcnkit.data.finding import find_layout
from fcnkit.data.holdout import Holdout, fingerprint, held_out_before, hold_out
from fcnkit.data.labels.class_file import parse_classes
from fcnkit.data.labels.class_list import BLACK, ClassList
from fcnkit.data.labels.class_map import NO_VOID, build_class_map
from fcnkit.data.labels.masks import MaskReader
from fcnkit.data.labels.pair import Pair
from fcnkit.data.layouts.base import CLASS_FILES, Layout, option
from fcnkit.data.layouts.pairing import masks_option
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
    holdout: Holdout | None = None  # if the data has no val of its own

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
    return _without_faults(scan_dataset(options, names, model))


def read_for_scoring(options: DataOptions, name: str, model: ModelSpec) -> Dataset:
    """One split. For a `val` that neither the data nor the model has, `test` or else `all`."""
    layout, options = _find(options, model)
    if SPLIT_WORDS.get(name) == "val" and not layout.splits.get("val"):
        dataset = _scan(layout, options, ["val"], model) if model.held_out else None
        if dataset and dataset.holdout and dataset.holdout.is_the_models:
            return _without_faults(dataset)
        name = "test" if layout.splits.get("test") else ALL
        scored = "every image" if name == ALL else name
        if layout.only_split != "val" or name != ALL:
            layout.notes.append(
                f"there is no val split, nor one that training made, so {scored} is scored"
            )
    return _without_faults(_scan(layout, options, [name], model))


def scan_dataset(
    options: DataOptions, names: Sequence[str] | None = None, model: ModelSpec | None = None
) -> Dataset:
    """Like `read_dataset`, but it gathers the faults. No names means every split."""
    return _scan(*_find(options, model), names, model)


def _without_faults(dataset: Dataset) -> Dataset:
    if faults := dataset.faults:
        more = f" (`fcnkit check` lists all {len(faults)} faults)" if len(faults) > 1 else ""
        raise InputError(faults[0] + more)
    return dataset


def _find(options: DataOptions, model: ModelSpec | None) -> tuple[Layout, DataOptions]:
    """With the options that the model's own data had, where they fit this data."""
    stored = model.data_options if model else {}
    options = remembered.with_settings(options, stored)
    if (again := remembered.with_paths(options, stored)) != options:
        with suppress(InputError):
            layout = find_layout(again)
            if layout.pairs and _lies_within(layout, options):
                paths = {"--images": again.images, "--masks": again.masks}
                words = (option(name, str(path)) for name, path in paths.items() if path)
                layout.notes.append(f"the files are chosen as in training: {' '.join(words)}")
                return layout, again
    return find_layout(options), options


def _lies_within(layout: Layout, given: DataOptions) -> bool:
    """A stored path may also exist in the working folder, and be another data set's."""
    image, labels = layout.pairs[0].files[:2]
    paths = ((image, given.images), (labels, given.masks))
    return all(is_given or layout.root in path.parents for path, is_given in paths)


def _classes(layout: Layout, options: DataOptions, model: ModelSpec | None) -> ClassList | None:
    own = layout.classes
    if options.classes is not None:
        stated = parse_classes(options.classes, layout.root)
        classes = own.overruled_by(stated) if own else stated
        if own and own.file and classes.file != own.file and not own.agrees_with(classes):
            layout.notes.append(f"--classes is used in place of {own.file}, which differs")
    elif model and (as_before := remembered.classes_as_in_training(own, model)):
        layout.faults.pop(CLASS_FILES, None)
        return as_before
    elif own:
        classes = own
    else:
        return None
    if options.ignore_index == NO_VOID or classes.by_name:
        return classes
    kept = classes.without_void()
    if void := [name for name in classes.names or () if name not in (kept.names or ())]:
        layout.notes.append(
            f"{void[0]!r} marks unlabelled pixels; with --ignore-index -1 it is a class"
        )
    return kept


def _scan(
    layout: Layout, options: DataOptions, names: Sequence[str] | None, model: ModelSpec | None
) -> Dataset:
    classes = _classes(layout, options, model)
    sources = _sources(layout, names)
    makes_val = "val" in sources and not layout.splits.get("val")
    reader = MaskReader(options, _snap_colours(classes))
    pairs = list(dict.fromkeys(pair for each in sources.values() for pair in each))
    bands = parse_bands(options.bands)
    check_bands_apply(bands, (pair.image for pair in layout.pairs))
    bands = bands or (model.bands if model else None)
    surveyed = survey(pairs, reader, bands)

    dataset = Dataset(layout, notes=list(layout.notes))
    others = {*layout.splits} - {*sources, *(["train"] if makes_val else [])}
    spared = set(layout.other_lists) - {*sources} if ALL in sources else others
    faults = [fault for name, each in layout.faults.items() if name not in spared for fault in each]
    faults += [each for each in surveyed.values() if isinstance(each, str)]
    dataset.faults = list(dict.fromkeys(faults))
    valid = {pair: each for pair, each in surveyed.items() if isinstance(each, Sample)}
    if not valid:
        dataset.faults = dataset.faults or [_empty(layout, next(iter(sources)))]
        return dataset
    try:
        class_map = build_class_map(
            list(valid.values()), classes, options.ignore_index, model, options.snap_masks
        )
    except InputError as error:
        dataset.faults.append(str(error))
        return dataset
    dataset.faults += class_map.faults

    samples = {
        name: [valid[pair] for pair in pairs if pair in valid] for name, pairs in sources.items()
    }
    if not layout.splits.get("val") and (pool := samples.get("train") or samples.get("val")):
        made = held_out_before(pool, model.held_out) if model else None
        if made or makes_val or not model:
            dataset.holdout = made = made or hold_out(pool)
            samples |= {name: getattr(made, name) for name in ("train", "val") if name in samples}
            dataset.notes.append(made.note)
    spec = replace(class_map.spec, bands=bands)
    if not model:
        held_out = [*map(fingerprint, dataset.holdout.val if dataset.holdout else [])]
        stored = remembered.record(options, layout.classes, class_map.classes)
        seen_in_training = [*samples.get("train", []), *samples.get("val", [])]
        spec = replace(spec, held_out=held_out, data_options=stored)
        spec = with_value_range(spec, seen_in_training)
        dataset.notes += bit_depth_notes(spec, seen_in_training)
    dataset.splits = {
        name: Split(each, spec, reader, class_map.labels) for name, each in samples.items()
    }
    needed = sources if model else ["train"]
    if not dataset.faults:
        dataset.faults = [_empty(layout, name) for name in needed if samples.get(name) == []]
    return dataset


def _sources(layout: Layout, names: Sequence[str] | None) -> dict[str, list[Pair]]:
    """The pairs of each split. A `val` that the data lacks is cut from `train` later."""
    listed = {"train": [], "val": [], **layout.splits}
    usual = [name for name in listed if name not in layout.other_lists]
    listed["val"] = listed["val"] or listed["train"]
    listed[ALL] = list(dict.fromkeys(pair for name in usual for pair in listed[name]))
    sources = {}
    for name in names or usual:
        name = name if name in listed else SPLIT_WORDS.get(name.lower(), name)
        name = ALL if name == layout.only_split and name not in listed else name
        if name not in listed:
            raise InputError(f"{layout.root} has no split {name!r}, only {', '.join(listed)}")
        sources[name] = listed[name]
    return sources


def _snap_colours(classes: ClassList | None) -> tuple[Colour, ...] | None:
    if not classes or not classes.colours:
        return None
    return (*classes.colours, *classes.void_colours, *([] if classes.has_background else [BLACK]))


def _empty(layout: Layout, name: str) -> str:
    remedy = "add some"
    if name == "train" and sum(map(bool, layout.splits.values())) == 1:
        remedy += f" or, to learn from the other split, use {masks_option(layout.found)}"
    return f"the split {name!r} of {layout.root} has no labelled image; {remedy}"
