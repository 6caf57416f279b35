"""What is stated of a data set's classes: their names, and perhaps their values and colours."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from fcnkit.core.errors import InputError
from fcnkit.core.spec import check_class_names
from fcnkit.core.voc import VOC_COLOURS, VOID, Colour

BLACK = (0, 0, 0)
_BACKGROUND = re.compile("background|bg|bkg")
_IGNORE = re.compile("ignored?(label|index|regions?)?|dontcare")
_VOID = re.compile("void|unlabell?ed|nodata")
_NOTHING = re.compile("background|^bk?g$|void|ignore|unlabel|unknown|^non|^no[ _-]|other|clutter")


@dataclass(frozen=True)
class ClassList:
    count: int
    names: tuple[str, ...] | None = None
    ids: tuple[int, ...] | None = None  # each class's mask value, if that is stated
    colours: tuple[Colour, ...] | None = None
    void_ids: tuple[int, ...] = ()
    void_colours: tuple[Colour, ...] = ()
    by_name: bool = False  # the annotations name their classes, and the ids are ours
    file: str | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls, names: Sequence[str], ids: Sequence[int] = (), colours: Sequence[Colour] = ()
    ) -> "ClassList":
        check_class_names(names)
        for kind, values in (("value", ids), ("colour", colours)):
            if len(set(values)) < len(values):
                shared = next(value for value in values if values.count(value) > 1)
                raise InputError(f"two classes have the {kind} {shared}; give each its own")
        if any(not 0 <= part <= 255 for colour in colours for part in colour):
            raise InputError("a colour has a part outside 0 to 255")
        return cls(len(names), tuple(names), tuple(ids) or None, tuple(colours) or None)

    @classmethod
    def of_labels(
        cls, labels: Iterable[str], colours: Mapping[str, Colour] | None = None
    ) -> "ClassList":
        """The names that annotations give, after the background."""
        names = {"background": "background"}
        for label in labels:
            if not _IGNORE.fullmatch(plain_name(label)):
                names.setdefault(plain_name(label), label.strip())
        known = {"background": BLACK, **(colours or {})}
        palette = [known[name] for name in names.values() if name in known]
        is_whole = len(set(palette)) == len(names)
        classes = cls.of(list(names.values()), range(len(names)), palette if is_whole else ())
        return replace(classes, by_name=True)

    @property
    def values(self) -> Sequence[int]:
        return self.ids or range(self.count)

    @cached_property
    def places(self) -> dict[str, int]:
        """Of each plain name."""
        return {plain_name(name): place for place, name in enumerate(self.names or ())}

    def value_of(self, label: str) -> int:
        """For a list made by `of_labels`."""
        return self.places.get(plain_name(label), VOID)

    @property
    def has_background(self) -> bool:
        return any(map(_BACKGROUND.fullmatch, self.places))

    def with_background(self) -> "ClassList":
        """For a list that leaves it out."""
        return replace(
            self,
            count=self.count + 1,
            names=("background", *(self.names or ())),
            ids=self.ids and (0, *self.ids),
            colours=self.colours and (BLACK, *self.colours),
            void_ids=tuple(value + (not self.ids) for value in self.void_ids),
        )

    def without_void(self) -> "ClassList":
        """The lines that name void are no classes.

        At 0 or black, `void` and `unlabelled` are all that was not drawn, which is a class.
        """
        names, colours = self.names or (), self.colours or ()
        void = [
            place
            for place, (name, value) in enumerate(zip(names, self.values, strict=False))
            if _IGNORE.fullmatch(plain_name(name))
            or colours[place : place + 1] == (VOC_COLOURS[VOID],)
            or (
                _VOID.fullmatch(plain_name(name))
                and (colours[place] != BLACK if colours else value)
            )
        ]
        kept = [place for place in range(len(names)) if place not in void]
        if not void or len(kept) < 2:
            return self
        ids = tuple(self.values[place] for place in kept)
        return replace(
            self,
            count=len(kept),
            names=tuple(names[place] for place in kept),
            ids=ids if self.ids or ids != tuple(range(len(ids))) else None,
            colours=self.colours and tuple(colours[place] for place in kept),
            void_ids=(*self.void_ids, *(self.values[place] for place in void)),
            void_colours=tuple(colours[place] for place in void if colours),
        )

    def agrees_with(self, other: "ClassList") -> bool:
        """Whether two class files give the same names, and nothing two values or colours."""

        def table(classes: ClassList, column: Sequence[object]) -> dict[str, object]:
            rows = classes.places.items()
            return {name: column[place] for name, place in rows if not means_nothing(name)}

        if self.colours and other.colours:
            return table(self, self.colours) == table(other, other.colours)
        return table(self, self.values) == table(other, other.values)

    def overruled_by(self, stated: "ClassList") -> "ClassList":
        """--classes outranks the data's own list, whose values and colours go with their names."""
        if not self.by_name and (stated.ids or stated.colours or not (self.ids or self.colours)):
            return stated if stated.names or stated.count != self.count else self
        if self.by_name and stated.names and not stated.has_background:
            is_renaming = stated.count == self.count and not stated.places.keys() & {*self.places}
            is_first = means_nothing(stated.names[0]) or is_renaming
            stated = stated if is_first else stated.with_background()
        if stated.names and self.places.keys() <= stated.places.keys():
            return self._rearranged(stated)
        if stated.count != self.count and not self.by_name:
            return stated
        moved = [
            name for name, place in stated.places.items() if self.places.get(name, place) != place
        ]
        if stated.count != self.count or moved:
            raise InputError(
                f"--classes does not fit the data's own classes, {self.names!s:.300}; "
                "give all of those in any order, or as many new names in their order"
            )
        return replace(self, names=stated.names or self.names, file=None)

    def _rearranged(self, stated: "ClassList") -> "ClassList":
        """In the stated order. A class that the data lacks takes a value that is free."""
        places = [self.places.get(name) for name in stated.places]
        free = (
            value for value in range(1 << 16) if value not in (*self.values, *self.void_ids, VOID)
        )
        ids = [next(free) if place is None else self.values[place] for place in places]
        colours = [
            BLACK if place is None else self.colours[place] for place in places if self.colours
        ]
        if len(set(colours)) < len(colours) or (self.by_name and stated.colours):
            colours = list(stated.colours or ())
        merged = ClassList.of(stated.names or (), ids if self.ids else (), colours)
        return replace(
            merged, void_ids=self.void_ids, void_colours=self.void_colours, by_name=self.by_name
        )


def numbered_names(values: Sequence[int]) -> tuple[str, ...]:
    return tuple(f"class{value}" if value else "background" for value in values)


def plain_name(name: str) -> str:
    """The same for `potted plant` and `PottedPlant`, or `_background_` and `Background`."""
    return re.sub(r"(?<=[^\W\d_])[-_ /']+(?=\w)", "", name.strip("_ ").casefold())


def means_nothing(name: str) -> bool:
    """Whether a class with this name may be all that is no object."""
    return bool(_NOTHING.search(name.lower().strip("_")))
