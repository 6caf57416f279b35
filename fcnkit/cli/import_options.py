"""The options of every command that takes another program's model."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from typer import Option

from fcnkit.cli import options

if TYPE_CHECKING:
    from fcnkit.importers.options import ImportOptions

Stated: TypeAlias = "ImportOptions"  # as text: importing it would slow --help


def _import_options(
    builder: Annotated[
        str | None, Option("--from", help="FILE:FUNCTION that builds another program's network.")
    ] = None,
    arch: Annotated[
        str | None, Option(help="fcn8s or fcn8s-at-once, where the weights cannot tell.")
    ] = None,
    classes: options.Classes = None,
    mean: Annotated[
        str | None, Option(help="Of another program's model: imagenet, or 1 or 3 numbers.")
    ] = None,
    std: Annotated[str | None, Option(help="Goes with --mean.")] = None,
    bgr: Annotated[bool, Option("--bgr", help="Another program's model takes BGR.")] = False,
    rgb: Annotated[
        bool, Option("--rgb", help="It takes RGB, though its configuration says BGR.")
    ] = False,
    resize: Annotated[
        str | None,
        Option(
            help="HEIGHTxWIDTH that another program's model has every image stretched to, or none."
            "  [default: as its configuration says]"
        ),
    ] = None,
) -> None: ...


def takes_import(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the shared options in place of the command's `stated` parameter.

    It goes above `takes_data`, whose --classes then describes the data first.
    """
    shared, own = (inspect.signature(each).parameters for each in (_import_options, command))

    @functools.wraps(command)
    def with_options(**given: Any) -> None:
        from fcnkit.importers.options import ImportOptions

        stated = {name: given.pop(name) for name in shared if name not in own}
        command(stated=ImportOptions(**stated, data_classes=given.get("classes")), **given)

    parameters = [each for name, each in (own | shared).items() if name != "stated"]
    return options.with_parameters(with_options, parameters)
