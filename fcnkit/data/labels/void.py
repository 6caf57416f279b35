"""Which mask value means "unlabelled", when --ignore-index does not say."""

from collections.abc import Mapping, Sequence

from fcnkit.core.errors import InputError
from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import VOID
from fcnkit.data.labels.class_file import Legend
from fcnkit.data.labels.values import Sighting, Values
from fcnkit.data.survey import Facts

NO_VOID = -1
_WHITE_16 = 65535
_STRAY_SHARE = 0.01  # of the area of 255; other values that cover less are no classes


def is_spread(values: Sequence[int]) -> bool:
    """Like 0, 100, 200, which are renumbered, and unlike 0, 1, 3."""
    return not values or values[-1] >= 2 * len(values)


def void_value(
    facts: Sequence[Facts],
    keys: Mapping[int, Sighting],
    values: Values,
    found: list[int],
    legend: Legend | None,
    model: ModelSpec | None,
) -> int:
    """255, unless the masks show that it is a class. It is an error if they leave a doubt."""
    if model and model.ignore_index not in (VOID, NO_VOID):
        return model.ignore_index
    stated = legend.ids if legend and legend.ids else model.label_ids if model else None
    if stated and (VOID in stated or legend or found != [0, VOID]):
        return NO_VOID if VOID in stated else VOID
    count = legend.count if legend else len(model.classes) if model else None
    top = _WHITE_16 if _WHITE_16 in found else VOID
    others = [value for value in found if value != top]
    if top not in found:
        return VOID
    if (others in ([], [0]) and count in (None, 2)) or (is_spread(others) and count == len(found)):
        return NO_VOID

    def area(wanted: Sequence[int]) -> int:
        return sum(keys[key].area for key, value in values.of_key.items() if value in wanted)

    sets = [{values.of_key.get(key) for key in each.keys.tolist()} for each in facts]
    two_habits = others == [0, 1] and not any(each >= {1, top} for each in sets)
    are_strays = area([value for value in others if value]) < _STRAY_SHARE * area([top])
    is_doubtful = top != VOID or is_spread(others)
    if ({0, top} in sets and (two_habits or are_strays)) or (is_doubtful and not count):
        first = next(keys[key].first for key, value in values.of_key.items() if value == top)
        raise InputError(
            f"the masks hold {others[:20]} and, as in {first}, {top}. If that is a class of its "
            f"own, use --ignore-index -1; if it marks unlabelled pixels, use --ignore-index {top}; "
            "if it is another way to write class 1, save all masks one way, or use --snap-masks"
        )
    return VOID
