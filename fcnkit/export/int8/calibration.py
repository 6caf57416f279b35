"""The values that a graph's tensors take on the user's images, in bounded memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper

from fcnkit.core.errors import InputError
from fcnkit.core.images.arrays import Floats, Pixels, resize_image
from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.runtime.engines.base import check_finite
from fcnkit.runtime.graph.edit import IMAGE
from fcnkit.runtime.graph.weights import split_weights
from fcnkit.runtime.ort import open_split, session_options, translated_errors

MIN_IMAGES = 4  # so that one is held out
MAX_IMAGES = 128
HELD_OUT = 4  # one image in so many is kept for the check
TILE = 512  # a larger image is read in tiles, at its own scale
MAX_TILES = 16  # of one image


@dataclass(frozen=True)
class CalibrationImages:
    calibration: list[Path]
    held_out: list[Path]

    @classmethod
    def of(cls, paths: Sequence[Path], source: object) -> "CalibrationImages":
        """Spread evenly over the images. `source` says where they are from, for errors."""
        if len(paths) < MIN_IMAGES:
            raise InputError(
                f"{source} holds {len(paths)} images; INT8 needs at least "
                f"{MIN_IMAGES}, and about a hundred like those that the model will see is best"
            )
        spread = np.linspace(0, len(paths) - 1, min(len(paths), MAX_IMAGES)).round().astype(int)
        held_out = [paths[index] for index in spread[HELD_OUT - 1 :: HELD_OUT]]
        return cls([paths[index] for index in spread if paths[index] not in held_out], held_out)


def read_tiles(paths: Sequence[Path], spec: ModelSpec) -> Iterator[Pixels]:
    """Batches of one, read and resized as the runtime would."""
    for path in paths:
        image = read_image(path, spec)
        if spec.fixed_size:
            yield resize_image(image, Size(*spec.fixed_size), spec.resample)[None]
            continue
        spec.scaling.check(size := Size(*image.shape[:2]))
        image = resize_image(image, spec.scaling.run_size(size), spec.resample)
        rows = np.array_split(image, -(-image.shape[0] // TILE))
        tiles = [tile for row in rows for tile in np.array_split(row, -(-row.shape[1] // TILE), 1)]
        for tile in tiles[:: -(-len(tiles) // MAX_TILES)]:
            yield tile[None]


@dataclass(frozen=True)
class Channels:
    """One tensor's values, by channel."""

    lows: Floats
    highs: Floats
    means: Floats
    count: int  # of each channel's values

    @classmethod
    def of(cls, values: Floats, axis: int) -> "Channels":
        rows = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
        means = rows.mean(axis=1)
        check_finite(means)
        return cls(rows.min(axis=1), rows.max(axis=1), means, rows.shape[1])

    def joined(self, other: "Channels") -> "Channels":
        count = self.count + other.count
        means = self.means + (other.means - self.means) * (other.count / count)
        lows, highs = np.minimum(self.lows, other.lows), np.maximum(self.highs, other.highs)
        return Channels(lows, highs, means, count)

    @property
    def peaks(self) -> Floats:
        return np.maximum(-self.lows, self.highs)

    def divided(self, factors: Floats) -> "Channels":
        return Channels(self.lows / factors, self.highs / factors, self.means / factors, self.count)

    def range(self, *, symmetric: bool) -> tuple[float, float]:
        """Zero, and all that was seen: the largest values may be a rare class's."""
        low, high = min(float(self.lows.min()), 0), max(float(self.highs.max()), 1e-12)
        return (-max(-low, high), max(-low, high)) if symmetric else (low, high)


def observe(
    model: ModelProto, tensors: Mapping[str, int], batches: Iterable[Pixels]
) -> dict[str, Channels]:
    """`tensors` gives the axis of each one's channels."""
    observed: dict[str, Channels] = {}
    if not tensors:
        return observed
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in tensors]
    session = open_split(split_weights(model, outputs), "the model", session_options())
    for images in batches:
        with translated_errors("run the model for calibration"):
            results = session.run(None, {IMAGE: images})
        for (name, axis), values in zip(tensors.items(), results, strict=True):
            found = Channels.of(values, axis)
            observed[name] = observed[name].joined(found) if name in observed else found
    return observed
