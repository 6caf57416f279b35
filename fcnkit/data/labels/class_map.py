"""Deciding, once for a whole data set, which class each key in its masks stands for.

`build_class_map` takes four steps, which follow it here in order:
1. Each key (a grey level, a palette entry or a colour) gets a value.
2. One value is chosen as void.
3. The other values are put in the order of the classes.
4. The classes get names and colours, or are matched with a model's.
"""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fcnkit.core.colours import distinct_colours
from fcnkit.core.errors import InputError
from fcnkit.core.spec import MAX_CLASSES, ModelSpec
from fcnkit.core.voc import VOC_CLASSES, VOC_COLOURS, VOID, Colour
from fcnkit.data.labels.ambiguity import is_sparse, refuse_lone_high_value, refuse_shifted_ids
from fcnkit.data.labels.class_list import (
    BLACK,
    ClassList,
    numbered_names,
    plain_name,
)
from fcnkit.data.labels.masks import (
    COLOUR,
    NO_LABEL,
    PALETTE,
    SET_BIT,
    SNAP_REMEDY,
    TRANSPARENT,
    WHITE,
    MaskCounts,
    colour_of,
    index_of,
)

NO_VOID = -1
UNLABELLED = -1  # the value of VOC's void colour, whatever --ignore-index says
VOID_COLOUR = VOC_COLOURS[VOID]
_WHITE_16 = 65535
_VOC_NAME = re.compile(r"20(0[7-9]|1[0-2])_\d{6}")
_SOLID_WIDTH = 2.5  # pixels; a class's regions are wider, on average, than a blend's
_JPEG_NOISE = 12  # grey levels
_FRINGE_WIDTH = 1.5  # smoothing leaves values that are about a pixel wide
_FRINGE_KEYS = 3  # and at least this many of them
_DISTINCT = 24  # colours that are closer make a poor overlay
_MAX_OWN_COLOURS = 64
_SEVERAL_MASKS = 5  # among so many, a colour that only one has may be a slip
_STRAY_SHARE = 0.01  # of the area of 255; other values that cover less are no classes


@dataclass
class KeyCount:
    """How often one key occurs in the whole data set."""

    first: object  # the first mask that has it
    masks: int = 0
    area: int = 0
    edges: int = 0


@dataclass
class Values:
    of_key: dict[int, int] = field(default_factory=dict)  # an unknown colour has none
    colours: dict[int, Colour] = field(default_factory=dict)  # by value, where the masks have any
    faults: list[str] = field(default_factory=list)
    are_by_colour: bool = False  # every pixel has a colour that is stated for its class


@dataclass(frozen=True)
class ClassMap:
    spec: ModelSpec
    labels: dict[int, int]  # each key's class id, or VOID
    faults: list[str]
    classes: ClassList | None  # as it was understood


def build_class_map(
    samples: Sequence[MaskCounts],
    classes: ClassList | None,
    ignore_index: int | None,
    model: ModelSpec | None,
    snap: bool = False,
) -> ClassMap:
    """With a model, the labels are its class ids. It is an error if the classes are unclear."""
    keys = _count_keys(samples)
    classes = _with_black_as_background(classes, keys)
    values = _read_values(keys, classes, model)
    if snap:
        _snap_greys(keys, values, classes, _are_jpegs(samples))
    first = {value: keys[key].first for key, value in reversed(values.of_key.items())}
    found = sorted(set(first) - {UNLABELLED, *(classes.void_ids if classes else ())})
    count = classes.count if classes else len(model.classes) if model else None
    if not snap:
        _refuse_smoothing(keys, values, found, classes)

    void = ignore_index
    if void is None:
        void = _void_value(samples, keys, values, found, classes, model)
    found = [value for value in found if value != void]
    if void != NO_VOID and found[-1:] == [VOID] and not is_sparse(found[:-1]):
        found.pop()  # void beside another void, as in ADE20K's masks
    voc_files = not count and all(_VOC_NAME.fullmatch(each.pair.image.stem) for each in samples)
    ids = _class_values(found, void, count, classes, model, dense=voc_files)
    if classes and not values.are_by_colour and not _is_the_models(classes, model):
        refuse_shifted_ids(found, void, classes, ids, is_whole=not model)
    black = next((value for value, colour in values.colours.items() if colour == BLACK), 0)
    if black in ids and not (classes or model):  # a palette that an image editor has ordered
        ids = sorted(ids, key=lambda value: value != black)
    if not found or (len(found) == 1 and not model and values.of_key.keys() == keys.keys()):
        held = f"only the value {found[0]}" if found else "no labelled pixel"
        raise InputError(
            f"the masks hold {held}, so there is nothing to learn or score; check the export, "
            "and --ignore-index"
        )
    spec = model or _new_spec(ids, void, classes, values.colours, voc_files)
    label_of = dict(zip(ids, _labels_in(spec, classes, len(ids)), strict=True))

    unknown = [value for value in found if value not in label_of]
    is_lone = len(unknown) == 1  # else --ignore-index would hide one of several missing classes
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
        "class with --classes"
        + (f". If it marks unlabelled pixels, use --ignore-index {value}" if is_lone else "")
        for value in reversed(unknown)
    ]
    label_of.pop(void, None)
    labels = {key: label_of.get(values.of_key.get(key, UNLABELLED), VOID) for key in keys}
    return ClassMap(spec, labels, faults, classes)


