from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fcnkit.cli import options
from fcnkit.cli.printing import print_failures, print_json


def command(
    images: Annotated[
        list[Path], Argument(metavar="IMAGES...", help="Folders, images or video files.")
    ],
    model: Annotated[
        Path | None, Option(help="Your model so far: prefer the images that it is unsure of.")
    ] = None,
    count: Annotated[int, Option("--count", "-n", help="How many to choose.")] = 20,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the copies.")] = Path(
        "to-label"
    ),
    labelled: Annotated[
        list[Path] | None,
        Option(help="A folder that is labelled already: choose other scenes. May be repeated."),
    ] = None,
    seed: Annotated[int, Option(min=0, help="Another seed gives another, similar choice.")] = 0,
    weights: Annotated[
        Path | None, Option(help="DINOv2-S's model.safetensors.  [default: download it]")
    ] = None,
    engine: options.Engine = "auto",
    max_side: options.MaxSide = None,
    tile: options.Tile = None,
    bands: options.Bands = None,
    device: options.Device = 0,
    json: options.Json = False,
) -> None:
    """Choose the images, or a video's frames, most worth labelling, and copy them to a folder.

    Example: fcnkit suggest photos -n 20 -o to-label
    """
    from fcnkit.core.spec import parse_bands
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.workflows.suggest.run import suggest

    done = suggest(
        images,
        output,
        count,
        model=model,
        labelled=labelled or (),
        engine=engine,
        options=EngineOptions(device=device),
        max_side=max_side,
        tile=tile,
        bands=parse_bands(bands),
        weights=weights,
        seed=seed,
    )
    print_failures(done.failed)
    if json:
        print_json(done)
    else:
        for result in done.results:
            print(result["output"])
        print(f"chose {len(done.results)} of {done.considered}, best first")
    raise Exit(1 if done.failed else 0)
