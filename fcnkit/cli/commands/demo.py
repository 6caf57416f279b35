from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fcnkit.cli.printing import command_line, print_timings, print_verdict


def command(
    output: Annotated[Path, Option("--output", "-o", help="The folder to work in.")] = Path("demo"),
) -> None:
    """Draw a data set, then train, export, verify, time and predict.

    Example: fcnkit demo
    """
    from fcnkit.data.layouts.folders import VOC_IMAGES
    from fcnkit.workflows.demo import demo

    done = demo(output)
    print_verdict(done.verdict)
    print()
    print_timings(done.timings)
    if not done.verdict.passed:
        raise Exit(1)
    print(f"\nLook at {done.overlay}. Next, try:\n")
    for arguments in (
        ("eval", done.model, done.data, "--report", output / "report.html"),
        ("predict", done.model, done.data / VOC_IMAGES, "-o", output / "masks", "--overlay"),
        ("inspect", done.model),
        ("doctor",),
    ):
        print(f"  {command_line(*arguments)}")
