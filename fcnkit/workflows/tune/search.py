"""What `tune` tries, in order: precision, then image size, then pruning."""

import copy
import itertools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fcnkit.core.errors import FcnkitError, is_out_of_memory
from fcnkit.core.sizes import GRID
from fcnkit.export.convert import Converter
from fcnkit.export.int8.calibration import CalibrationImages
from fcnkit.export.pipeline import check
from fcnkit.importers.module import ModuleSource
from fcnkit.models import Checkpoint, Network
from fcnkit.models.engine import best_device
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.choose import engine_named, open_engine
from fcnkit.runtime.fp16.convert import at_precision
from fcnkit.runtime.model_file import ModelFile
from fcnkit.train.distillation.recovery import BlendedCrops, distil
from fcnkit.train.examples import TrainingSet
from fcnkit.train.prune import prune
from fcnkit.workflows.tune.trials import Evaluator, Settings, Trial

PRUNING_STAGES, PRUNING_STEP = 2, 0.25
SIDE_STEP = 0.9
WORTHWHILE = 0.95  # of the best latency so far; a smaller gain may be the machine's noise
LEAST_DISTILLING_SECONDS = 30
PRUNING_BATCHES = 16

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Candidate:
    trial: Trial
    network: Network
    model: ModelFile


class Search:
    """Fits on `training`; only the evaluator sees the validation images."""

    best: Candidate

    def __init__(
        self,
        original: Checkpoint,
        training: TrainingSet,
        evaluator: Evaluator,
        engine: str,
        options: EngineOptions,
        longest_side: int,
    ) -> None:
        self._original, self._training, self._evaluator = original, training, evaluator
        self.engine, self._options = engine, options
        self._samples = CalibrationImages.of(
            [pair.image for pair in training.labelled.pairs], "the train split"
        )
        self._longest_side = min(longest_side, original.spec.max_side or longest_side)

    def run(self, deadline: float) -> None:
        """The plain export is always tried; nothing else starts after the deadline."""
        self._deadline, began = deadline, time.monotonic()
        network = self._original.model
        converter = Converter(ModuleSource(network, self._original.spec))
        plain = converter.in_float()
        check(plain, converter.source)
        with open_engine(plain, self.engine, self._options) as engine:
            self.engine = engine.name
            self.best = Candidate(self._evaluator.evaluate(engine, Settings()), network, plain)
        try:
            self._explore(network, converter, pruned=0)
            self._explore_pruning(network, exploring=time.monotonic() - began)
        except (Exception, KeyboardInterrupt) as error:
            if not (isinstance(error, FcnkitError | KeyboardInterrupt) or is_out_of_memory(error)):
                raise
            cause = "Ctrl-C" if isinstance(error, KeyboardInterrupt) else str(error) or "no memory"
            log.warning("the search stopped early (%s); the best so far is kept", cause)

    def _explore_pruning(self, teacher: Network, exploring: float) -> None:
        """`exploring` is the time to leave after each stage for trying its network."""
        if not teacher.can_be_pruned:
            log.info("%s cannot be pruned", teacher.architecture)
            return
        network, share, fitted = teacher, 0.0, True
        for stages_left in range(PRUNING_STAGES, 0, -1):
            seconds = (self._deadline - time.monotonic()) / stages_left - exploring
            if seconds < LEAST_DISTILLING_SECONDS:
                log.info("no time for %d more pruning stages; raise --minutes", stages_left)
                continue
            # A network that missed the budget gets more distillation instead of more pruning.
            kept, share = 1 - share, share + PRUNING_STEP * fitted
            log.info("distilling for %.0f s, %.0f%% pruned", seconds, 100 * share)
            network = self._pruned(network, teacher, (1 - share) / kept, seconds)
            fitted = self._explore(
                network, Converter(ModuleSource(network, self._original.spec)), share
            )

    def _pruned(self, network: Network, teacher: Network, keep: float, seconds: float) -> Network:
        device, end = best_device(self._options.device), time.monotonic() + seconds
        student, teacher = (copy.deepcopy(each).to(device) for each in (network, teacher))
        spec = replace(self._original.spec, max_side=self.best.model.spec.max_side)
        crops = BlendedCrops(self._training, spec, device)
        if keep < 1:
            prune(student, keep, (inputs for inputs, _ in itertools.islice(crops, PRUNING_BATCHES)))
        distil(student, teacher, crops, end - time.monotonic())
        return student.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def _explore(self, network: Network, converter: Converter, pruned: float) -> bool:
        """For each precision, the first form that fits, at ever smaller sizes."""
        if self._out_of_time():
            return False
        fitted, best_before = False, self.best
        for precision in engine_named(self.engine).precisions[1:]:
            for settings, model in self._forms(converter, Settings(precision, pruned=pruned)):
                if self._shrink(network, converter, model, settings):
                    fitted = True
                    break
        # fp32 at a smaller size is the last resort, and only for the network as it came.
        if pruned or self.best is not best_before:
            return fitted
        return self._shrink(network, converter, converter.in_float(), Settings())

    def _forms(
        self, converter: Converter, settings: Settings
    ) -> Iterator[tuple[Settings, ModelFile]]:
        if settings.precision == "fp16":
            yield settings, at_precision(converter.in_float(), "fp16")
            return
        target = engine_named(self.engine).int8_targets[0]
        for count, model in converter.int8_forms(self._samples.calibration, target):
            yield replace(settings, float_layers=count), model
            # A pruned network that misses the budget does so for its pruning, not its rounding.
            if settings.pruned or self._out_of_time():
                return

    def _shrink(
        self, network: Network, converter: Converter, model: ModelFile, settings: Settings
    ) -> bool:
        """Try smaller sides until two running are over budget and no better; did any fit?"""
        if self._out_of_time():
            return False
        fitted, misses, last_miou = False, 0, 0.0
        try:
            check(model, converter.source, self._samples.held_out)
            engine = open_engine(model, self.engine, self._options)
        except FcnkitError as error:
            log.info("%s: left out, as %s", settings, error)
            return False
        with engine:
            for side in self._sides():
                sized = replace(settings, max_side=side)
                if sized == Settings():
                    continue
                if misses == 2 or self._out_of_time():
                    break
                trial = self._evaluator.evaluate(engine, sized)
                # Shrinking can raise the score: it lets a small network see more of each object.
                misses = 0 if trial.fits or trial.miou > last_miou else misses + 1
                fitted, last_miou = fitted or trial.fits, trial.miou
                if trial.fits and trial.milliseconds < WORTHWHILE * self.best.trial.milliseconds:
                    spec = replace(model.spec, max_side=side or model.spec.max_side)
                    self.best = Candidate(trial, network, replace(model, spec=spec))
        return fitted

    def _sides(self) -> Iterator[int | None]:
        """None for the image's own size, then multiples of 32, which need no padding."""
        yield None
        side = self._longest_side
        while (side := min(round(side * SIDE_STEP / GRID), (side - 1) // GRID) * GRID) >= 2 * GRID:
            yield side

    def _out_of_time(self) -> bool:
        return time.monotonic() > self._deadline
