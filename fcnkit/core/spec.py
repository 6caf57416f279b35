"""ModelSpec: all that the runtime must know about a model besides its weights."""

import json
import math
import operator
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from fcnkit.core.colours import default_palette
from fcnkit.core.errors import InputError, ModelError, check_choice
from fcnkit.core.scaling import SCALES, Scaling
from fcnkit.core.sizes import GRID, Size, check_max_side
from fcnkit.core.voc import VOID, Colour

SPEC_FORMAT = 2  # only a spec that release 0.1 would misread has it; see `to_dict`
MAX_CLASSES = 255
PRECISIONS = ("fp32", "fp16", "int8")  # of a file
RUN_PRECISIONS = ("fp32", "fp16", "bf16", "int8")  # of a running engine's spec
CHANNEL_ORDERS = ("rgb", "bgr")
# Pillow's two, which antialias, and OpenCV's INTER_LINEAR, which does not.
RESAMPLING_FILTERS = ("bilinear", "bicubic", "linear")
EXTRAS = ("confidence", "logits")
INT8_TARGETS = ("cpu", "trt")
# A stored spec may lack the other fields, for which the defaults are safe.
_REQUIRED = ("classes", "mean", "std", "max_side", "precision", "raw")
_BACKGROUND = re.compile("background|bg|bkg")
_NOTHING = re.compile("unlabell?ed|void|none")  # a background only as the first class

Bands = tuple[int, ...]  # three, counted from 1


class Normalisation(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: str


IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "rgb")


