"""The options that describe data, and the `check` command."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from fcnkit.cli import options
from fcnkit.cli.printing import print_json
from fcnkit.data.options import DataOptions
from fcnkit.report.tables import table

MAX_FAULTS_SHOWN = 50


def _data_options(
    folder: Annotated[
        Path | None, Argument(metavar="DATA", help="A labelling tool's export.")
    ] = None,
    *,
    images: Annotated[Path | None, Option(help="The images' folder, if it is not found.")] = None,
    masks: Annotated[Path | None, Option(help="The masks' folder, or a COCO JSON file.")] = None,
    classes: options.Classes = None,
    ignore_index: Annotated[
        int | None, Option(help="The mask value of unlabelled pixels; -1 for none.  [default: 255]")
    ] = None,
    exif: Annotated[
        str | None, Option(help="Whether masks fit EXIF-turned images upright, or as stored.")
    ] = None,
    snap_masks: Annotated[
        bool,
        Option("--snap-masks", help="Take JPEG or smoothed masks to the nearest class colour."),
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
    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    with_data.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    with_data.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_data


@takes_data
def check(
    data: DataOptions,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The contact sheet.  [default: DATA.sheet.jpg, here]"),
    ] = None,
    stride: Annotated[int, Option(min=1, help="The model's: 8 for fcn8s, 16 or 32.")] = 8,
    json: options.Json = False,
) -> None:
    """Show what a data set holds, and all that is wrong or doubtful in it.

    Example: fcnkit check my-export
    """
    from fcnkit.workflows.check import check_data

    name = data.folder.resolve().name if data.folder else "data"
    found = check_data(data, output or Path(f"{name}.sheet.jpg"), stride)
    if json:
        print_json(found)
        raise Exit(0 if found.passed else 1)
    print(found.found)
    if found.classes:
        head = [f"{split} {kind}" for split in found.images for kind in ("images", "pixels")]
        rows = [
            [name, *(f"{count:,}" for each in counts.values() for count in each.values())]
            for name, counts in found.classes.items()
        ]
        print(f"\n{table([['class', *head], *rows])}\n")
    for note in found.notes:
        print(f"note: {note}")
    for fault in found.faults[:MAX_FAULTS_SHOWN]:
        print(f"fault: {fault}")
    if found.sheet:
        print(f"wrote {found.sheet}: see that the colours lie on the right things")
    more = "; --json lists them all" * (len(found.faults) > MAX_FAULTS_SHOWN)
    print("ready to train" if found.passed else f"NOT READY: {len(found.faults)} faults{more}")
    raise Exit(0 if found.passed else 1)
