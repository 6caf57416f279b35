import itertools
import os
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fcnkit.cli import options
from fcnkit.cli.data_options import takes_data
from fcnkit.cli.printing import print_json
from fcnkit.data.options import DataOptions
from fcnkit.report.tables import table

MAX_FAULTS_SHOWN = 50
MAX_PATTERNS_SHOWN = 8  # of one role


@takes_data
def command(
    data: DataOptions,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The contact sheet.  [default: DATA.sheet.jpg, here]"),
    ] = None,
    stride: Annotated[int, Option(min=1, help="The model's: 8 for fcn8s, 16 or 32.")] = 8,
    json: options.Json = False,
) -> None:
    """Show what a data set holds, and all that is wrong or suspect in it.

    Example: fcnkit check my-export
    """
    from fcnkit.workflows.check import check_data

    name = Path(os.path.realpath(data.folder)).name.removesuffix(".zip") if data.folder else "data"
    found = check_data(data, output or Path(f"{name}.sheet.jpg"), stride)
    if json:
        print_json(found)
        raise Exit(0 if found.passed else 1)
    print(found.found)
    files = []
    for role, groups in itertools.groupby(found.files, lambda each: each.role):
        by_count = sorted(groups, key=lambda each: -each.count)
        files += [(role, each.pattern, f"{each.count:,}") for each in by_count[:MAX_PATTERNS_SHOWN]]
        if rest := sum(each.count for each in by_count[MAX_PATTERNS_SHOWN:]):
            files.append((role, "others; --json lists them", f"{rest:,}"))
    print(f"\n{table([('role', 'files', 'count'), *files], text_columns=2)}\n")
    if found.classes:
        head = [f"{split} {kind}" for split in found.images for kind in ("images", "pixels")]
        rows = [
            [name, *(f"{count:,}" for each in counts.values() for count in each.values())]
            for name, counts in found.classes.items()
        ]
        print(f"{table([['class', *head], *rows])}\n")
    for note in found.notes:
        print(f"note: {note}")
    for fault in found.faults[:MAX_FAULTS_SHOWN]:
        print(f"fault: {fault}")
    if found.sheet:
        print(f"wrote {found.sheet}: see that the colours lie on the right things")
    more = "; --json lists them all" if len(found.faults) > MAX_FAULTS_SHOWN else ""
    print("ready to train" if found.passed else f"NOT READY: {len(found.faults)} faults{more}")
    raise Exit(0 if found.passed else 1)
