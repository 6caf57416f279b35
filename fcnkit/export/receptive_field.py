"""The effective receptive field, which sets the margin of a tile."""

import numpy as np
from onnx import ModelProto

from fcnkit.core.images.arrays import normalise
from fcnkit.core.sizes import GRID, Size, round_up
from fcnkit.core.spec import ModelSpec
from fcnkit.measure.verification import Case, mosaics
from fcnkit.runtime.graph.edit import IMAGE
from fcnkit.runtime.graph.weights import split_weights
from fcnkit.runtime.ort import open_split, session_options, translated_errors
from fcnkit.runtime.probes import Probes

STRIP = Size(1024, 96)
CHANGED = 128  # rows
NEGLIGIBLE = 3e-3  # of the largest score; an effect that a tile may miss
NOTHING = 1e-6  # likewise; mere rounding


def measure_margin(plain: ModelProto, spec: ModelSpec, probes: Probes) -> int | None:
    """Change one end of a strip, each way round. None if the far end feels it: global pooling."""
    session, radius = open_split(split_weights(plain), "the model", session_options()), 0
    (strip,) = mosaics(probes, [Case(1, STRIP)])
    changed = strip.copy()
    changed[:, :CHANGED] = 255 - strip[:, :CHANGED]
    for axes in ((0, 1, 2, 3), (0, 2, 1, 3)):
        with translated_errors("run the model on a long strip"):
            before, after = (
                session.run(None, {IMAGE: normalise(each.transpose(axes), spec)})[0]
                for each in (strip, changed)
            )
        across = 3 if axes[1] == 1 else 2
        effect = np.abs(after - before).max(axis=(0, 1, across)) / max(np.abs(before).max(), 1e-30)
        if not effect[-GRID:].max() <= NOTHING:
            return None
        radius = max(radius, np.flatnonzero(effect > NEGLIGIBLE).max(initial=0) + 1 - CHANGED)
    return round_up(max(int(radius), GRID))
