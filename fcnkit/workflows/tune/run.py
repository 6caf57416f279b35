"""`tune` from end to end: check the inputs, search, and write the winner."""

import logging
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions

from fcnkit.models import Checkpoint  # isort: skip  (first: it names the extra that brings torch)

import torch

from fcnkit.core.errors import InputError
from fcnkit.core.files import check_output
from fcnkit.data.unlabelled import Unlabelled, gather_unlabelled
from fcnkit.export.pipeline import default_output
from fcnkit.importers.known_checkpoints import open_checkpoint
from fcnkit.report.plots import Point, figures, plot_trade_off
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.train.examples import TrainingSet
from fcnkit.train.prune import pruning_library
from fcnkit.workflows.open_model import run_sizes
from fcnkit.workflows.tune.search import Search
from fcnkit.workflows.tune.trials import Budget, Evaluator, Trial
from fcnkit.workflows.tune.validation import validation_sample

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Tuned:
    files: list[Path]  # the .onnx, the .pt and the plot
    earlier_model: Path | None  # where a .pt of that name went
    engine: str
    images: int
    classes: list[str]
    chosen: Trial
    trials: list[Trial]  # the plain export first


def tune(
    source: Path,
    data: DataOptions,
    output: Path | None,
    budget: Budget,
    minutes: float,
    engine: str,
    options: EngineOptions,
    unlabelled: Path | None = None,
) -> Tuned:
    if not math.isfinite(minutes + budget.max_drop + budget.max_class_drop):
        raise InputError("--minutes, --max-drop and --max-class-drop must be finite numbers")
    output = output or default_output(source, "tuned")
    check_output(output, (".onnx",), source)
    weights, plot = output.with_suffix(".pt"), output.with_suffix(".png")
    for path in (weights, plot):
        check_output(path, (path.suffix,), source)
    figures(), pruning_library()  # if one is missing, say so now

    original = open_checkpoint(source)
    dataset = read_dataset(data, ("train", "val"), original.spec)
    for note in (*original.notes, *dataset.notes):
        log.info("%s", note)
    if original.spec.max_side and not original.spec.source_sides:
        # Or a lower max_side would make the training images themselves look far too large.
        original = replace(original, spec=replace(original.spec, source_sides=dataset.source_sides))
    training = dataset.splits["train"]
    validation = validation_sample(dataset.splits["val"], training)
    pictures = (
        gather_unlabelled(unlabelled, dataset, original.spec.scale) if unlabelled else Unlabelled()
    )
    if unlabelled:
        log.info("%s", pictures)
    sizes = list(run_sizes(validation.sizes, original.spec.scaling))
    options = replace(options, run_sizes=sizes)

    torch.manual_seed(0)
    evaluator = Evaluator(validation, budget)
    usual_side = sorted(map(max, validation.sizes))[len(validation) // 2]
    search = Search(
        original, TrainingSet(training, pictures), evaluator, engine, options, usual_side
    )
    search.run(deadline=time.monotonic() + 60 * minutes)

    best = search.best
    checkpoint = Checkpoint(best.network, replace(original.spec, max_side=best.model.spec.max_side))
    earlier_model = checkpoint.save_keeping_the_old(weights, output, plot)
    best.model.save(output, "tune")
    _plot(evaluator.trials, best.trial, budget, plot)
    return Tuned(
        [output, weights, plot], earlier_model, search.engine, len(validation),
        list(original.spec.classes), best.trial, evaluator.trials,
    )  # fmt: skip


def _plot(trials: list[Trial], chosen: Trial, budget: Budget, path: Path) -> None:
    def kind(trial: Trial) -> str:
        return "chosen" if trial is chosen else f"{'within' if trial.fits else 'over'} the budget"

    points = [
        Point(str(number), each.milliseconds, each.miou, kind(each))
        for number, each in enumerate(trials, start=1)
    ]
    plot_trade_off(points, trials[0].miou - budget.max_drop / 100, path)