@dataclass(frozen=True)
class ModelSpec:
    """Stored in the `.pt`, and as JSON in the `.onnx`. docs/formats.md describes each field."""

    classes: Sequence[str]
    palette: Sequence[Colour] = ()
    mean: Sequence[float] = IMAGENET.mean
    std: Sequence[float] = IMAGENET.std
    channels: str = "rgb"
    size_multiple: int = GRID
    max_side: int | None = None
    precision: str = "fp32"
    target: str | None = None
    raw: bool = False
    weights_sha256: str | None = None
    head_input: str | None = None
    label_ids: Sequence[int] | None = None
    ignore_index: int = VOID
    value_range: tuple[int, int] | None = None
    held_out: Sequence[str] = ()
    trained_side: int | None = None
    margin: int | None = None
    fixed_size: tuple[int, int] | None = None
    fixed_batch: bool = False
    extra: str | None = None
    bands: Bands | None = None
    dimmest_peak: int | None = None
    scale: str | None = None
    source_sides: tuple[int, int] | None = None
    data_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    tile: int | None = None
    engine: str | None = None
    run_precision: str | None = None
    resample: str | None = None
    input_size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        check_class_names(self.classes)
        count = len(self.classes)
        palette = tuple(tuple(colour) for colour in self.palette) or default_palette(self.classes)
        if len(palette) != count or not all(_is_colour(colour) for colour in palette):
            raise InputError(f"the palette must hold {count} colours of three integers, 0 to 255")
        mean, std = tuple(map(float, self.mean)), tuple(map(float, self.std))
        if len(mean) != 3 or len(std) != 3 or not math.isfinite(sum(mean + std)) or min(std) <= 0:
            raise InputError(f"mean is {mean} and std {std}; each needs 3 numbers, std above 0")
        if self.size_multiple != GRID:
            raise InputError(f"size_multiple is {self.size_multiple!r}; it must be {GRID}")
        if not isinstance(self.raw, bool) or not isinstance(self.head_input, str | None):
            raise InputError("raw must be true or false, and head_input a tensor's name")
        check_choice("channels", self.channels, CHANNEL_ORDERS)
        check_choice("the precision", self.precision, RUN_PRECISIONS)
        if not all(isinstance(name, str | None) for name in (self.engine, self.run_precision)):
            raise InputError("engine and run_precision must be names")
        if self.precision == "int8":
            check_choice("the target", self.target, INT8_TARGETS)
        check_max_side(self.max_side)
        if self.label_ids is not None:
            object.__setattr__(self, "label_ids", tuple(map(operator.index, self.label_ids)))
            if not count == len(self.label_ids) == len(set(self.label_ids)):
                raise InputError(f"label_ids must hold {count} different mask values")
        operator.index(self.ignore_index)
        for name, step in (("trained_side", 1), ("margin", GRID), ("tile", GRID)):
            length = getattr(self, name)
            if length is not None and (operator.index(length) < 0 or length % step):
                raise InputError(f"{name} is {length}; it must be a multiple of {step}, from 0")
        if self.fixed_size is not None:
            object.__setattr__(self, "fixed_size", tuple(Size.of(self.fixed_size)))
        if self.input_size is not None:
            object.__setattr__(self, "input_size", tuple(Size.of(self.input_size)))
            if self.raw or self.extra:
                raise InputError("this model gives more than a mask, so it takes no --input-size")
        if self.resample is not None:
            check_choice("resample", self.resample, RESAMPLING_FILTERS)
        if self.source_sides is not None:
            usual, longest = map(operator.index, self.source_sides)
            if not 0 < usual <= longest:
                raise InputError(f"source_sides is {usual}, {longest}; it must rise, from 1")
            object.__setattr__(self, "source_sides", (usual, longest))
        self._check_scale()
        if self.extra is not None:
            check_choice("--with", self.extra, EXTRAS)
        if self.value_range is not None:
            low, high = map(operator.index, self.value_range)
            if not 0 <= low < high <= 65535:
                raise InputError(f"value_range is {low} to {high}; it must rise, within 16 bits")
            object.__setattr__(self, "value_range", (low, high))
        operator.index(self.dimmest_peak or 0)
        object.__setattr__(self, "bands", parse_bands(self.bands))
        object.__setattr__(self, "held_out", tuple(map(str, self.held_out)))
        object.__setattr__(self, "data_options", json.loads(json.dumps(dict(self.data_options))))
        frozen = {"classes": tuple(self.classes), "palette": palette, "mean": mean, "std": std}
        for name, value in frozen.items():
            object.__setattr__(self, name, value)

    def _check_scale(self) -> None:
        if self.scale is None:
            return
        check_choice("--scale", self.scale, SCALES)
        if self.fixed_size:
            raise InputError("this model has one fixed size for every image; drop --scale")
        if self.scale == "frame" and not self.scaling.usual_side:
            raise InputError(
                "--scale frame runs a model at its training resolution, which this file does not "
                "hold; drop it, and give --max-side (max_side= in Python) when you run the model"
            )
        if self.scale == "pixel" and self.max_side and not self.scaling.longest_side:
            raise InputError(
                f"this model shrinks images to {self.max_side}, and does not hold by what ratio "
                "that shrank its training images; train it again with --scale pixel"
            )

    @property
    def scaling(self) -> Scaling:
        trained = self.trained_side or None
        # Without source_sides, a max_side that training kept to means photos of unknown size.
        was_shrunk = trained and self.max_side and self.max_side >= trained
        usual, longest = self.source_sides or (trained, None if was_shrunk else trained)
        return Scaling(
            self.scale, self.max_side, self.fixed_size, usual, longest, trained, self.tile
        )

    @property
    def padding(self) -> Colour:
        """The RGB colour that fills an image up to the grid: the mean, as in training."""
        mean = self.mean[::-1] if self.channels == "bgr" else self.mean
        red, green, blue = (min(max(round(255 * part), 0), 255) for part in mean)
        return red, green, blue

    @property
    def background(self) -> int | None:
        """The class that is no object, by its name. In a street scene, every class is something."""
        names = [name.strip("_ ").casefold() for name in self.classes]
        named = (label for label, name in enumerate(names) if _BACKGROUND.fullmatch(name))
        return next(named, 0 if _NOTHING.fullmatch(names[0]) else None)

    @property
    def foreground(self) -> list[int]:
        """Every class but the background."""
        background = self.background
        return [label for label in range(len(self.classes)) if label != background]

    @property
    def extra_planes(self) -> int:
        """Of the float output beside the mask."""
        return {None: 0, "confidence": 1, "logits": len(self.classes)}[self.extra]

    def to_dict(self) -> dict[str, Any]:
        is_new = self.scale or self.bands or self.tile or self.resample or self.input_size
        return {"format": SPEC_FORMAT if is_new else 1, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: Any, source: object) -> "ModelSpec":
        """Read a stored spec, ignoring unknown keys. `source` names the file in errors."""
        check_format(stored, SPEC_FORMAT, source)
        try:
            known = {each.name for each in fields(cls)}
            check_choice("the precision", stored["precision"], PRECISIONS)
            return cls(**{name: stored[name] for name in known & {*stored, *_REQUIRED}})
        except (InputError, KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"no {error}" if isinstance(error, KeyError) else error
            raise ModelError(f"{source} has a damaged spec ({cause}); export it again") from error


def parse_bands(bands: str | Sequence[int] | None) -> Bands | None:
    if bands is None:
        return None
    with suppress(TypeError, ValueError):
        parts = map(int, bands.split(",")) if isinstance(bands, str) else map(operator.index, bands)
        if len(numbers := tuple(parts)) == 3 and min(numbers) >= 1:
            return numbers
    raise InputError(f"the bands are {bands!r}; give three numbers, counted from 1, such as 4,3,2")


def check_class_names(names: Sequence[str]) -> None:
    if isinstance(names, str) or not all(isinstance(name, str) and name for name in names):
        raise InputError(f"the classes are {names!r}; give a list of names, none of them empty")
    check_class_count(len(names))
    if len(set(names)) != len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"the class name {repeated!r} occurs twice; give each class its own")


def check_class_count(count: int) -> None:
    if not 2 <= count <= MAX_CLASSES:
        raise InputError(
            f"the class count is {count}; it must be 2 to {MAX_CLASSES}, background included"
        )


def check_format(stored: Any, newest: int, source: object) -> None:
    """Refuse a record with no format number, or with one from a later release."""
    number = stored.get("format") if isinstance(stored, dict) else None
    if not isinstance(number, int) or number < 1:
        raise ModelError(f"{source} has no fcnkit format number; use a file that fcnkit wrote")
    if number > newest:
        raise ModelError(
            f"{source} has format {number}, and this release reads up to {newest}; upgrade fcnkit"
        )


def _is_colour(colour: Sequence[object]) -> bool:
    return len(colour) == 3 and all(isinstance(part, int) and 0 <= part <= 255 for part in colour)