def _count_keys(samples: Sequence[MaskCounts]) -> dict[int, KeyCount]:
    keys: dict[int, KeyCount] = {}
    for each in samples:
        for key, (area, edges) in zip(
            each.keys.tolist(), each.areas_and_edges.tolist(), strict=True
        ):
            seen = keys.setdefault(key, KeyCount(each.pair.mask))
            seen.masks, seen.area, seen.edges = seen.masks + 1, seen.area + area, seen.edges + edges
    return keys


def _with_black_as_background(classes: ClassList | None, keys: Collection[int]) -> ClassList | None:
    """For a file of colours that lists only what was drawn."""
    if not classes or not classes.colours or classes.has_background or 0 in (classes.ids or ()):
        return classes
    seen = {*_colours(keys).values(), *(colour_of(key) for key in keys if key & PALETTE)}
    unknown = seen - {*classes.colours, *classes.void_colours, VOID_COLOUR}
    return classes.with_background() if unknown == {BLACK} and len(seen) > 1 else classes


def _read_values(
    keys: Mapping[int, KeyCount], classes: ClassList | None, model: ModelSpec | None
) -> Values:
    values, colours = Values(), _colours(keys)
    indexed = [key for key in keys if key & PALETTE]
    greys = {
        key: WHITE if key == SET_BIT else (key, key, key)
        for key in keys
        if key < COLOUR or key == SET_BIT
    }
    stated = _stated_colours(classes, model)
    # Where colours are stated and explain every pixel, they outrank indices and grey levels.
    for kind in (
        {key: colour_of(key) for key in indexed},
        greys if classes and not classes.ids else {},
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
        if classes and stated.get(colour, index) != index:
            values.faults.append(
                f"{keys[key].first} has {colour} at palette index {index}, which the class file "
                f"gives to class {stated[colour]}, and a colour that it lacks; mend one of the two"
            )
        values.of_key[key] = UNLABELLED if (index, colour) == (VOID, VOID_COLOUR) else index
        values.colours.setdefault(index, colour)

    table = _colour_table(keys, colours, values.colours, classes, model)
    for key, colour in colours.items():
        if colour in table:
            values.of_key[key] = table[colour]
            values.colours.setdefault(table[colour], colour)
    values.are_by_colour = len(colours) == len(keys) and {*colours.values()} <= {
        *stated,
        VOID_COLOUR,
    }
    values.of_key |= {key: key for key in keys if key < COLOUR and key not in colours}
    values.of_key |= {NO_LABEL: UNLABELLED} if NO_LABEL in keys else {}
    if SET_BIT in keys and SET_BIT not in colours:  # white, beside masks that are black and white
        values.of_key[SET_BIT] = 255 if {*values.of_key.values()} - {0} == {255} else 1
    return values


def _stated_colours(classes: ClassList | None, model: ModelSpec | None) -> dict[Colour, int]:
    """Each colour's value: from the class file, or else from the model's training masks."""
    if classes and classes.colours:
        void = dict.fromkeys(classes.void_colours, UNLABELLED)
        return void | dict(zip(classes.colours, classes.values, strict=True))
    if model and not classes and model.palette not in _stock_palettes(len(model.classes)):
        return dict(zip(model.palette, model.label_ids or range(len(model.classes)), strict=True))
    return {}


def _stock_palettes(count: int) -> tuple[Sequence[Colour], ...]:
    """A model with one of these did not take its colours from its masks."""
    return VOC_COLOURS[:count], distinct_colours(count)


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
    keys: Mapping[int, KeyCount],
    colours: dict[int, Colour],
    palette: dict[int, Colour],
    classes: ClassList | None,
    model: ModelSpec | None,
) -> dict[Colour, int]:
    """The first colour map that takes every colour to a class, or else that explains most."""
    found = set(colours.values()) - {VOID_COLOUR}
    model_ids = (model.label_ids or range(len(model.classes))) if model else None
    ids = classes.values if classes else model_ids
    grey = {(level, level, level): level for level in range(256)}
    voc = {colour: label for label, colour in enumerate(VOC_COLOURS)}
    tables = [_stated_colours(classes, model)]
    if classes and classes.colours:
        allowed = (*(ids or ()), *classes.void_ids, VOID)
        tables += [grey] if all(grey.get(each, -1) in allowed for each in found) else []
    else:
        tables += [grey, {colour: index for index, colour in palette.items()}]
        if model and _is_the_models(classes, model):
            tables.append(dict(zip(model.palette, model_ids or (), strict=True)))
        tables.append(voc)
        is_orderly = not classes or (len(found) == classes.count == 2 and BLACK in found)
        is_known = any(colour in table for table in tables[2:] for colour in found - {BLACK})
        if is_orderly and not (is_known or model) and len(found) <= _MAX_OWN_COLOURS:
            tables.append(_own_colours(keys, colours))

    def score(table: dict[Colour, int]) -> tuple[int, bool]:
        explained = [table[colour] for colour in found if colour in table]
        return len(explained), ids is None or all(
            value in (*ids, VOID, UNLABELLED) for value in explained
        )

    return max(tables, key=score) | {VOID_COLOUR: UNLABELLED}


