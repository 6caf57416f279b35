"""Mask values that can be read in two ways. Each error gives the option for each reading."""

import shlex
from collections.abc import Sequence

from fcnkit.core.errors import InputError
from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import VOID
from fcnkit.data.labels.class_list import ClassList, means_nothing, plain_name

_HIGH = 32  # one value from here up, above small ids, may be void
_SHOWN_NAMES = 12  # in advice; a longer list is better changed in its file


def is_sparse(values: Sequence[int]) -> bool:
    """Like 0, 100, 200, which are renumbered, and unlike 0, 1, 3."""
    return not values or values[-1] >= 2 * len(values)


def refuse_lone_high_value(
    found: list[int], classes: ClassList | None, model: ModelSpec | None
) -> None:
    """As in 0, 1, 2, 254. Where the classes leave no room for it, it is an unknown id instead."""
    if (
        model
        or len(found) < 3
        or is_sparse(found[:-1])
        or (classes and classes.count != len(found))
    ):
        return
    if found[-1] >= max(_HIGH, 2 * len(found)):
        name = f"the class {classes.names[-1]!r}" if classes and classes.names else "a class"
        raise InputError(
            f"the masks hold {found[:-1][:20]} and, far above them, {found[-1]}. If that marks "
            f"unlabelled pixels, use --ignore-index {found[-1]}; if it is {name}, use "
            f"--ignore-index {VOID}"
        )


def refuse_shifted_ids(
    found: list[int], void: int, classes: ClassList, ids: Sequence[int], is_whole: bool
) -> None:
    """A list of names may leave out the background, and its ids may start at 0 or 1."""
    names, count = classes.names or (), classes.count
    if not names or not found or classes.by_name:
        return

    def numbered(first: int, *before: str) -> str:
        values = [0] * len(before) + list(classes.ids or range(first, first + count))
        rows = [f"{value}={name}" for value, name in zip(values, (*before, *names), strict=True)]
        if count > _SHOWN_NAMES or "," in "".join(names):
            return f"give --classes a file with the lines {', '.join(rows[:2])} and so on"
        return f"use --classes {shlex.quote(','.join(rows))}"

    source = f"{classes.file or '--classes'} names {count} classes, and the masks hold {found[:20]}"
    lacks_background = not classes.has_background and not means_nothing(names[0])
    without = f"If 0 is a background that it leaves out, {numbered(1, 'background')}"
    unknown = [value for value in found if value not in ids]
    if classes.ids:
        if unknown == [0] and not classes.has_background:
            raise InputError(f"{source}. {without}; if 0 is unlabelled, use --ignore-index 0")
    elif found[0] == 0 and unknown == [count] and lacks_background:
        raise InputError(
            f"{source}. {without}; if 0 is unlabelled, use --ignore-index 0; if {count} is "
            f"unlabelled, use --ignore-index {count}"
        )
    elif list(ids) == list(range(count)) and not unknown:
        # 0 is rarely absent from a whole data set if it is the background.
        lacks_0 = found[0] == 1 and void != 0 and plain_name(names[0]) == "background"
        lacks_0 = lacks_0 and is_whole and not classes.colours
        if lacks_0 or ((found[0] > 0 or void == 0) and not means_nothing(names[0])):
            raise InputError(
                f"{source}, so {names[0]!r} may have the value 0 or 1. For 0, {numbered(0)}; for "
                f"1, {numbered(1)}"
            )
        may_have_heading = classes.places.get("background") == 1 and not classes.colours
        if found[-1] < count - 1 and may_have_heading and is_whole and classes.file:
            raise InputError(
                f"{source}. If {names[0]!r} is a heading, remove that line; if it is the class "
                f"with the value 0, {numbered(0)}"
            )
        if found[-1] < count - 1 and lacks_background and classes.file:
            raise InputError(f"{source}. {without}; if 0 is {names[0]!r}, {numbered(0)}")
