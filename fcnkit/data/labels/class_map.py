"""The second half of what masks mean: the classes, and each value's."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fcnkit.core.errors import InputError
from fcnkit.core.spec import MAX_CLASSES, ModelSpec
from fcnkit.core.voc import VOC_CLASSES, VOC_COLOURS, VOID, Colour
from fcnkit.data.labels.class_file import Legend, numbered_names, plain_name
from fcnkit.data.labels.masks import BLACK, SNAP_REMEDY, colour_of
from fcnkit.data.labels.values import UNLABELLED, Sighting, Values, read_values
from fcnkit.data.labels.void import NO_VOID, is_spread, void_value
from fcnkit.data.survey import Facts

_VOC_NAME = re.compile(r"20(0[7-9]|1[0-2])_\d{6}")
_NOTHING = re.compile("background|void|ignore|unlabel|unknown|none|other|bg")
_FRINGE_WIDTH, _FRINGE_KEYS = 1.5, 3  # smoothing leaves many values, each about a pixel wide
_DISTINCT = 24  # colours that are closer make a poor overlay


@dataclass(frozen=True)
class Meaning:
    spec: ModelSpec
    labels: dict[int, int]  # each key's class id, or VOID
    faults: list[str]


def decide(
    facts: Sequence[Facts], legend: Legend | None, ignore_index: int | None, model: ModelSpec | None
) -> Meaning:
    """With a model, the labels are its class ids. It is an error if no classes can be told."""
    keys = _sightings(facts)
    values = read_values(keys, legend, model)
    first = {value: keys[key].first for key, value in reversed(values.of_key.items())}
    found = sorted(set(first) - {UNLABELLED, *(legend.void_ids if legend else ())})
    count = legend.count if legend else len(model.classes) if model else None
    _refuse_smoothing(keys, values, found, legend)

    void = ignore_index
    if void is None:
        void = void_value(facts, keys, values, found, legend, model)
    found = [value for value in found if value != void]
    if void != NO_VOID and found[-1:] == [VOID] and not is_spread(found[:-1]):
        found.pop()  # void beside another void, as in ADE20K's masks
    voc_files = not count and all(_VOC_NAME.fullmatch(each.pair.image.stem) for each in facts)
    ids = _class_values(found, void, count, legend, model, dense=voc_files)
    black = next((value for value, colour in values.colours.items() if colour == BLACK), 0)
    if black in ids and not (legend or model):  # a palette that an image editor has ordered
        ids = sorted(ids, key=lambda value: value != black)
    if not found or (len(found) == 1 and not model and len(values.of_key) == len(keys)):
        held = f"only the value {found[0]}" if found else "no labelled pixel"
        raise InputError(
            f"the masks hold {held}, so there is nothing to learn or score; check the export, "
            "and --ignore-index"
        )
    spec = model or _new_spec(ids, void, legend, values.colours, voc_files)
    label_of = dict(zip(ids, _labels_in(spec, legend, len(ids)), strict=True))

    faults = list(values.faults)
    faults += [
        f"{keys[key].first} has the colour {colour_of(key)}, which is no class's; mend the mask, "
        "or give --classes a file with a line name:r,g,b for each class"
        for key in keys
        if key not in values.of_key
    ]
    faults += [
        f"{first[value]} has the class id {value}, but the {len(ids)} classes have the ids "
        f"{f'0 to {len(ids) - 1}' if list(ids) == list(range(len(ids))) else ids}; give every "
        f"class with --classes or, if it marks unlabelled pixels, use --ignore-index {value}"
        for value in reversed(found)
        if value not in label_of
    ]
    label_of.pop(void, None)
    labels = {key: label_of.get(values.of_key.get(key, UNLABELLED), VOID) for key in keys}
    return Meaning(spec, labels, faults)


def _sightings(facts: Sequence[Facts]) -> dict[int, Sighting]:
    keys: dict[int, Sighting] = {}
    for each in facts:
        for key, (area, edges) in zip(
            each.keys.tolist(), each.areas_and_edges.tolist(), strict=True
        ):
            seen = keys.setdefault(key, Sighting(each.pair.mask))
            seen.masks, seen.area, seen.edges = seen.masks + 1, seen.area + area, seen.edges + edges
    return keys


def _refuse_smoothing(
    keys: dict[int, Sighting], values: Values, found: list[int], legend: Legend | None
) -> None:
    """Thin regions of a stated class are no sign of it, nor are a few small ids."""
    plain = (legend.ids or range(legend.count)) if legend else range(32 if len(found) <= 32 else 0)
    fringe = [
        each
        for key, each in keys.items()
        if values.of_key.get(key) not in (*plain, UNLABELLED, VOID)
        and 2 * each.area < _FRINGE_WIDTH * each.edges
    ]
    if len(fringe) >= _FRINGE_KEYS and (legend or 2 * len(fringe) > len(keys)):
        raise InputError(
            f"the masks, such as {fringe[0].first}, hold {len(fringe)} values or colours that "
            f"occur only along edges, so they were smoothed or resized; {SNAP_REMEDY}"
        )


def _class_values(
    found: list[int],
    void: int,
    count: int | None,
    legend: Legend | None,
    model: ModelSpec | None,
    dense: bool,
) -> Sequence[int]:
    """Each class's value in the masks. Sparse ones are renumbered."""
    if legend and legend.ids:
        return legend.ids
    if model and model.label_ids and count == len(model.classes) and {*found} <= {*model.label_ids}:
        return model.label_ids
    if not found:
        return range(count or 0)
    if count == 2 and found == [VOID]:
        return (0, VOID)
    may_renumber = not model or legend or found == [0, VOID]
    if is_spread(found) and count in (None, len(found)) and may_renumber and not dense:
        return found
    if model and model.label_ids and not legend and found[-1] >= len(model.classes):
        return model.label_ids
    if void == 0 and count == found[-1]:
        return range(1, count + 1)
    if void == 0 and legend and legend.names and not _NOTHING.search(legend.names[0].lower()):
        raise InputError(
            f"0 is ignored, so {legend.names[0]!r} may have the value 0 or 1; give --classes a "
            "file with a line `value name` for each class"
        )
    return range(count or (len(VOC_CLASSES) if dense and found[-1] < 21 else max(found[-1] + 1, 2)))


