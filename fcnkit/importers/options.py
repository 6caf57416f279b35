"""What the user states of a model that another program saved: its classes and its preprocessing."""

from dataclasses import dataclass

from fcnkit.core.errors import InputError
from fcnkit.core.spec import IMAGENET, ModelSpec, Normalisation, check_class_count
from fcnkit.core.voc import VOC_CLASSES
from fcnkit.data.labels.class_file import ClassList, numbered_names, parse_classes


@dataclass(frozen=True, kw_only=True)
class Statement:
    builder: str | None = None  # FILE:FUNCTION
    arch: str | None = None
    classes: str | None = None
    mean: str | None = None
    std: str | None = None
    bgr: bool = False

    @property
    def legend(self) -> ClassList | None:
        return None if self.classes is None else parse_classes(self.classes)

    def refuse_for(self, source: object) -> None:
        if self != Statement():
            raise InputError(
                f"{source} is fcnkit's own, and holds its network, classes and normalisation; "
                "drop --from, --arch, --classes, --mean, --std and --bgr"
            )

    def normalisation(self, convention: Normalisation | None = None) -> Normalisation:
        """Numbers are in the network's channel order; any above 1 makes all of them bytes."""
        bgr = self.bgr or bool(convention and convention.channels == "bgr")
        usual = IMAGENET if (self.mean or "").strip().lower() == "imagenet" else convention
        if usual and bgr and usual.channels == "rgb":
            usual = Normalisation(usual.mean[::-1], usual.std[::-1], "bgr")
        mean, std = _numbers("--mean", self.mean), _numbers("--std", self.std)
        if self.std and std is None:
            std = IMAGENET.std[::-1] if bgr else IMAGENET.std
        if not usual and (mean is None or std is None):
            raise InputError(
                "the model does not say how its input is normalised, and a wrong guess would pass "
                "every check and give wrong masks. State what training did: --mean imagenet, or "
                "--mean and --std, such as --mean 0 --std 1 for plain values from 0 to 1"
            )
        if (
            usual
            and usual.std != IMAGENET.std[:: -1 if bgr else 1]
            and (mean is None) != (std is None)
        ):
            raise InputError(
                "this layout has a scale of its own; give both --mean and --std, or neither"
            )
        in_bytes = max((*(mean or ()), *(std or ())), default=0) > 1
        if in_bytes and any(0 < part < 1 for part in (*(mean or ()), *(std or ()))):
            raise InputError(
                f"--mean is {self.mean} and --std {self.std}, which mixes scales; give both for "
                "values from 0 to 1, or both for 0 to 255"
            )
        mean, std = (
            each and tuple(part / (255 if in_bytes else 1) for part in each) for each in (mean, std)
        )
        usual = usual or IMAGENET  # then both are stated
        return Normalisation(mean or usual.mean, std or usual.std, "bgr" if bgr else "rgb")

    def spec(
        self, class_count: int, convention: Normalisation | None = None
    ) -> tuple[ModelSpec, list[str]]:
        """The spec, and what was taken for each part. Only a known layout has a convention."""
        check_class_count(class_count)
        legend, taken = self.legend, self.normalisation(convention)
        if legend and legend.count != class_count:
            raise InputError(
                f"--classes gives {legend.count} classes, and the model has {class_count}; name "
                "them all, the background included"
            )
        names, origin = numbered_names(range(class_count)), "numbered, as --classes names none"
        if legend and legend.names:
            names, origin = legend.names, "from --classes"
        elif convention and class_count == len(VOC_CLASSES):
            names, origin = VOC_CLASSES, "VOC's"
        spec = ModelSpec(names, (legend and legend.colours) or (), *taken)
        how = "as stated" if self.mean or self.std or self.bgr else "this layout's convention"
        mean, std = (", ".join(f"{part:.4g}" for part in each) for each in taken[:2])
        return spec, [
            f"classes ({origin}): {', '.join(names)}",
            f"input ({how}): {taken.channels.upper()} / 255, mean {mean}, std {std}",
        ]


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
