"""`eval`: score a model's masks against labelled data."""

import logging
from dataclasses import dataclass
from pathlib import Path

from fcnkit.core.files import check_output, check_replaceable
from fcnkit.core.images.files import save_image
from fcnkit.data.dataset import read_for_scoring
from fcnkit.data.options import DataOptions
from fcnkit.data.warnings import score_warnings
from fcnkit.importers.options import NOTHING_STATED, ImportOptions
from fcnkit.measure.accuracy import Accuracy, Scores
from fcnkit.report.page import write_report
from fcnkit.report.pictures import comparison_grid
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.workflows.open_model import open_model, read_spec

GRID_ROWS = 8
_PAGES, _PICTURES = (".html", ".htm"), (".png", ".jpg", ".jpeg")
_GRID_KIND = "comparison grid"

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Evaluation(Accuracy):
    split: str  # that was scored
    warnings: list[str]  # why the score may be too high


def evaluate(
    model: Path,
    data: DataOptions,
    split_name: str,
    engine: str,
    options: EngineOptions,
    report: Path | None = None,
    *,
    max_side: int | None = None,
    tile: int | None = None,
    stated: ImportOptions = NOTHING_STATED,
) -> Evaluation:
    """`report` names an HTML page to write, or a picture: a grid of image, prediction and truth."""
    dataset = read_for_scoring(data, split_name, read_spec(model, stated))
    ((split_name, split),) = dataset.splits.items()
    warnings = score_warnings(dataset)
    notes = (note for note in dataset.notes if note not in warnings)
    log.info("%s", "\nnote: ".join([str(dataset), *notes]))
    opened = open_model(model, engine, options, split.sizes, max_side, tile, stated)
    with opened, Segmenter(opened, max_side=max_side, tile=tile) as segment:
        if report:
            check_output(
                report, _PAGES + _PICTURES, *(path for pair in split.pairs for path in pair.files)
            )
            if report.suffix.lower() in _PICTURES:
                check_replaceable(report, _GRID_KIND)
        scores = Scores.over(segment, split)
        if report and report.suffix.lower() in _PAGES:
            title = f"{model.name} on {dataset.layout.root.name}, {split_name}"
            write_report(report, title, scores, split, segment, warnings=warnings)
        elif report:
            shown = split.part(slice(None, None, -(-len(split) // GRID_ROWS)))
            rows = [(image, segment(image).mask, truth) for image, truth in shown]
            save_image(comparison_grid(rows, segment.spec), report, _GRID_KIND)
    return Evaluation(**vars(scores.accuracy), split=split_name, warnings=warnings)
