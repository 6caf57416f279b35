"""The first half of what masks mean: one value for each stored colour, index or grey level."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import VOC_COLOURS, VOID, Colour
from fcnkit.data.labels.class_file import Legend
from fcnkit.data.labels.masks import (
    BLACK,
    COLOUR,
    PALETTE,
    SET_BIT,
    TRANSPARENT,
    WHITE,
    colour_of,
    index_of,
)

UNLABELLED = -1  # the value of VOC's void colour, whatever --ignore-index says
VOID_COLOUR = VOC_COLOURS[VOID]
_MAX_OWN_COLOURS = 64
_SEVERAL_MASKS = 5  # among so many, a colour that only one has may be a slip


@dataclass
class Sighting:
    """Of one key, over the whole data set."""

    first: object  # the mask
    masks: int = 0
    area: int = 0
    edges: int = 0


@dataclass
class Values:
    of_key: dict[int, int] = field(default_factory=dict)  # an unknown colour has none
    colours: dict[int, Colour] = field(default_factory=dict)  # by value, where the masks have any
    faults: list[str] = field(default_factory=list)


def read_values(
    keys: Mapping[int, Sighting], legend: Legend | None, model: ModelSpec | None
) -> Values:
    values, colours = Values(), _colours(keys)
    indexed = [key for key in keys if key & PALETTE]
    greys = {
        key: WHITE if key == SET_BIT else (key, key, key)
        for key in keys
        if key < COLOUR or key == SET_BIT
    }
    stated = _stated_colours(legend, model)
    # Where colours are stated and explain every pixel, they outrank indices and grey levels.
    for kind in (
        {key: colour_of(key) for key in indexed},
        greys if legend and not legend.ids else {},
    ):
        if stated and {*kind.values()} <= {*stated, VOID_COLOUR}:
            colours |= kind
    indexed = [key for key in indexed if key not in colours]
    first_of: dict[int, int] = {}
    for key in indexed:
        index, colour = index_of(key), colour_of(key)
        first = first_of.setdefault(index, key)
        if first != key:
            values.faults.append(
                f"palette index {index} is {colour_of(first)} in {keys[first].first} but {colour} "
                f"in {keys[key].first}, so it may mean two classes; save all masks with one "
                "palette, or give --classes a file with a line name:r,g,b for each class"
            )
        if legend and stated.get(colour, index) != index:
            values.faults.append(
                f"{keys[key].first} has {colour} at palette index {index}, which the class file "
                f"gives to class {stated[colour]}, and a colour that it lacks; mend one of the two"
            )
        values.of_key[key] = UNLABELLED if (index, colour) == (VOID, VOID_COLOUR) else index
        values.colours.setdefault(index, colour)

    table = _colour_table(keys, colours, values.colours, legend, model)
    for key, colour in colours.items():
        if colour in table:
            values.of_key[key] = table[colour]
            values.colours.setdefault(table[colour], colour)
    values.of_key |= {key: key for key in keys if key < COLOUR and key not in colours}
    if SET_BIT in keys and SET_BIT not in colours:  # white, beside masks that are black and white
        values.of_key[SET_BIT] = 255 if {*values.of_key.values()} - {0} == {255} else 1
    return values


def _stated_colours(legend: Legend | None, model: ModelSpec | None) -> dict[Colour, int]:
    """To values: from the class file, or else those that the model's own masks had."""
    if legend and legend.colours:
        return dict(zip(legend.colours, legend.ids or range(legend.count), strict=True))
    if model and not legend and model.palette != VOC_COLOURS[: len(model.classes)]:
        return dict(zip(model.palette, model.label_ids or range(len(model.classes)), strict=True))
    return {}


def _colours(keys: Collection[int]) -> dict[int, Colour]:
    """Transparent pixels are background, unless all are transparent or only alpha differs."""
    colours = {key: colour_of(key) for key in keys if key & COLOUR}
    opaque = {colour for key, colour in colours.items() if not key & TRANSPARENT}
    clear = [key for key in colours if key & TRANSPARENT and colours[key] != VOID_COLOUR]
    if clear and opaque:
        if opaque == {BLACK}:
            colours = {key: WHITE if colour == BLACK else colour for key, colour in colours.items()}
        colours |= dict.fromkeys(clear, BLACK)
    return colours


def _colour_table(
    keys: Mapping[int, Sighting],
    colours: dict[int, Colour],
    palette: dict[int, Colour],
    legend: Legend | None,
    model: ModelSpec | None,
) -> dict[Colour, int]:
    """The first colour map that takes every colour to a class, or else that explains most."""
    found = set(colours.values()) - {VOID_COLOUR}
    model_ids = (model.label_ids or range(len(model.classes))) if model else None
    ids = (legend.ids or range(legend.count)) if legend else model_ids
    grey = {(level, level, level): level for level in range(256)}
    voc = {colour: label for label, colour in enumerate(VOC_COLOURS)}
    tables = [_stated_colours(legend, model)]
    if legend and legend.colours:
        allowed = (*(ids or ()), *legend.void_ids, VOID)
        tables += [grey] if all(grey.get(each, -1) in allowed for each in found) else []
    else:
        tables += [grey, {colour: index for index, colour in palette.items()}]
        if model and legend and legend.names in (None, model.classes):
            tables.append(dict(zip(model.palette, model_ids or (), strict=True)))
        tables.append(voc)
        is_orderly = not legend or (len(found) == legend.count == 2 and BLACK in found)
        is_known = any(colour in table for table in tables[2:] for colour in found - {BLACK})
        if is_orderly and not (is_known or model) and len(found) <= _MAX_OWN_COLOURS:
            tables.append(_own_colours(keys, colours))

    def merit(table: dict[Colour, int]) -> tuple[int, bool]:
        explained = [table[colour] for colour in found if colour in table]
        return len(explained), ids is None or all(value in (*ids, VOID) for value in explained)

    return max(tables, key=merit) | {VOID_COLOUR: UNLABELLED}


def _own_colours(keys: Mapping[int, Sighting], colours: dict[int, Colour]) -> dict[Colour, int]:
    """Each colour is a class, but for a stray. Black, or else the commonest, comes first."""
    areas, masks = Counter[Colour](), Counter[Colour]()
    for key, colour in colours.items():
        areas[colour] += keys[key].area
        masks[colour] += keys[key].masks
    least = 2 if max(masks.values(), default=0) >= _SEVERAL_MASKS else 1
    kept = [colour for colour in masks if masks[colour] >= least and colour != VOID_COLOUR]
    background = BLACK if BLACK in kept else max(kept, key=areas.__getitem__, default=BLACK)
    ordered = sorted(kept, key=lambda colour: (colour != background, colour))
    return {colour: label for label, colour in enumerate(ordered)}
