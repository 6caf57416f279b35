"""Commands that examine a model or the machine."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fcnkit.cli import options
from fcnkit.cli.data import takes_data
from fcnkit.cli.printing import print_json, print_verdict
from fcnkit.data.options import DataOptions
from fcnkit.report.tables import table


def verify(
    model: options.Model,
    reference: Annotated[
        Path | None, Option(help="What it was exported from.  [default: the model's probes]")
    ] = None,
    engine: options.Engine = "auto",
    images: Annotated[Path | None, Option(help="A folder of images to compare on too.")] = None,
    builder: options.Builder = None,
    arch: options.Arch = None,
    precision: options.Precision = None,
    device: options.Device = 0,
    json: options.Json = False,
) -> None:
    """Prove that a model still gives PyTorch's masks.

    Example: fcnkit verify fcn8s.onnx --reference fcn8s.pt
    """
    from fcnkit.importers.options import Statement
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.workflows.verify import verify

    settings = EngineOptions(precision=precision, device=device)
    verdict = verify(
        model, reference, engine, images, settings, Statement(builder=builder, arch=arch)
    )
    (print_json if json else print_verdict)(verdict)
    raise Exit(0 if verdict.passed else 1)


@takes_data
def evaluate(
    model: options.Model,
    data: DataOptions,
    split: Annotated[str, Option(help="val, test, train, all, or a list's name.")] = "val",
    engine: options.Engine = "auto",
    report: Annotated[
        Path | None,
        Option(help="An .html report to write; or a .png of images, predictions and truth."),
    ] = None,
    precision: options.Precision = None,
    device: options.Device = 0,
    json: options.Json = False,
) -> None:
    """Score a model against labelled images.

    Example: fcnkit eval fcn8s.onnx my-export --report report.html
    """
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.workflows.evaluate import evaluate

    settings = EngineOptions(precision=precision, device=device)
    scores = evaluate(model, data, split, engine, settings, report)
    if json:
        print_json(scores)
        return
    print(table([("class", "IoU"), *((name, f"{iou:.1%}") for name, iou in scores.iou.items())]))
    print(
        f"\nmIoU {scores.miou:.2%}, pixel accuracy {scores.pixel_accuracy:.2%}, "
        f"on {scores.images} images of {split}"
    )
    if report:
        print(f"wrote {report}")


def inspect(model: options.Model, json: options.Json = False) -> None:
    """Show what a model file holds.

    Example: fcnkit inspect fcn8s.onnx
    """
    from fcnkit.workflows.inspect import inspect

    facts = inspect(model)
    if json:
        print_json(facts)
        return
    rows = [
        (key, _text(val))
        for key, val in facts.items()
        if val is not None and key not in ("palette", "held_out")
    ]
    print(table(rows, text_columns=2))


def _text(value: object) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key} {_text(item)}" for key, item in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def doctor(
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
            print(f"{name:5} {'runs' if diagnosis.runs else 'NO':5} {diagnosis.detail}")
            for title, outcome in diagnosis.checks.items():
                print(f"{'':11} {title}: {outcome}")
    raise Exit(0 if passed else 1)
