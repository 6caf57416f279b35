"""One training run, from a data folder to a checkpoint, its metrics log and its report."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from fcnkit.core.errors import CheckFailedError, InputError, SetupError
from fcnkit.core.files import check_output, write_bytes
from fcnkit.core.sizes import check_max_side
from fcnkit.core.spec import ModelSpec
from fcnkit.data.dataset import Dataset, read_dataset
from fcnkit.data.options import DataOptions
from fcnkit.data.split import Split
from fcnkit.data.warnings import dataset_warnings, suggested_max_side
from fcnkit.measure.accuracy import Accuracy, Scores
from fcnkit.models import Checkpoint
from fcnkit.models.engine import TorchEngine
from fcnkit.report.page import write_report
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.train.arithmetic import fastest_dtype
from fcnkit.train.distributed import Team, join_team
from fcnkit.train.loop import DivergedError, Trainer
from fcnkit.train.recipe import Recipe
from fcnkit.train.resume import Progress, check_can_start, resume_path, stored_progress
from fcnkit.train.start import Start
from fcnkit.train.teaching.features import DEFAULT_TEACHER
from fcnkit.train.teaching.lessons import Lessons, prepare_lessons

VALIDATIONS, EPOCHS_A_VALIDATION = 4, 6  # at most so many in a run, at least so far apart
MAX_IMAGES_FROM_TRAIN = 16  # for the report, where there is no val
MIN_STEPS_TO_LEARN = 100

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
    resume: bool = False,
) -> Trained | None:
    """Under torchrun, each process calls this, and all but the first get None."""
    check_max_side(max_side)
    earlier = start.earlier(recipe.pretrained)
    architecture = start.architecture(earlier)
    output = output or Path(f"{architecture.model}.pt")
    check_output(output, (".pt", ".pth"), *filter(None, (start.weights, start.init)))
    with join_team() as team:
        if team.leads:
            check_can_start(output, resume)
        dataset = read_dataset(data, ("train", "val"))
        spec = _announce(dataset, architecture.stride, max_side)
        torch.manual_seed(recipe.seed)
        checkpoint = start.checkpoint(spec, earlier, recipe)
        run = _Run(checkpoint, dataset, recipe, team, output)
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


def _announce(dataset: Dataset, stride: int, max_side: int | None) -> ModelSpec:
    """Say what was found and decided, and return the new model's spec."""
    spec, training = dataset.spec, dataset.splits["train"]
    log.info("%s\n%d classes: %s", dataset, len(spec.classes), ", ".join(spec.classes))
    if not max_side and (max_side := suggested_max_side(training)):
        log.info(
            "the photos are large for what is labelled in them, so the model shrinks them to "
            "--max-side %d, now and whenever it runs; give a larger value to keep more detail",
            max_side,
        )
    for note in (*dataset.notes, *dataset_warnings(dataset, stride, max_side)):
        log.info("note: %s", note)
    if np.count_nonzero(training.class_pixels.sum(axis=0)) < 2:
        raise InputError("the train split holds only one class; add images that show the others")
    sides = (max(size.shrunk(max_side)) for size in training.sizes)
    return replace(spec, max_side=max_side, trained_side=max(sides))


def _lessons(student: Checkpoint, dataset: Dataset, recipe: Recipe, team: Team) -> Lessons | None:
    if not recipe.unlabelled:
        return None
    teacher = recipe.teacher or DEFAULT_TEACHER
    return prepare_lessons(dataset, recipe.unlabelled, teacher, student, team)


