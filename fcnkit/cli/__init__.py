"""The command line: parse, call one function, print.

Commands import their work when they run, so that `--help` is instant.
"""

import atexit
import gc
import io
import logging
import sys
import warnings
from typing import Annotated

import typer

from fcnkit import CheckFailedError, FcnkitError, __version__
from fcnkit.cli import check, data, make, run, train, tune

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(make.demo)
app.command()(data.check)
app.command()(train.train)
app.command()(make.export)
app.command()(make.build)
app.command()(check.verify)
app.command("eval")(check.evaluate)
app.command()(run.bench)
app.command()(run.predict)
app.command()(tune.tune)
app.command()(check.inspect)
app.command()(check.doctor)


@app.callback(invoke_without_command=True)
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
        app(arguments, prog_name="fcnkit")
    except FcnkitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, CheckFailedError) else 2)
    except MemoryError:
        print("error: out of memory; use smaller images, crops or batches", file=sys.stderr)
        sys.exit(2)
    except OSError as error:  # a folder that may not be read, a name that is too long
        print(f"error: {error}; check the path and its permissions", file=sys.stderr)
        sys.exit(2)
    finally:
        log.removeHandler(progress)
