"""Arguments and options that mean the same in every command."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    Path,
    Argument(
        metavar="MODEL",
        help="An .onnx, a built .engine, a .pt, a save_pretrained folder or a name on the hub.",
    ),
]
Checkpoint = Annotated[Path, Argument(metavar="CHECKPOINT", help="A .pt from `fcnkit train`.")]
Engine = Annotated[str, Option(help="trt, cuda, openvino, mnn, cpu, or auto for the fastest.")]
Device = Annotated[int, Option(min=0, help="The GPU's number.")]
Threads = Annotated[int | None, Option(help="For a CPU engine.  [default: the usable cores]")]
Precision = Annotated[str | None, Option(help="fp32, fp16 or bf16.  [default: the model's own]")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]
Classes = Annotated[str | None, Option(help="A count, names with commas, or a class file.")]
Bands = Annotated[
    str | None,
    Option(help="Three bands of each TIFF, from 1, such as 4,3,2.  [default: the model's]"),
]
Unlabelled = Annotated[
    Path | None, Option(help="A folder of images, or a video, with no masks, to learn from too.")
]
Scale = Annotated[
    str | None,
    Option(
        help="frame: every image shows the same kind of view, so it runs at the training "
        "resolution. pixel: a pixel keeps its size, so large images are tiled."
    ),
]
MaxSide = Annotated[
    int | None, Option(help="Shrink larger images to this; masks keep the image's size.")
]
Tile = Annotated[
    int | None, Option(help="Cut larger images into tiles of this side.  [default: as needed]")
]


def with_parameters(
    command: Callable[..., None], parameters: Sequence[inspect.Parameter]
) -> Callable[..., None]:
    """A function of `**given`, with these as the parameters that Typer sees."""
    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command
