"""`tune` from end to end: check the inputs, search, and write the winner."""

import logging
import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions

from fcnkit.models import Checkpoint, TrainableNetwork  # isort: skip  (it names torch's extra)

import torch

from fcnkit.core.errors import FcnkitError, InputError, is_out_of_memory
from fcnkit.core.files import check_output, log_kept, set_aside
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.data.unlabelled import Unlabelled, gather_unlabelled
from fcnkit.export.camera import scaled_for
from fcnkit.export.int8.calibration import MIN_IMAGES, CalibrationImages
from fcnkit.export.pipeline import default_output
from fcnkit.importers.module import ModuleSource
from fcnkit.importers.options import NOTHING_STATED, ImportOptions
from fcnkit.models.engine import best_device
from fcnkit.report.plots import Point, figures, plot_trade_off
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.open_model import run_sizes
from fcnkit.workflows.tune.budgets import Budget
from fcnkit.workflows.tune.candidates import Candidate, Form, engines_for, open_original
from fcnkit.workflows.tune.retraining import Retraining
from fcnkit.workflows.tune.search import Search
from fcnkit.workflows.tune.trials import Evaluator, Trial
from fcnkit.workflows.tune.validation import validation_sample

# The shares of the time by which each stage ends, where there is a network to train.
ORIGINAL_TRIED = 0.3
REFITTED = (0.5, 0.6)  # trained, then tried
STUDENT = (0.88, 0.97)

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Tuned:
    files: list[Path]  # the .onnx, the .pt if the network is fcnkit's, and the plot
    earlier_model: Path | None  # where a .pt of that name went
    engine: str | None
    frame_size: Size  # that the times are for
    images: int
    classes: list[str]
    chosen: Trial | None  # None: nothing fits, and nothing was written
    trials: list[Trial]  # the plain export first


@dataclass(frozen=True, kw_only=True)
class Target:
    """Where the model will run, and on what."""

    engine: str = "auto"
    options: EngineOptions = field(default_factory=EngineOptions)
    frame_size: Size | None = None  # None: that of the validation images
    scale: str | None = None


def tune(
    source: Path,
    data: DataOptions,
    output: Path | None,
    budget: Budget,
    minutes: float,
    target: Target,
    unlabelled: Path | None = None,
    stated: ImportOptions = NOTHING_STATED,
) -> Tuned:
    if not math.isfinite(minutes):
        raise InputError(f"--minutes is {minutes}; it must be a finite number")
    deadline, output = time.monotonic() + 60 * minutes, output or default_output(source, "tuned")
    check_output(output, (".onnx",), source)
    for suffix in (".pt", ".png"):
        check_output(output.with_suffix(suffix), (suffix,), source)
    figures()  # if it is missing, say so now
    return Tuner(source, data, target, unlabelled, stated).tune(budget, deadline, output)


