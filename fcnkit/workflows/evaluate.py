"""`eval`: score a model's masks against labelled data."""

from pathlib import Path

from fcnkit.data.dataset import DataOptions, Dataset
from fcnkit.measure.accuracy import Accuracy, score
from fcnkit.report.pictures import comparison_grid
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.errors import InputError
from fcnkit.runtime.files import check_output
from fcnkit.runtime.images import save_image
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.workflows.open_model import open_model, with_room_for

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
    split = dataset.split(split_name)
    if report:
        inputs = (path for pair in split.pairs for path in pair)
        check_output(report, (".png", ".jpg", ".jpeg"), *inputs)
    options = with_room_for((pair.image for pair in split.pairs), options, model, engine)
    with Segmenter(open_model(model, engine, options)) as segment:
        classes = segment.spec.classes
        _check_same_classes(dataset.stated_classes, tuple(classes))
        split.check_fits(len(classes))
        accuracy = score(lambda image: segment(image).mask, split, classes)
        if report:
            shown = (split[row] for row in range(0, len(split), -(-len(split) // GRID_ROWS)))
            rows = [(image, segment(image).mask, truth) for image, truth in shown]
            save_image(comparison_grid(rows, segment.spec), report)
    return accuracy


def _check_same_classes(stated: int | tuple[str, ...] | None, learned: tuple[str, ...]) -> None:
    if stated is None or stated in (learned, len(learned)):
        return
    count = stated if isinstance(stated, int) else len(stated)
    difference = f"the data has {count} classes and the model {len(learned)}"
    if not isinstance(stated, int) and count == len(learned):
        label = next(label for label in range(count) if stated[label] != learned[label])
        difference = (
            f"class {label} is {stated[label]!r} in the data, {learned[label]!r} in the model"
        )
    raise InputError(
        f"{difference}, so the scores would mean nothing; if the ids do match, pass the model's "
        "own names or count with --classes"
    )
