from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fcnkit.cli import options
from fcnkit.cli.data_options import takes_data
from fcnkit.cli.import_options import Stated, takes_import
from fcnkit.cli.printing import print_json
from fcnkit.data.options import DataOptions
from fcnkit.report.tables import table

if TYPE_CHECKING:
    from fcnkit.workflows.tune.run import Tuned


@takes_import
@takes_data
def command(
    checkpoint: Annotated[
        Path, Argument(metavar="CHECKPOINT", help="Anything that `export` takes, or its .onnx.")
    ],
    data: DataOptions,
    output: Annotated[Path | None, Option("--output", "-o", help="[default: X.tuned.onnx]")] = None,
    max_ms: Annotated[
        float | None, Option(help="Find the most accurate model that takes at most this long.")
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(min=0, help="Or the fastest that loses at most so many points.  [default: 0.5]"),
    ] = None,
    max_class_drop: Annotated[
        float | None, Option(min=0, help="Points that any one class may lose.  [default: 10x that]")
    ] = None,
    input_size: Annotated[
        str | None, Option(help="HEIGHTxWIDTH of the frames to time.  [default: as in val]")
    ] = None,
    scale: options.Scale = None,
    minutes: Annotated[float, Option(min=0, help="The time to spend; training needs most.")] = 10,
    unlabelled: options.Unlabelled = None,
    engine: Annotated[str, Option(help="auto tries each engine that runs here.")] = "auto",
    device: options.Device = 0,
    threads: options.Threads = None,
    json: options.Json = False,
    *,
    stated: Stated,
) -> None:
    """Find the best model for this machine, within a budget of time or of accuracy.

    Example: fcnkit tune fcn8s.pt my-export --max-ms 10 --input-size 1080x1920
    """
    from fcnkit.core.errors import CheckFailedError
    from fcnkit.core.sizes import Size
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.workflows.tune.budgets import budget_of
    from fcnkit.workflows.tune.run import Target, tune

    budget = budget_of(max_ms, max_drop, max_class_drop)
    target = Target(
        engine=engine,
        options=EngineOptions(device=device, threads=threads),
        frame_size=None if input_size is None else Size.parse(input_size),
        scale=scale,
    )
    done = tune(checkpoint, data, output, budget, minutes, target, unlabelled, stated)
    if json:
        print_json(done)
    else:
        _print_trials(done, protects_classes=max_ms is None)
    if not done.chosen:
        nearest = min(done.trials, key=lambda trial: trial.milliseconds)
        raise CheckFailedError(
            f"nothing fits in {max_ms:g} ms, so nothing was written. The nearest is "
            f"{nearest.settings}, at {nearest.milliseconds:.3g} ms and {nearest.miou:.1%} mIoU; "
            "raise --max-ms"
        )


def _print_trials(done: "Tuned", *, protects_classes: bool) -> None:
    plain, chosen = done.trials[0], done.chosen
    rows = [("tried", "verdict", "ms", "speed", "mIoU", "drop", "95% interval", "worst class")]
    for number, trial in enumerate(done.trials, start=1):
        drop, verdict = trial.drop, "fits" if trial.fits else "no"
        if protects_classes and drop.halves_a_class:
            verdict = "halves a class"
        worst = f"{done.classes[drop.worst_class]} {100 * drop.worst_class_drop:.1f}"
        rows.append(
            (
                f"{number:2} {trial.settings}",
                "chosen" if trial is chosen else verdict,
                f"{trial.milliseconds:.1f}",
                f"{plain.milliseconds / trial.milliseconds:.2f}x",
                f"{trial.miou:.2%}",
                f"{100 * drop.miou:.2f}",
                " to ".join(f"{100 * end:.2f}" for end in drop.interval),
                worst if drop.worst_class_drop > 0 else "-",
            )
        )
    print(f"{table(rows, text_columns=2)}\n")
    print(
        f"Times are for frames of {done.frame_size}, and scores for {done.images} images of val; "
        "drops are in points."
    )
    if chosen is plain:
        print("Nothing that was tried does better within the budget, so this is the plain export.")
    elif chosen:
        print(f"Chosen: {chosen.settings}. Expect a slightly lower score on new images.")
    if done.earlier_model:
        print(f"kept the earlier {done.files[1]} as {done.earlier_model}")
    if done.files:
        print(f"wrote {', '.join(map(str, done.files))}")