class Tuner:
    """One network and its data. What is learned for one budget serves the next."""

    def __init__(
        self,
        source: Path,
        data: DataOptions,
        target: Target,
        unlabelled: Path | None = None,
        stated: ImportOptions = NOTHING_STATED,
    ) -> None:
        original = open_original(source, stated)
        dataset = read_dataset(data, ("train", "val"), original.spec)
        for note in dataset.notes:
            log.info("%s", note)
        spec = _for_frames(original.spec, dataset.source_sides, target)
        if isinstance(original, ModelFile):
            original = replace(original, spec=spec)
        else:
            original.spec = spec
        engines = engines_for(spec, target.engine, target.options.device)
        training = dataset.splits["train"]
        validation = validation_sample(dataset.splits["val"], training)
        others = Unlabelled()
        if unlabelled:
            others = gather_unlabelled(unlabelled, dataset, spec.scale)
            log.info("%s", others)
        images, self._samples = [*(pair.image for pair in training.pairs), *others.paths], None
        if len(images) >= MIN_IMAGES:
            self._samples = CalibrationImages.of(images, "train")
        else:
            log.info("INT8 is left out: it needs %d images to calibrate on", MIN_IMAGES)

        torch.manual_seed(0)
        self._evaluator = Evaluator(validation, target.frame_size)
        sizes = list(run_sizes([*validation.sizes, self._evaluator.frame_size], spec.scaling))
        self._original = Candidate("original", original, self._samples)
        self._search = Search(
            self._original, self._evaluator, engines, replace(target.options, run_sizes=sizes)
        )
        self._candidates, self.retraining = [self._original], None
        checkpoint = self._original.checkpoint
        if checkpoint and isinstance(checkpoint.model, TrainableNetwork) and not spec.fixed_size:
            device = best_device(target.options.device)
            checkpoint = replace(checkpoint, spec=_with_sides(spec, dataset.source_sides))
            self.retraining = Retraining(checkpoint, training, others, validation, device)

    def tune(self, budget: Budget, deadline: float, output: Path) -> Tuned:
        """`deadline` is on the monotonic clock."""
        try:
            self._explore(budget, deadline)
        except BaseException as error:
            if not (isinstance(error, KeyboardInterrupt) or is_out_of_memory(error)):
                raise
            log.warning("stopped early (%s); choosing from what was tried", str(error) or "Ctrl-C")
        winner = self._search.winner(budget)
        files, earlier_model = self._write(*winner, budget, output) if winner else ([], None)
        chosen, validation = winner[0] if winner else None, self._evaluator.validation
        return Tuned(
            files, earlier_model, chosen.settings.engine if chosen else None,
            self._evaluator.frame_size, len(validation), list(validation.spec.classes), chosen,
            self._search.trials,
        )  # fmt: skip

    def _explore(self, budget: Budget, deadline: float) -> None:
        search, began = self._search, time.monotonic()

        def at(share: float) -> float:
            return began + share * (deadline - began)

        for candidate in self._candidates:
            search.explore(candidate, budget, at(ORIGINAL_TRIED if self.retraining else 1))
        if not self.retraining or not (aim := budget.aim(search.trials)):
            search.explore(self._original, budget, deadline)
            return
        stages = ((self.retraining.refitted, REFITTED), (self.retraining.student, STUDENT))
        for train, (trained, tried) in stages:
            if time.monotonic() > at(trained):
                continue
            try:
                checkpoint = train(lambda cost: search.side_for(aim / cost), at(trained))
                if checkpoint:
                    self._candidates.append(self._candidate(checkpoint))
                    search.explore(self._candidates[-1], budget, at(tried))
            except FcnkitError as error:  # it diverged, say, or its weights cannot be downloaded
                log.warning("a trained network is left out, as %s", error)
        for candidate in self._candidates:  # with the time that is left
            search.explore(candidate, budget, deadline)

    def _candidate(self, checkpoint: Checkpoint) -> Candidate:
        name = f"{checkpoint.model.architecture} trained at {checkpoint.spec.max_side}"
        if count := sum(each.name.startswith(name) for each in self._candidates):
            name += f" ({count + 1})"
        source = ModuleSource(checkpoint.model, checkpoint.spec, checkpoint=checkpoint)
        return Candidate(name, source, self._samples)

    def _write(
        self, chosen: Trial, form: Form, budget: Budget, output: Path
    ) -> tuple[list[Path], Path | None]:
        model, plot = form.at_side(chosen.settings.max_side), output.with_suffix(".png")
        files, earlier_model = [output, plot], None
        if checkpoint := form.candidate.checkpoint:
            files.insert(1, output.with_suffix(".pt"))
            spec = replace(form.candidate.spec, max_side=model.spec.max_side)
            earlier_model = Checkpoint(checkpoint.model, spec).save_keeping_the_old(
                files[1], output, plot
            )
        else:
            log_kept(set_aside(output, plot))
        model.save(output, "tune")
        trials = self._search.trials
        plot_trade_off(_points(trials, chosen), *budget.limits(trials[0]), plot)
        return files, earlier_model


def _for_frames(spec: ModelSpec, source_sides: tuple[int, int], target: Target) -> ModelSpec:
    if not (spec.max_side or target.scale or target.frame_size):
        return spec
    sized = replace(_with_sides(spec, source_sides), scale=target.scale or spec.scale)
    sized, notes = scaled_for(target.frame_size, sized) if target.frame_size else (sized, [])
    for note in notes:
        log.info("%s", note)
    if not (sized.scale or spec.trained_side):
        sized = spec  # which refuses no large image
    if (frame := target.frame_size) and not (sized.scale or sized.fixed_size):
        side = max(frame)
        if side < min(source_sides[0], sized.max_side or math.inf):  # or val would flatter it
            return replace(sized, max_side=side)
    return sized


def _with_sides(spec: ModelSpec, source_sides: tuple[int, int]) -> ModelSpec:
    """With no record of them, a lower max_side makes the training images look far too large."""
    return replace(spec, source_sides=spec.source_sides or source_sides)


def _points(trials: list[Trial], chosen: Trial) -> list[Point]:
    def kind(trial: Trial) -> str:
        return "chosen" if trial is chosen else f"{'within' if trial.fits else 'over'} the budget"

    return [
        Point(str(number), each.milliseconds, each.miou, kind(each))
        for number, each in enumerate(trials, start=1)
    ]
