import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fcnkit.cli import options
from fcnkit.cli.printing import print_json


def command(
    model: options.Model,
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...", help="Images, folders, videos, a camera's number or a stream URL."
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the masks.")],
    engine: options.Engine = "auto",
    overlay: Annotated[
        bool, Option("--overlay", help="Also write NAME.overlay.jpg, with a legend.")
    ] = False,
    max_side: options.MaxSide = None,
    tile: options.Tile = None,
    seconds: Annotated[
        float | None, Option(min=0, help="Of each video.  [default: to its end, or Ctrl-C]")
    ] = None,
    bands: options.Bands = None,
    precision: options.Precision = None,
    device: options.Device = 0,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Write each image's mask, as a palette PNG of class ids, and each video's overlay.

    Example: fcnkit predict fcn8s.onnx photos -o masks --overlay
    """
    from fcnkit.core.spec import parse_bands
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.workflows.predict import predict

    settings = EngineOptions(precision=precision, device=device, threads=threads)
    done = predict(
        model,
        inputs,
        output,
        engine,
        settings,
        overlay=overlay,
        max_side=max_side,
        tile=tile,
        bands=parse_bands(bands),
        seconds=seconds,
    )
    for failure in done.failed:
        print(f"error: {failure['error']}", file=sys.stderr)
    if json:
        print_json(done)
    else:
        total = len(done.results) + len(done.failed)
        print(
            f"segmented {len(done.results)} of {total} on {done.engine}; the results are in "
            f"{output}"
        )
    raise Exit(1 if done.failed else 0)
