"""The values that a graph's tensors take on the user's images, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto

from fcnkit.core.errors import InputError
from fcnkit.core.images.arrays import Floats, Pixels, resize_image
from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.runtime.engines.base import check_finite
from fcnkit.runtime.graph.edit import IMAGE, assemble, tensor_info
from fcnkit.runtime.ort import open_session, translated_errors

MIN_IMAGES = 4  # so that one is held out
MAX_IMAGES = 128
HELD_OUT = 4  # one image in so many is kept for the check
TILE = 512  # a larger image is read in tiles, at its own scale
MAX_TILES = 16  # of one image

# A histogram with one bin for each value of a float's top 16 bits needs no range in advance.
_BIN_VALUES = (np.arange(1 << 16, dtype=np.uint32) << 16 | 1 << 15).view(np.float32)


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


class Histogram:
    """One NCHW tensor's values."""

    def __init__(self) -> None:
        self._counts = np.zeros(1 << 16, np.int64)
        self._sums: Floats | float = 0.0
        self._pixels = 0

    def add(self, values: Floats) -> None:
        self._counts += np.bincount(values.ravel().view(np.uint32) >> 16, minlength=1 << 16)
        self._sums = self._sums + values.sum(axis=(0, 2, 3), dtype=np.float64)
        self._pixels += values[:, 0].size

    @property
    def channel_means(self) -> Floats:
        return np.asarray(self._sums) / self._pixels

    def best_range(self, *, symmetric: bool) -> tuple[float, float]:
        """The range, zero included, for which clipping and 8-bit rounding do least harm together.

        It keeps at least half of what was seen: the largest values may be a rare class's.
        """
        seen = self._counts.nonzero()[0]
        values, counts = _BIN_VALUES[seen].astype(np.float64), self._counts[seen]
        low, high = min(values.min(), 0), max(values.max(), 1e-12)
        if symmetric:
            low, high = -max(-low, high), max(-low, high)
        shares = np.linspace(0.5, 1, 21)
        clipping = [counts @ (values - values.clip(low * s, high * s)) ** 2 for s in shares]
        rounding = counts[np.abs(values) > 1e-30].sum() * (shares * (high - low) / 255) ** 2 / 12
        share = shares[np.argmin(clipping + rounding)]
        return low * share, high * share


def observe(
    model: ModelProto, tensors: Sequence[str], batches: Iterable[Pixels]
) -> dict[str, Histogram]:
    outputs = [tensor_info(name, TensorProto.FLOAT, [None] * 4) for name in tensors]
    graph = assemble(model, model.graph.node, outputs=outputs)
    session = open_session(graph.SerializeToString(), "the model")
    observed = {name: Histogram() for name in tensors}
    for images in batches:
        with translated_errors("run the model for calibration"):
            results = session.run(None, {IMAGE: images})
        for name, values in zip(tensors, results, strict=True):
            check_finite(values)
            observed[name].add(values)
    return observed
