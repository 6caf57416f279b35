"""The first half of what masks mean: one value for each stored colour, index or grey level."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from fcnkit.data.legend import Legend
from fcnkit.data.masks import (
    BLACK,
    COLOUR,
    PALETTE,
    SET_BIT,
    TRANSPARENT,
    WHITE,
    colour_of,
    index_of,
)
from fcnkit.runtime.spec import ModelSpec
from fcnkit.runtime.voc import VOC_COLOURS, VOID, Colour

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
    if legend and legend.colours and {*map(colour_of, indexed)} <= {*legend.colours, VOID_COLOUR}:
        colours |= {key: colour_of(key) for key in indexed}
        indexed = []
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
        values.of_key[key] = UNLABELLED if (index, colour) == (VOID, VOID_COLOUR) else index
        values.colours.setdefault(index, colour)

    table = _colour_table(keys, colours, values.colours, legend, model)
    for key, colour in colours.items():
        if colour in table:
            values.of_key[key] = table[colour]
            values.colours.setdefault(table[colour], colour)
    values.of_key |= {key: key for key in keys if key < COLOUR}
    if SET_BIT in keys:  # white, beside masks that are black and white
        values.of_key[SET_BIT] = 255 if {*values.of_key.values()} - {0} == {255} else 1
    return values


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
    if legend and legend.colours:
        tables = [dict(zip(legend.colours, ids or (), strict=True))]
        tables += (
            [grey]
            if all(grey.get(each, -1) in (*(ids or ()), *legend.void_ids, VOID) for each in found)
            else []
        )
    else:
        tables = [grey, {colour: index for index, colour in palette.items()}]
        if model and not (legend and legend.names and legend.names != model.classes):
            tables.append(dict(zip(model.palette, model_ids or (), strict=True)))
        tables.append(voc)
        # With no word on colours, each is a class: black first.
        masks = max((each.masks for each in keys.values()), default=0)
        is_stray = masks >= _SEVERAL_MASKS and any(keys[key].masks == 1 for key in colours)
        in_order = not legend or (len(found) == legend.count == 2 and BLACK in found)
        unknown = not any(colour in table for table in tables[1:] for colour in found - {BLACK})
        if in_order and unknown and not (model or is_stray) and len(found) <= _MAX_OWN_COLOURS:
            tables.append({colour: label for label, colour in enumerate(sorted(found))})

    def merit(table: dict[Colour, int]) -> tuple[int, bool]:
        explained = [table[colour] for colour in found if colour in table]
        return len(explained), ids is None or all(value in (*ids, VOID) for value in explained)

    return max(tables, key=merit) | {VOID_COLOUR: UNLABELLED}
