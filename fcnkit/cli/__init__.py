"""The command line: parse, call one function, print.

Commands import their work when they run, so that `--help` is instant.
"""

import atexit
import gc
import io
import logging
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from fcnkit import CheckFailedError, FcnkitError, SetupError, __version__
from fcnkit.cli.url_arguments import refuse_misplaced_urls
from fcnkit.core.errors import is_out_of_memory

# Each is a module in commands/, with a function `command`.
COMMANDS = (
    "demo", "check", "train", "export", "build", "verify", "eval", "bench", "predict", "suggest",
    "tune", "inspect", "doctor",
)  # fmt: skip


def application(arguments: Sequence[str] = ()) -> typer.Typer:
    """With only the command that the arguments name, if any: Typer is slow to prepare each one."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback(invoke_without_command=True)(_root)
    for name in set(COMMANDS) & set(arguments[:1]) or COMMANDS:
        app.command(name)(import_module(f"fcnkit.cli.commands.{name}").command)
    return app


def _root(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """From labelled images to a segmentation model running fast on a device.

    Start with `fcnkit demo`. Sizes are HEIGHTxWIDTH. Exit status: 0 done; 1 a check did not pass,
    or some inputs failed; 2 unusable input or set-up.
    """
    if version:
        print(f"fcnkit {__version__}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is ours: collecting during imports and exit only costs time
        gc.set_threshold(100_000)
        if isinstance(sys.stdout, io.TextIOWrapper):  # a class name that the terminal cannot show
            sys.stdout.reconfigure(errors="backslashreplace")
        atexit.register(gc.freeze)
        warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
    log, progress = logging.getLogger("fcnkit"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(progress)
    try:
        words = sys.argv[1:] if arguments is None else arguments
        refuse_misplaced_urls(words)
        application(words)(arguments, prog_name="fcnkit")
    except Exception as error:
        print(f"error: {_message(error)}", file=sys.stderr)
        sys.exit(1 if isinstance(error, CheckFailedError) else 2)
    finally:
        log.removeHandler(progress)


def _message(error: Exception) -> str:
    """What the user can do about it. Any other error is a bug, and is raised again."""
    if is_out_of_memory(error) and not isinstance(error, SetupError):  # that says which device
        return (
            "out of memory; close other programs, or work on fewer pixels at a time: --tile or "
            "--max-side to run a model, --batch-size or --crop to train one"
        )
    if isinstance(error, FcnkitError):
        return str(error)
    if isinstance(error, OSError):  # a folder that may not be read, a name that is too long
        return f"{error}; check the path and its permissions"
    raise error
