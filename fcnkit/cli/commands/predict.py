from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fcnkit.cli import options
from fcnkit.cli.import_options import Stated, takes_import
from fcnkit.cli.printing import print_failures, print_json


@takes_import
def command(
    model: options.Model,
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...", help="Images, folders, videos, a camera's number or a stream URL."
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The folder for the results.")],
    engine: options.Engine = "auto",
    format: Annotated[
        str | None,
        Option(
            help="png: masks, also of a video's frames. cvat, labelme or coco: polygons to correct "
            "in that tool. geojson: a GeoTIFF's regions.  [default: masks of images]"
        ),
    ] = None,
    min_area: Annotated[
        int, Option(min=0, help="Merge regions with fewer pixels into their largest neighbour.")
    ] = 0,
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
    *,
    stated: Stated,
) -> None:
    """Write each image's mask or pre-labels, and each video's overlay and regions.

    A mask is a palette PNG of class ids; that of a GeoTIFF is a GeoTIFF.

    Example: fcnkit predict fcn8s.onnx photos -o masks --overlay
    """
    from fcnkit.core.spec import parse_bands
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.workflows.predict.run import predict

    settings = EngineOptions(precision=precision, device=device, threads=threads)
    done = predict(
        model,
        inputs,
        output,
        engine,
        settings,
        format=format,
        overlay=overlay,
        min_area=min_area,
        uncertainty=json,
        max_side=max_side,
        tile=tile,
        bands=parse_bands(bands),
        seconds=seconds,
        stated=stated,
    )
    print_failures(done.failed)
    if json:
        print_json(done)
    else:
        total = len(done.results) + len(done.failed)
        print(
            f"segmented {len(done.results)} of {total} on {done.engine}; the results are in "
            f"{output}"
        )
    raise Exit(1 if done.failed else 0)
