"""The options of every command that reads a data set."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fcnkit.cli import options
from fcnkit.data.options import DataOptions


def _data_options(
    folder: Annotated[
        Path | None, Argument(metavar="DATA", help="A labelling tool's export: a folder or a .zip.")
    ] = None,
    *,
    images: Annotated[
        str | None, Option(help="The images: a folder, or a pattern such as 'sat/{id}_sat.jpg'.")
    ] = None,
    masks: Annotated[
        str | None,
        Option(
            help="The masks: a folder, a file of annotations, or a pattern such as "
            "'masks/{class}/{id}.png'."
        ),
    ] = None,
    classes: options.Classes = None,
    ignore_index: Annotated[
        int | None, Option(help="The mask value of unlabelled pixels; -1 for none.  [default: 255]")
    ] = None,
    exif: Annotated[
        str | None, Option(help="Whether masks fit EXIF-turned images upright, or as stored.")
    ] = None,
    bands: options.Bands = None,
    snap_masks: Annotated[
        bool,
        Option("--snap-masks", help="Take JPEG or smoothed masks to the nearest class."),
    ] = False,
    resize_masks: Annotated[
        bool, Option("--resize-masks", help="Bring masks of another size to their images'.")
    ] = False,
) -> None: ...


def takes_data(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the shared options in place of the command's `data` parameter."""
    shared, own = (inspect.signature(each).parameters for each in (_data_options, command))

    @functools.wraps(command)
    def with_data(**given: Any) -> None:
        data = DataOptions(**{name: given.pop(name) for name in shared})
        command(data=data, **given)

    parameters = [each for name, each in (own | shared).items() if name != "data"]
    return options.with_parameters(with_data, parameters)