def _own_colours(keys: Mapping[int, KeyCount], colours: dict[int, Colour]) -> dict[Colour, int]:
    """Each colour is a class, but for a stray. Black, or else the commonest, comes first."""
    areas, counts = Counter[Colour](), Counter[Colour]()
    for key, colour in colours.items():
        areas[colour] += keys[key].area
        counts[colour] += keys[key].masks
    least = 2 if max(counts.values(), default=0) >= _SEVERAL_MASKS else 1
    kept = [colour for colour in counts if counts[colour] >= least and colour != VOID_COLOUR]
    background = BLACK if BLACK in kept else max(kept, key=areas.__getitem__, default=BLACK)
    ordered = sorted(kept, key=lambda colour: (colour != background, colour))
    return {colour: label for label, colour in enumerate(ordered)}


def _are_jpegs(samples: Sequence[MaskCounts]) -> bool:
    return any(each.pair.files[1].suffix.lower() in (".jpg", ".jpeg") for each in samples)


def _snap_greys(
    keys: Mapping[int, KeyCount], values: Values, classes: ClassList | None, are_jpegs: bool
) -> None:
    """Levels that form regions are classes. A blend of two is the nearer; of more, it is void."""
    greys = [key for key in keys if key < COLOUR]
    solid = {key for key in greys if 2 * keys[key].area >= _SOLID_WIDTH * keys[key].edges}
    if classes and classes.count > 2 and len(solid - {VOID}) > 1:  # some of which may be thin
        solid |= {*classes.values} & {*greys} if solid - {VOID} <= {*classes.values} else set()
    for small, large in itertools.permutations(sorted(solid), 2):
        if abs(small - large) <= _JPEG_NOISE and keys[small].area <= keys[large].area:
            is_stray = keys[small].area < _STRAY_SHARE * keys[large].area and max(solid) > VOID // 2
            if is_stray and (are_jpegs or small > _JPEG_NOISE):
                solid.discard(small)
            elif are_jpegs:
                raise InputError(
                    f"{keys[small].first} is a JPEG, which has mixed the values {small} and "
                    f"{large} beyond repair; export the masks again as PNG"
                )
    if len(solid) < 2 and greys:  # the class is thin everywhere
        solid |= {0, VOID if max(greys) > VOID // 2 else max(greys)}
    gap = min((high - low for low, high in itertools.pairwise(sorted(solid))), default=0)
    for key in greys:
        nearest = min(solid, key=lambda level: abs(level - key))
        is_between_two = len(solid) == 2 and min(solid) <= key <= max(solid)
        values.of_key[key] = (
            nearest if is_between_two or 4 * abs(nearest - key) <= gap else UNLABELLED
        )


def _refuse_smoothing(
    keys: dict[int, KeyCount], values: Values, found: list[int], classes: ClassList | None
) -> None:
    """Thin regions of a stated class are no sign of it, nor are a few small ids."""
    plain = classes.values if classes else range(32 if len(found) <= 32 else 0)
    fringe = [
        each
        for key, each in keys.items()
        if values.of_key.get(key) not in (*plain, UNLABELLED, VOID)
        and 2 * each.area < _FRINGE_WIDTH * each.edges
    ]
    if len(fringe) >= _FRINGE_KEYS and (classes or 2 * len(fringe) > len(keys)):
        raise InputError(
            f"the masks, such as {fringe[0].first}, hold {len(fringe)} values or colours that "
            f"occur only along edges, so they were smoothed or resized; {SNAP_REMEDY}"
        )


def _void_value(
    samples: Sequence[MaskCounts],
    keys: Mapping[int, KeyCount],
    values: Values,
    found: list[int],
    classes: ClassList | None,
    model: ModelSpec | None,
) -> int:
    """255, unless the masks show that it is a class. It is an error if they are ambiguous."""
    if model and model.ignore_index not in (VOID, NO_VOID):
        return model.ignore_index
    stated = classes.ids if classes and classes.ids else model.label_ids if model else None
    if stated and (VOID in stated or classes or found != [0, VOID]):
        return NO_VOID if VOID in stated else VOID
    count = classes.count if classes else len(model.classes) if model else None
    top = _WHITE_16 if _WHITE_16 in found else VOID
    others = [value for value in found if value != top]
    refuse_lone_high_value([value for value in others if value != VOID], classes, model)
    if top not in found:
        return VOID
    if (others in ([], [0]) and count in (None, 2)) or (is_sparse(others) and count == len(found)):
        return NO_VOID

    def area(wanted: Sequence[int]) -> int:
        return sum(keys[key].area for key, value in values.of_key.items() if value in wanted)

    sets = [{values.of_key.get(key) for key in each.keys.tolist()} for each in samples]
    two_conventions = others == [0, 1] and not any(each >= {1, top} for each in sets)
    are_strays = area([value for value in others if value]) < _STRAY_SHARE * area([top])
    is_ambiguous = top != VOID or is_sparse(others)
    if ({0, top} in sets and (two_conventions or are_strays)) or (is_ambiguous and not count):
        first = next(keys[key].first for key, value in values.of_key.items() if value == top)
        raise InputError(
            f"the masks hold {others[:20]} and, as in {first}, {top}. If that is a class of its "
            f"own, use --ignore-index -1; if it marks unlabelled pixels, use --ignore-index {top}; "
            "if it is another way to write class 1, save all masks one way, or use --snap-masks"
        )
    return VOID


def _is_the_models(classes: ClassList | None, model: ModelSpec | None) -> bool:
    """Whether the data states no classes but the model's own."""
    if not model or not classes:
        return bool(model)
    if not classes.names:
        return classes.count == len(model.classes)
    return list(classes.places) == list(map(plain_name, model.classes))


def _class_values(
    found: list[int],
    void: int,
    count: int | None,
    classes: ClassList | None,
    model: ModelSpec | None,
    dense: bool,
) -> Sequence[int]:
    """Each class's value in the masks. Sparse ones are renumbered."""
    if classes and classes.ids:
        return classes.ids
    if model and _is_the_models(classes, model):
        own = model.label_ids or range(len(model.classes))
        if {*found} <= {*own}:
            return own
    if not found:
        return range(count or 0)
    if count == 2 and found == [VOID]:
        return (0, VOID)
    may_renumber = not model or classes or found == [0, VOID]
    if is_sparse(found) and count in (None, len(found)) and may_renumber and not dense:
        return found
    if model and model.label_ids and not classes and found[-1] >= len(model.classes):
        return model.label_ids
    starts_at_1 = classes and found[0] == 1 and (not model or len(found) == count)
    if count == found[-1] and (void == 0 or starts_at_1):
        return range(1, count + 1)
    return range(count or (len(VOC_CLASSES) if dense and found[-1] < 21 else max(found[-1] + 1, 2)))


def _new_spec(
    ids: Sequence[int],
    void: int,
    classes: ClassList | None,
    seen: dict[int, Colour],
    voc_files: bool,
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
    if in_order and len(ids) == len(VOC_CLASSES) and (classes or voc_files):
        names = VOC_CLASSES
    palette = [seen.get(value, VOC_COLOURS[label]) for label, value in enumerate(ids)]
    pairs = itertools.combinations(palette, 2)
    alike = any(max(abs(a - b) for a, b in zip(*pair, strict=True)) < _DISTINCT for pair in pairs)
    is_grey = all(len(set(colour)) == 1 for colour in seen.values())
    spec = ModelSpec(
        (classes and classes.names) or names,
        (classes and classes.colours)
        or (() if is_grey or (alike and len(seen) < len(ids)) else palette),
        ignore_index=void,
    )
    return spec if in_order or (classes and classes.by_name) else replace(spec, label_ids=ids)


def _labels_in(spec: ModelSpec, classes: ClassList | None, count: int) -> Sequence[int]:
    """The model's id for each of the data's classes: by name, where the data has names."""
    if classes and classes.names and classes.names != spec.classes:
        known = {plain_name(name): label for label, name in enumerate(spec.classes)}
        unknown = [name for name in classes.names if plain_name(name) not in known]
        if not unknown:
            return [known[plain_name(name)] for name in classes.names]
        difference = f"the data has the class {unknown[0]!r}, which the model lacks"
    elif count != len(spec.classes):
        difference = f"the data has {count} classes and the model {len(spec.classes)}"
    else:
        return range(count)
    raise InputError(
        f"{difference} (it has {', '.join(spec.classes)[:200]}), so the scores would mean nothing; "
        "if the ids do match, pass the model's own names with --classes"
    )
