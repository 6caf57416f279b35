"""`eval`: score a model's masks against labelled data."""

from pathlib import Path

from fcnkit.data.dataset import DataOptions, Dataset
from fcnkit.measure.accuracy import Accuracy, score
from fcnkit.report.pictures import comparison_grid
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.files import check_output
from fcnkit.runtime.images import save_image
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.workflows.open_model import open_model

GRID_ROWS = 8


def evaluate(
    model: Path,
    data: Path,
    split_name: str,
    engine: str,
    options: EngineOptions,
    data_options: DataOptions,
    report: Path | None = None,
) -> Accuracy:
    """`report` names a picture to write: a grid of image, prediction and truth."""
    dataset = Dataset(data, data_options)
    pairs = dataset.layout.pairs(split_name)
    if report:
        check_output(report, (".png", ".jpg", ".jpeg"), *(path for pair in pairs for path in pair))
    with Segmenter(open_model(model, engine, options, [pair.image for pair in pairs])) as segment:
        split = dataset.split_for(split_name, segment.spec)
        accuracy = score(lambda image: segment(image).mask, split, segment.spec.classes)
        if report:
            shown = (split[row] for row in range(0, len(split), -(-len(split) // GRID_ROWS)))
            rows = [(image, segment(image).mask, truth) for image, truth in shown]
            save_image(comparison_grid(rows, segment.spec), report)
    return accuracy
