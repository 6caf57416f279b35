"""`--scale`, `--max-side` and `--input-size`: how a file fits images to its network."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fcnkit.core.errors import CheckFailedError, InputError
from fcnkit.core.files import write_bytes
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.sizes import Size, check_max_side
from fcnkit.core.spec import ModelSpec
from fcnkit.measure.verification import Case, mosaics
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.graph.camera import with_camera_ends
from fcnkit.runtime.graph.edit import IMAGE
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.ort import open_session, translated_errors
from fcnkit.runtime.segmenter import Segmenter

AGREEMENT = 0.995  # of a camera's graph with Segmenter
MAX_RUN_PIXELS = 1 << 23  # 2160x3840; the graph holds all its tiles in memory at once
CLASS_LIST_SUFFIX = ".classes.txt"


@dataclass(frozen=True)
class Sizing:
    scale: str | None = None
    max_side: int | None = None
    input_size: Size | None = None

    def __post_init__(self) -> None:
        check_max_side(self.max_side)

    def applied(self, spec: ModelSpec) -> tuple[ModelSpec, list[str]]:
        """The spec that stores it, and what was assumed."""
        spec = replace(spec, scale=self.scale or spec.scale)
        if self.max_side and spec.fixed_size:
            raise InputError(f"this model runs only at {Size(*spec.fixed_size)}; drop --max-side")
        if self.max_side and not spec.scale:  # it settles how large images run, so none is refused
            spec = replace(spec, source_sides=None, trained_side=None)
        spec = replace(spec, max_side=self.max_side or spec.max_side)
        usual, notes = spec.scaling.usual_side, []
        if self.max_side and spec.scale == "pixel" and usual:
            notes.append(
                f"with --scale pixel, --max-side is a ratio: every image runs at "
                f"{min(self.max_side / usual, 1):.0%} of its size; for a limit, give --scale frame"
            )
        if not (given := self.input_size or spec.input_size):
            return spec, notes
        frame = Size(*given)
        spec, assumed = scaled_for(frame, replace(spec, input_size=frame))
        if math.prod(run_size := spec.scaling.run_size(frame)) > MAX_RUN_PIXELS:
            raise InputError(
                f"a frame of {frame} would run at {run_size}, and a file for one camera runs "
                f"{MAX_RUN_PIXELS:,} pixels at most; give --max-side, or drop --input-size"
            )
        return spec, notes + assumed


def scaled_for(frame: Size, spec: ModelSpec) -> tuple[ModelSpec, list[str]]:
    """A spec that runs a camera's frames, and what was assumed."""
    longest = spec.scaling.longest_side
    if spec.scale or spec.fixed_size or not longest or max(frame) <= longest:
        return spec, []
    return replace(spec, scale="frame"), [
        f"taken as --scale frame, since {frame} is longer than any training image ({longest}); "
        "give --scale pixel if it shows more ground"
    ]


def check_camera(model: ModelFile) -> str:
    """Run a camera's whole graph as any program would, against our engine. Says how it went."""
    assert model.spec.input_size
    spec, size = model.spec, Size(*model.spec.input_size)
    run_size = spec.scaling.run_size(size)
    frame = resize_image(next(mosaics(model.probes, [Case(1, run_size)]))[0], size)
    with Segmenter(CpuEngine(model)) as segment:
        expected = segment(frame).mask
    graph, _ = with_camera_ends(model.onnx, spec, model.head)
    session = open_session(graph.SerializeToString(), model.name)
    with translated_errors(f"run a frame of {size}"):
        (mask,) = session.run(None, {IMAGE: frame[None]})
    agreement = np.mean(mask == expected)
    if agreement < AGREEMENT:
        raise CheckFailedError(
            f"{model.name} was not written: with its resizing inside, it agrees with Segmenter on "
            f"{agreement:.2%} of pixels, and must on {AGREEMENT:.1%}; export without --input-size"
        )
    return f"a frame of {size} runs at {run_size}; {agreement:.2%} of pixels agree with Segmenter"


def save_class_list(spec: ModelSpec, path: Path) -> None:
    """A line for each class id from 0: red, green, blue, and then the name."""
    names = (" ".join(name.splitlines()) for name in spec.classes)
    lines = (
        f"{red} {green} {blue} {name}\n"
        for (red, green, blue), name in zip(spec.palette, names, strict=True)
    )
    write_bytes(path, "".join(lines).encode(), "class list")
