from typing import Annotated

from typer import Exit, Option

from fcnkit.cli import options
from fcnkit.cli.printing import print_json


def command(
    full: Annotated[
        bool, Option("--full", help="Also check sizes, streams, threads and GPU memory.")
    ] = False,
    device: options.Device = 0,
    json: options.Json = False,
) -> None:
    """Try each engine, and say what would mend those that do not run.

    Example: fcnkit doctor --full
    """
    from fcnkit.measure.machine import describe_machine
    from fcnkit.workflows.doctor import doctor

    engines = doctor(full=full, device=device)
    found = engines.values()
    passed = any(each.runs for each in found) and not any(each.wrong for each in found)
    if json:
        print_json({"passed": passed, "machine": describe_machine(), "engines": engines})
    else:
        for name, diagnosis in engines.items():
            print(f"{name:8} {'runs' if diagnosis.runs else 'NO':5} {diagnosis.detail}")
            for title, outcome in diagnosis.checks.items():
                print(f"{'':14} {title}: {outcome}")
    raise Exit(0 if passed else 1)
