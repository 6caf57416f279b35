from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fcnkit.cli import options
from fcnkit.cli.data_options import takes_data
from fcnkit.cli.printing import print_json
from fcnkit.data.options import DataOptions
from fcnkit.report.tables import table

if TYPE_CHECKING:
    from fcnkit.workflows.tune.run import Tuned

CLASS_DROP_FACTOR = 10  # one class's IoU swings far more than the mean of them all


@takes_data
def command(
    checkpoint: options.Checkpoint,
    data: DataOptions,
    output: Annotated[Path | None, Option("--output", "-o", help="[default: X.tuned.onnx]")] = None,
    max_drop: Annotated[float, Option(min=0, help="Points of mIoU that may be lost.")] = 0.5,
    max_class_drop: Annotated[
        float | None, Option(min=0, help="Points that any one class may lose.  [default: 10x that]")
    ] = None,
    minutes: Annotated[float, Option(min=0, help="The time to spend; pruning needs most.")] = 10,
    unlabelled: options.Unlabelled = None,
    engine: options.Engine = "auto",
    device: options.Device = 0,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Find the fastest model for this machine within a budget of accuracy.

    Example: fcnkit tune fcn8s.pt VOC2012 --max-drop 1 --minutes 30
    """
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.workflows.tune.run import tune
    from fcnkit.workflows.tune.trials import Budget

    class_drop = CLASS_DROP_FACTOR * max_drop if max_class_drop is None else max_class_drop
    settings = EngineOptions(device=device, threads=threads)
    done = tune(
        checkpoint,
        data,
        output,
        Budget(max_drop, class_drop),
        minutes,
        engine,
        settings,
        unlabelled,
    )
    (print_json if json else _print_trials)(done)


def _print_trials(done: "Tuned") -> None:
    plain, chosen = done.trials[0], done.chosen
    rows = [("tried", "verdict", "ms", "speed", "mIoU", "drop", "95% interval", "worst class")]
    for number, trial in enumerate(done.trials, start=1):
        drop, verdict = trial.drop, "fits" if trial.fits else "no"
        worst = f"{done.classes[drop.worst_class]} {100 * drop.worst_class_drop:.1f}"
        rows.append(
            (
                f"{number:2} {trial.settings}",
                "chosen"
                if trial is chosen
                else "halves a class"
                if drop.halves_a_class
                else verdict,
                f"{trial.milliseconds:.1f}",
                f"{plain.milliseconds / trial.milliseconds:.2f}x",
                f"{trial.miou:.2%}",
                f"{100 * drop.miou:.2f}",
                " to ".join(f"{100 * end:.2f}" for end in drop.interval),
                worst if drop.worst_class_drop > 0 else "-",
            )
        )
    print(f"{table(rows, text_columns=2)}\n")
    print(f"On {done.engine}, over {done.images} images of val; drops are in points.")
    if chosen is plain:
        print("Nothing faster that was tried fits the budget, so this is the plain export.")
    else:
        print("The choice was made on these images, so expect a slightly larger drop on new ones.")
    if done.earlier_model:
        print(f"kept the earlier {done.files[1]} as {done.earlier_model}")
    print(f"wrote {', '.join(map(str, done.files))}")
