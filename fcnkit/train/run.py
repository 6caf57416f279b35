"""One training run, from a data folder to a checkpoint, its metrics log and its report."""

import hashlib
import json
import logging
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from fcnkit.core.errors import CheckFailedError, InputError, SetupError, check_choice
from fcnkit.core.files import SCRATCH, check_output, make_room, write_bytes
from fcnkit.core.images.arrays import Pixels
from fcnkit.core.scaling import FAR_LARGER, SCALES
from fcnkit.core.sizes import Size, check_max_side
from fcnkit.core.spec import ModelSpec
from fcnkit.data.dataset import Dataset, read_dataset
from fcnkit.data.options import DataOptions
from fcnkit.data.split import Split
from fcnkit.data.warnings import class_widths, dataset_warnings, suggested_max_side
from fcnkit.measure.accuracy import Accuracy, Scores
from fcnkit.models import Checkpoint, dinov2
from fcnkit.models.engine import TorchEngine
from fcnkit.report.page import write_report
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.train.distillation.pseudo_labels import (
    STUDENT,
    TRANSFORMER_STUDENT,
    Distillation,
    pseudo_label,
)
from fcnkit.train.distillation.teacher import can_teach
from fcnkit.train.distributed import World, join_world
from fcnkit.train.examples import TrainingSet
from fcnkit.train.loop import DivergedError, Epoch, Trainer
from fcnkit.train.recipe import Recipe
from fcnkit.train.resume import Progress, check_can_start, resume_path, stored_progress
from fcnkit.train.start import Start
from fcnkit.train.step import fastest_dtype

VALIDATIONS = 4  # in a run, at most
EPOCHS_A_VALIDATION = 6  # at least
MAX_IMAGES_FROM_TRAIN = 16  # for the report, where there is no val
MIN_STEPS_TO_LEARN = 100
LIVE_LOG_SUFFIX = ".running.jsonl"  # an earlier model's log stays until the end

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Trained:
    path: Path
    report: Path
    accuracy: Accuracy | None  # on `val`, if the data has more than one image
    earlier_model: Path | None  # where the file that had this name went


def train(
    data: DataOptions,
    output: Path | None,
    start: Start,
    recipe: Recipe,
    *,
    max_side: int | None = None,
    scale: str | None = None,
    resume: bool = False,
    distillation: Distillation | None = None,
) -> Trained | None:
    """Under torchrun, each process calls this, and all but the first get None."""
    check_max_side(max_side)
    if scale is not None:
        check_choice("--scale", scale, SCALES)
    if distillation and recipe.is_classic:
        raise InputError("a teacher needs the default optimizer; drop --optimizer sgd")
    if distillation and not recipe.pretrained:  # the teacher is pretrained all the same
        distillation = replace(distillation, teacher=distillation.teacher or dinov2.HUB_WEIGHTS)
    earlier = start.earlier(recipe.pretrained)
    architecture = start.architecture(earlier, fine_tunes=not recipe.freezes_early_layers)
    scale = scale or (earlier.spec.scale if earlier else None)
    output = output or Path(f"{architecture.model}.pt")
    inputs = start.weights, start.init, distillation.teacher if distillation else None
    check_output(output, (".pt", ".pth"), *(Path(each) for each in inputs if each))
    with join_world() as world:
        if world.is_main:
            check_can_start(output, resume)
            if not resume:
                make_room(output.with_suffix(LIVE_LOG_SUFFIX), "log")
        dataset = read_dataset(data, ("train", "val"))
        spec = _announce(dataset, max_side, scale)
        widths = class_widths(dataset.splits["train"], spec.max_side)
        architecture = start.for_thin_classes(architecture, list(widths.values()))
        for note in (
            *dataset.notes,
            *dataset_warnings(dataset, architecture.stride, spec.max_side),
        ):
            log.info("note: %s", note)
        torch.manual_seed(recipe.seed)
        checkpoint = start.checkpoint(
            architecture, spec, earlier, pretrained=recipe.pretrained, as_student=bool(distillation)
        )
        run = _Run(checkpoint, dataset, recipe, world, output, distillation)
        if resume:
            run.resume()
        try:
            return run.finish()
        except torch.OutOfMemoryError as error:
            raise SetupError(
                "the GPU has too little memory; lower --batch-size, --crop or --max-side"
            ) from error
        except DivergedError:
            resume_path(output).unlink(missing_ok=True)  # going on would end the same way
            raise
        except KeyboardInterrupt:
            if resume_path(output).exists():
                log.warning("stopped; add --resume to the same command to go on")
            raise