def _new_spec(
    ids: Sequence[int], void: int, legend: Legend | None, seen: dict[int, Colour], voc_files: bool
) -> ModelSpec:
    if len(ids) > MAX_CLASSES:
        raise InputError(
            f"the masks' values make {len(ids)} classes, and {MAX_CLASSES} is the most; if they "
            "number objects, export one value for each class instead"
        )
    in_order = list(ids) == list(range(len(ids)))
    names = numbered_names(ids if list(ids) == sorted(ids) else range(len(ids)))
    if list(ids) == [0, VOID]:
        names = ("background", "foreground")
    if in_order and len(ids) == len(VOC_CLASSES) and (legend or voc_files):
        names = VOC_CLASSES
    palette = [seen.get(value, VOC_COLOURS[label]) for label, value in enumerate(ids)]
    pairs = itertools.combinations(palette, 2)
    alike = any(max(abs(a - b) for a, b in zip(*pair, strict=True)) < _DISTINCT for pair in pairs)
    is_grey = all(len(set(colour)) == 1 for colour in seen.values())
    spec = ModelSpec(
        (legend and legend.names) or names,
        (legend and legend.colours)
        or (() if is_grey or (alike and len(seen) < len(ids)) else palette),
        ignore_index=void,
    )
    return spec if in_order else replace(spec, label_ids=ids)


def _labels_in(spec: ModelSpec, legend: Legend | None, count: int) -> Sequence[int]:
    """The model's id for each of the data's classes: by name, where the data has names."""
    if legend and legend.names and legend.names != spec.classes:
        known = {plain_name(name): label for label, name in enumerate(spec.classes)}
        strangers = [name for name in legend.names if plain_name(name) not in known]
        if not strangers:
            return [known[plain_name(name)] for name in legend.names]
        difference = f"the data has the class {strangers[0]!r}, which the model lacks"
    elif count != len(spec.classes):
        difference = f"the data has {count} classes and the model {len(spec.classes)}"
    else:
        return range(count)
    raise InputError(
        f"{difference} (it has {', '.join(spec.classes)[:200]}), so the scores would mean nothing; "
        "if the ids do match, pass the model's own names with --classes"
    )
