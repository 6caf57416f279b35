"""What the user states of a model that another program saved: its classes and its preprocessing."""

from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from fcnkit.core.errors import InputError
from fcnkit.core.spec import IMAGENET, ModelSpec, Normalisation, check_class_count
from fcnkit.core.voc import VOC_CLASSES
from fcnkit.data.labels.class_file import parse_classes
from fcnkit.data.labels.class_list import ClassList, numbered_names

_IMAGENET_BGR = Normalisation(IMAGENET.mean[::-1], IMAGENET.std[::-1], "bgr")
_UNCHECKED = "the export's, so not checked"


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    builder: str | None = None  # FILE:FUNCTION
    arch: str | None = None
    classes: str | None = None
    mean: str | None = None
    std: str | None = None
    bgr: bool = False
    rgb: bool = False
    resize: str | None = None  # HEIGHTxWIDTH, or "none"
    # The --classes of a data set, which serves a model that names none itself.
    data_classes: str | None = field(default=None, compare=False)
    # For verifying: the export's spec, which gives what neither the file nor the user states.
    fallback: ModelSpec | None = field(default=None, compare=False)

    @property
    def given(self) -> list[str]:
        """The options that were used, as the command line spells them."""
        names = [each.name for each in fields(self) if each.compare and getattr(self, each.name)]
        return ["--from" if name == "builder" else f"--{name}" for name in names]

    @property
    def builder_file(self) -> Path:
        """It stands for the source, where the builder loads its own weights."""
        place = (self.builder or "").rpartition(":")[0] or "model"
        return Path(place if place.endswith(".py") else f"{place}.py")

    @property
    def class_count(self) -> int | None:
        if self.classes is not None:
            return parse_classes(self.classes).count
        if self.fallback:
            return len(self.fallback.classes)
        return self._data_list.count if self._data_list else None

    @property
    def _data_list(self) -> ClassList | None:
        with suppress(InputError):  # reading the data reports it, or finds it in its own folder
            return parse_classes(self.data_classes) if self.data_classes else None
        return None

    @property
    def states_input(self) -> bool:
        return bool(self.mean or self.std or self.bgr or self.rgb)

    def renamed(self, spec: ModelSpec, source: object) -> ModelSpec:
        """The spec of one of fcnkit's own models, of which only the classes' names may change."""
        if replace(self, classes=None) != ImportOptions():
            raise InputError(
                f"{source} is fcnkit's own, and holds its network and normalisation; "
                f"drop {', '.join(replace(self, classes=None).given)}"
            )
        if self.classes is None:
            return spec
        stated = parse_classes(self.classes)
        if stated.count != len(spec.classes):
            raise InputError(
                f"--classes gives {stated.count} classes, and {source} has {len(spec.classes)}; "
                f"name them all, in the order of {', '.join(spec.classes)[:200]}"
            )
        return replace(
            spec, classes=stated.names or spec.classes, palette=stated.colours or spec.palette
        )

    def normalisation(self, convention: Normalisation | None = None) -> Normalisation:
        """Numbers are in the network's channel order; any above 1 makes all of them bytes."""
        if self.fallback and not convention and not self.states_input:
            spec = self.fallback
            return Normalisation(tuple(spec.mean), tuple(spec.std), spec.channels)
        if self.bgr and self.rgb:
            raise InputError("--bgr and --rgb are both given; drop one")
        bgr = self.bgr or bool(not self.rgb and convention and convention.channels == "bgr")
        imagenet = _IMAGENET_BGR if bgr else IMAGENET
        says_imagenet = (self.mean or "").strip().lower() == "imagenet"
        default = imagenet if says_imagenet or convention == IMAGENET else convention
        mean, std = _numbers("--mean", self.mean), _numbers("--std", self.std)
        if self.std and std is None:
            std = imagenet.std
        if not default and not (mean and std):
            raise InputError(
                "the model does not say how its input is normalised, and a wrong guess would pass "
                "every check and give wrong masks. State what training did: --mean imagenet, or "
                "--mean and --std, such as --mean 0 --std 1 for plain values from 0 to 1"
            )
        if default and default != imagenet and bool(mean) != bool(std):
            raise InputError(
                "this model has a scale of its own; give both --mean and --std, or neither"
            )
        numbers = (mean or ()) + (std or ())
        if max(numbers, default=0) > 1:
            if any(0 < number < 1 for number in numbers):
                raise InputError(
                    f"--mean is {self.mean} and --std {self.std}, which mixes scales; give both "
                    "for values from 0 to 1, or both for 0 to 255"
                )
            mean, std = (each and tuple(part / 255 for part in each) for each in (mean, std))
        default = default or imagenet  # then both are stated
        return Normalisation(mean or default.mean, std or default.std, imagenet.channels)

    def spec(
        self,
        class_count: int,
        convention: Normalisation | None = None,
        names: tuple[str, ...] | None = None,
        file: str = "",
    ) -> tuple[ModelSpec, list[str]]:
        """The spec, and a note on where each part came from.

        Known layouts have a `convention`, or it was read from a `file`. `names` are the classes
        that the model itself suggests.
        """
        check_class_count(class_count)
        stated = None if self.classes is None else parse_classes(self.classes)
        mean, std, channels = self.normalisation(convention)
        if stated and stated.count != class_count:
            raise InputError(
                f"--classes gives {stated.count} classes, and the model has {class_count}; name "
                "them all, the background included"
            )
        spec = ModelSpec(numbered_names(range(class_count)))
        names_from = "numbered, as --classes names none"
        if self.fallback and len(self.fallback.classes) == class_count:
            spec, names_from = self.fallback, _UNCHECKED
        elif names:
            spec, names_from = (
                ModelSpec(names),
                "VOC's" if names == VOC_CLASSES else "from the file",
            )
        elif (data := self._data_list) and data.names and data.count == class_count:
            spec, names_from = ModelSpec(data.names), "from --classes"
        if stated and stated.names:
            spec, names_from = replace(spec, classes=stated.names), "from --classes"
        palette = (stated and stated.colours) or spec.palette
        input_from = _UNCHECKED
        if convention:
            input_from = f"from {file}" if file else "this layout's convention"
        if self.states_input:
            input_from = "as stated"
        scaling = f"{channels.upper()} / 255, mean {_shown(mean)}, std {_shown(std)}"
        return replace(spec, palette=palette, mean=mean, std=std, channels=channels), [
            f"classes ({names_from}): {', '.join(spec.classes)}",
            f"input ({input_from}): {scaling}",
        ]


NOTHING_STATED = ImportOptions()


def _shown(numbers: tuple[float, ...]) -> str:
    return ", ".join(f"{number:.4g}" for number in numbers)


def _numbers(option: str, text: str | None) -> tuple[float, ...] | None:
    if text is None or text.strip().lower() == "imagenet":
        return None
    try:
        numbers = tuple(map(float, text.strip("[]() ").replace(",", " ").split()))
    except ValueError:
        numbers = ()
    if len(numbers) not in (1, 3):
        raise InputError(f"{option} is {text!r}; give imagenet, one number, or three with commas")
    return numbers * (3 // len(numbers))
