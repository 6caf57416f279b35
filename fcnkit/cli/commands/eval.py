from pathlib import Path
from typing import Annotated

from typer import Option

from fcnkit.cli import options
from fcnkit.cli.data_options import takes_data
from fcnkit.cli.import_options import Stated, takes_import
from fcnkit.cli.printing import print_json
from fcnkit.data.options import DataOptions
from fcnkit.report.tables import table


@takes_import
@takes_data
def command(
    model: options.Model,
    data: DataOptions,
    split: Annotated[str, Option(help="val, test, train, all, or a list's name.")] = "val",
    engine: options.Engine = "auto",
    report: Annotated[
        Path | None,
        Option(help="An .html report to write; or a .png of images, predictions and truth."),
    ] = None,
    max_side: options.MaxSide = None,
    tile: options.Tile = None,
    precision: options.Precision = None,
    device: options.Device = 0,
    json: options.Json = False,
    *,
    stated: Stated,
) -> None:
    """Score a model against labelled images.

    Example: fcnkit eval fcn8s.onnx my-export --report report.html
    """
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.workflows.evaluate import evaluate

    settings = EngineOptions(precision=precision, device=device)
    scores = evaluate(
        model, data, split, engine, settings, report, max_side=max_side, tile=tile, stated=stated
    )
    if json:
        print_json(scores)
        return
    print(table([("class", "IoU"), *((name, f"{iou:.1%}") for name, iou in scores.iou.items())]))
    print(
        f"\nmIoU {scores.miou:.2%}, pixel accuracy {scores.pixel_accuracy:.2%}, "
        f"on {scores.images} images of {scores.split}"
    )
    for warning in scores.warnings:
        print(f"warning: {warning}")
    if report:
        print(f"wrote {report}")