class _Run:
    def __init__(
        self, checkpoint: Checkpoint, dataset: Dataset, recipe: Recipe, team: Team, output: Path
    ) -> None:
        self._spec, self._team, self._output = checkpoint.spec, team, output
        self._live_log = output.with_suffix(
            ".running.jsonl"
        )  # an earlier model's log stays till the end
        self._training, self._validation = dataset.splits["train"], dataset.splits["val"]
        self._lessons = _lessons(checkpoint, dataset, recipe, team)
        self._trainer = Trainer(checkpoint, self._lessons or self._training, recipe, team)
        names = [pair.name for pair in self._training.pairs]
        names += [each.name for each in self._lessons.entries] if self._lessons else []
        digest = hashlib.sha256(
            repr((names, self._training.class_pixels.tolist(), self._spec)).encode()
        )
        settings = {
            **asdict(checkpoint.fcn.architecture),
            **asdict(recipe),
            "unlabelled": bool(recipe.unlabelled),  # the fingerprint says which
            "max_side": self._spec.max_side,
            "the number of processes": team.size,
            "the data's fingerprint": digest.hexdigest()[:12],
        }
        self._progress = Progress({name: str(value) for name, value in settings.items()})
        self._title = f"{checkpoint.fcn.architecture} on {dataset.layout.root.name}"
        log.info(
            "training %s for %d epochs, on %s in %s%s",
            checkpoint.fcn.architecture,
            self._trainer.epochs,
            team.device,
            str(fastest_dtype(team.device)).removeprefix("torch."),
            f", in {team.size} processes" if team.size > 1 else "",
        )

    def resume(self) -> None:
        stored = self._team.from_leader(stored_progress(self._output) if self._team.leads else None)
        if stored is None:
            log.info("no epoch was finished, so the run starts from the first")
        else:
            self._progress.restore(self._trainer, stored, resume_path(self._output))
            log.info("resuming after epoch %d", len(self._progress.history))

    def finish(self) -> Trained | None:
        history, epochs, scores = self._progress.history, self._trainer.epochs, None
        interval = max(-(-epochs // VALIDATIONS), EPOCHS_A_VALIDATION)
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
            log.info("%s", line)
            self._write_log(self._live_log)
        shown = self._validation or self._training.part(slice(MAX_IMAGES_FROM_TRAIN))
        scores = scores or self._score(shown)
        return self._save(scores, shown) if self._team.leads else None

    def _keep_progress(self) -> None:
        if self._team.leads:
            self._progress.save(self._trainer, resume_path(self._output))

    def _save(self, scores: Scores, shown: Split) -> Trained:
        output, report = self._output, self._output.with_suffix(".html")
        earlier_model = Checkpoint(self._trainer.result, self._spec).save_keeping_the_old(output)
        for suffix in (".html", ".jsonl"):
            if earlier_model and output.with_suffix(suffix).exists():
                output.with_suffix(suffix).replace(earlier_model.with_suffix(suffix))
        self._write_log(output.with_suffix(".jsonl"))
        self._live_log.unlink(missing_ok=True)
        title = f"{self._title}, {'val' if self._validation else 'train'}"
        history, remark = self._progress.history, self._lessons.summary if self._lessons else ""
        write_report(report, title, scores, shown, self._segmenter(), history, remark)
        resume_path(output).unlink(missing_ok=True)
        if collapse := self._collapse(scores):
            raise CheckFailedError(
                f"{collapse}. It is kept as {output}, with its report in {report}"
            )
        return Trained(output, report, scores.accuracy if self._validation else None, earlier_model)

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
        if self._team.leads:
            write_bytes(
                path, "".join(f"{json.dumps(each)}\n" for each in self._progress.history).encode()
            )

    def _segmenter(self) -> Segmenter:
        return Segmenter(TorchEngine(self._trainer.result, self._spec))

    def _score(self, split: Split) -> Scores:
        """Each process takes its own images, so that every one counts once."""
        segment, team = self._segmenter(), self._team
        for statistics in self._trainer.result.buffers() if team.size > 1 else ():
            torch.distributed.broadcast(statistics, 0)  # each process has averaged its own
        places = range(team.rank, len(split), team.size)
        return Scores.of(team.gather(Scores.over(segment, split, places)))