def _announce(dataset: Dataset, max_side: int | None, scale: str | None) -> ModelSpec:
    """Say what was found and decided, and return the new model's spec."""
    spec, training = dataset.spec, dataset.splits["train"]
    log.info("%s\n%d classes: %s", dataset, len(spec.classes), ", ".join(spec.classes))
    if not max_side and scale != "pixel" and (max_side := suggested_max_side(training)):
        log.info(
            "the photos are large for what is labelled in them, so the model shrinks them to "
            "--max-side %d, now and whenever it runs; give a larger value to keep more detail",
            max_side,
        )
    if np.count_nonzero(training.class_pixels.sum(axis=0)) < 2:
        raise InputError("the train split holds only one class; add images that show the others")
    source_sides = dataset.source_sides
    spec = replace(spec, max_side=max_side, scale=scale, source_sides=source_sides)
    if not scale:
        log.info(
            "the model will refuse an image that is over %d pixels long, until you say what it "
            "shows: --scale frame for the same kind of view, or --scale pixel for more ground at "
            "the same scale. `export` takes the option too",
            FAR_LARGER * source_sides[1],
        )
    sides = (max(spec.scaling.run_size(size)) for size in training.sizes)
    return replace(spec, trained_side=max(sides))


class _Run:
    def __init__(
        self,
        checkpoint: Checkpoint,
        dataset: Dataset,
        recipe: Recipe,
        world: World,
        output: Path,
        distillation: Distillation | None,
    ) -> None:
        self._spec, self._world, self._output = checkpoint.spec, world, output
        self._live_log = output.with_suffix(LIVE_LOG_SUFFIX)
        self._training, self._validation = dataset.splits["train"], dataset.splits["val"]
        examples, teacher, self._remark = TrainingSet(self._training), None, ""
        if distillation:
            examples, self._remark = pseudo_label(dataset, distillation, checkpoint, world)
            teacher = examples.loss_for(checkpoint.trainable)
            preset = TRANSFORMER_STUDENT if can_teach(checkpoint) else STUDENT
            recipe = replace(recipe, preset=preset)
        self._trainer = Trainer(checkpoint, examples, recipe, world, teacher)
        digest = hashlib.sha256(repr((examples.fingerprint, self._spec)).encode())
        settings = {
            **asdict(checkpoint.model.architecture),
            "unlabelled": bool(distillation),  # the fingerprint says which
            **asdict(recipe),
            "max_side": self._spec.max_side,
            "scale": self._spec.scale,
            "the number of processes": world.size,
            "the data's fingerprint": digest.hexdigest()[:12],
        }
        self._progress = Progress({name: str(value) for name, value in settings.items()})
        self._title = f"{checkpoint.model.architecture} on {dataset.layout.root.name}"
        log.info(
            "training %s for %d epochs, on %s in %s%s",
            checkpoint.model.architecture,
            self._trainer.epochs,
            world.device,
            str(fastest_dtype(world.device)).removeprefix("torch."),
            f", in {world.size} processes" if world.size > 1 else "",
        )

    def resume(self) -> None:
        stored = self._world.broadcast(
            stored_progress(self._output) if self._world.is_main else None
        )
        if stored is None:
            log.info("no epoch was finished, so the run starts from the first")
        else:
            self._progress.restore(self._trainer, stored, resume_path(self._output))
            log.info("resuming after epoch %d", len(self._progress.history))

    def finish(self) -> Trained | None:
        history, epochs, scores = self._progress.history, self._trainer.epochs, None
        interval = max(-(-epochs // VALIDATIONS), EPOCHS_A_VALIDATION)
        if not history:
            self._trainer.fit_linear_scores()
        for number in range(len(history) + 1, epochs + 1):
            epoch = self._trainer.run_epoch(number)
            history.append(record := asdict(epoch))
            self._keep_progress()  # first, so that nothing in `val` can cost the epoch
            line = (
                f"epoch {number}/{epochs}: loss {epoch.loss:.3f}, pixel accuracy "
                f"{epoch.pixel_accuracy:.1%}, mIoU {epoch.miou:.1%}"
            )
            if self._validation and (epochs - number) % interval == 0:
                scores = self._score(self._validation)
                val = scores.accuracy
                record |= {"val_miou": val.miou, "val_pixel_accuracy": val.pixel_accuracy}
                line += f"; val: pixel accuracy {val.pixel_accuracy:.1%}, mIoU {val.miou:.1%}"
                self._keep_progress()
            if number < epochs:
                line += f"; about {self._time_left(epoch)} left"
            log.info("%s", line)
            self._write_log(self._live_log)
        shown = self._validation or self._training.part(slice(MAX_IMAGES_FROM_TRAIN))
        scores = scores or self._score(shown)
        return self._save(scores, shown) if self._world.is_main else None

    def _time_left(self, epoch: Epoch) -> str:
        crops = (self._trainer.epochs - epoch.epoch) * self._trainer.crops_an_epoch
        return tqdm.format_interval(crops / epoch.crops_per_second)

    def _keep_progress(self) -> None:
        if self._world.is_main:
            self._progress.save(self._trainer, resume_path(self._output))

    def _save(self, scores: Scores, shown: Split) -> Trained:
        output, report = self._output, self._output.with_suffix(".html")
        metrics = output.with_suffix(".jsonl")
        checkpoint = Checkpoint(self._trainer.result, self._spec)
        earlier_model = checkpoint.save_keeping_the_old(output, report, metrics)
        self._write_log(metrics)
        self._live_log.unlink(missing_ok=True)
        title = f"{self._title}, {'val' if self._validation else 'train'}"
        history, segment = self._progress.history, self._segmenter()
        remark = f"{self._remark} {self._settings_and_latency(segment, shown[0][0])}"
        write_report(report, title, scores, shown, segment, history, remark)
        resume_path(output).unlink(missing_ok=True)
        if collapse := self._collapse(scores):
            raise CheckFailedError(
                f"{collapse}. It is kept as {output}, with its report in {report}"
            )
        return Trained(output, report, scores.accuracy if self._validation else None, earlier_model)

    def _settings_and_latency(self, segment: Segmenter, image: Pixels) -> str:
        began = time.perf_counter()
        segment(image)
        return (
            f"Settings: {self._trainer.describe()}. An image of {Size(*image.shape[:2])} took "
            f"{1000 * (time.perf_counter() - began):.0f} ms in PyTorch on {self._world.device}; "
            "`fcnkit bench` times the export."
        )

    def _collapse(self, scores: Scores) -> str | None:
        counts = scores.confusion.counts
        predicted = np.flatnonzero(counts.sum(axis=0))
        if len(predicted) != 1 or np.count_nonzero(counts.sum(axis=1)) < 2:
            return None
        cause = "look in `fcnkit check` for masks that miss their objects, or lower --lr"
        if self._trainer.steps < MIN_STEPS_TO_LEARN:
            cause = f"{self._trainer.steps} steps are too few: raise --epochs"
        return f"the model predicts only {self._spec.classes[predicted[0]]}; {cause}"

    def _write_log(self, path: Path) -> None:
        if self._world.is_main:
            lines = "".join(f"{json.dumps(each)}\n" for each in self._progress.history)
            write_bytes(path, lines.encode(), SCRATCH)  # any earlier file has been set aside

    def _segmenter(self) -> Segmenter:
        return Segmenter(TorchEngine(self._trainer.result, self._spec))

    def _score(self, split: Split) -> Scores:
        """Each process takes its own images, so that every one counts once."""
        segment, world = self._segmenter(), self._world
        for statistics in self._trainer.result.buffers() if world.size > 1 else ():
            torch.distributed.broadcast(statistics, 0)  # each process has averaged its own
        places = range(world.rank, len(split), world.size)
        return Scores.of(world.gather(Scores.over(segment, split, places)))
