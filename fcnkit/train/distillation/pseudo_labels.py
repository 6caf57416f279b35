"""A student's training set: true masks, the teacher's masks of other images, and its targets."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from fcnkit.core.confusion import Confusion
from fcnkit.core.errors import CheckFailedError, InputError
from fcnkit.core.images.arrays import Pixels, resize_image
from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.data.dataset import Dataset
from fcnkit.data.split import Split
from fcnkit.data.unlabelled import Unlabelled, gather_unlabelled
from fcnkit.models import Checkpoint, TrainableNetwork
from fcnkit.train.distillation.loss import SoftLabels, SoftLabelsAndFeatures
from fcnkit.train.distillation.targets import TargetCache, read_labels, read_planes
from fcnkit.train.distillation.teacher import teacher_for
from fcnkit.train.distributed import World
from fcnkit.train.examples import TrainingSet
from fcnkit.train.objective import Teacher
from fcnkit.train.recipe import FROZEN_BACKBONE, Preset

LEAD_OVER_GUESSING = 0.1  # of mIoU, over giving every pixel the commonest class
MAX_SCORED_IMAGES = 200
SAMPLED_IMAGES = 64  # for the mean and spread of the teacher's features
SAMPLED_CELLS = 1024  # of each
# No copy-paste: the teacher's features describe each object in its own scene.
STUDENT = Preset(
    batch_size=16, length=2800, scales=(0.75, 1.33), copy_paste=False,
    frozen_stride=8, half_rate_stride=16, head_epochs=1,
)  # fmt: skip
# It has been trained on the labelled images already, and frozen it would gain nothing more.
TRANSFORMER_STUDENT = replace(
    FROZEN_BACKBONE, batch_size=8, min_epochs=3, frozen_stride=16, fine_tunes_transformer=True,
    new_crops_share=1,
)  # fmt: skip

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Distillation:
    unlabelled: Path | None  # a folder of images, or a video
    teacher: str | None = None  # see `teacher_for`


@dataclass(kw_only=True)
class PseudoLabelled(TrainingSet):
    entries: list[Path]  # in the cache: of the labelled images, then of the rest
    counts: list[NDArray[np.int64]]  # the pixels of each class, in each unlabelled image
    student_learns_features: bool

    @classmethod
    def by(
        cls, teacher: TargetCache, student: TrainableNetwork, split: Split, unlabelled: Unlabelled
    ) -> "PseudoLabelled":
        pictures = _pictures(split, unlabelled)
        entries = [
            _entry(teacher, path, size, split.spec)
            for path, size in tqdm(pictures, "labelling", leave=False, disable=None)
        ]
        counts = [
            np.bincount(read_labels(entry, size).ravel(), minlength=256)[: len(split.spec.classes)]
            for entry, size in zip(entries[len(split) :], unlabelled.sizes, strict=True)
        ]
        learns = student.linear_scores is None
        return cls(
            split, unlabelled, entries=entries, counts=counts, student_learns_features=learns
        )

    def loss_for(self, student: TrainableNetwork) -> Teacher:
        if not self.student_learns_features:
            return SoftLabels()
        some = self.entries[:: -(-len(self.entries) // SAMPLED_IMAGES)]
        every_cell = (read_planes(entry).flatten(1) for entry in some)
        cells = [each[:, :: -(-each.shape[1] // SAMPLED_CELLS)].clone() for each in every_cell]
        features = torch.cat(cells, dim=1)[len(self.labelled.spec.classes) :]
        return SoftLabelsAndFeatures(student.backbone.channels, features)

    def pseudo_labels(self, index: int, size: Size) -> Pixels:
        return read_labels(self.entries[self.order[index]], size)

    def teacher_targets(self, index: int) -> Tensor:
        count = None if self.student_learns_features else len(self.labelled.spec.classes)
        return read_planes(self.entries[self.order[index]], count)

    def pseudo_label_pixels(self) -> NDArray[np.int64]:
        return np.array(self.counts, np.int64).reshape(-1, len(self.labelled.spec.classes))

    @property
    def names(self) -> list[str]:
        return [*super().names, *(f"{each.parent.name}/{each.name}" for each in self.entries)]


def pseudo_label(
    dataset: Dataset, distillation: Distillation, student: Checkpoint, world: World
) -> tuple[PseudoLabelled, str]:
    """The training set, and a sentence on it for the report."""
    training, validation = dataset.splits["train"], dataset.splits["val"]
    if not validation:
        raise InputError("a teacher is scored on validation images, and there are none; label more")
    unlabelled = Unlabelled()
    if distillation.unlabelled:
        unlabelled = gather_unlabelled(distillation.unlabelled, dataset, student.spec.scale)
        log.info("%s", unlabelled)
    teacher = teacher_for(student, distillation.teacher, training, world)
    cache = TargetCache(teacher, world.device)
    miou = _checked_score(cache, validation)

    if world.size > 1:  # each process fills its part of the machine's cache
        pictures = _pictures(training, unlabelled)
        for path, size in pictures[world.rank % world.local_size :: world.local_size]:
            _entry(cache, path, size, training.spec)
    examples = PseudoLabelled.by(cache, student.trainable, training, unlabelled)
    log.info("the teacher looked at %d images; the rest were in its cache", cache.computed)
    return examples, (
        f"Trained on {len(training)} labelled images and {len(unlabelled.paths)} model-labelled "
        f"ones, with a teacher that scores {miou:.1%} mIoU on val."
    )


def _pictures(split: Split, unlabelled: Unlabelled) -> list[tuple[Path, Size]]:
    paths = [*(pair.image for pair in split.pairs), *unlabelled.paths]
    return list(zip(paths, [*split.sizes, *unlabelled.sizes], strict=True))


def _entry(teacher: TargetCache, path: Path, size: Size, spec: ModelSpec) -> Path:
    """At the size that the student gets, where objects are as large as the teacher knows them."""
    return teacher.entry(resize_image(read_image(path, spec), size))


def _checked_score(teacher: TargetCache, validation: Split) -> float:
    confusion = Confusion(len(validation.spec.classes))
    part = validation.part(slice(None, None, -(-len(validation) // MAX_SCORED_IMAGES)))
    for image, truth in tqdm(part, "scoring the teacher", leave=False, disable=None):
        confusion.add(truth, read_labels(teacher.entry(image), Size(*truth.shape), only_sure=False))
    log.info("the teacher, on enlarged images: mIoU %.1f%% on val", 100 * confusion.miou)
    areas = confusion.counts.sum(axis=1)
    guessing = areas.max() / areas.sum() / np.count_nonzero(areas)
    if confusion.miou < guessing + LEAD_OVER_GUESSING:
        raise CheckFailedError(
            f"the teacher is too weak to help on this data: it scores {confusion.miou:.1%} mIoU on "
            f"val, and guessing the commonest class {guessing:.1%}; label more images, or train "
            "without --unlabelled and --teacher"
        )
    return confusion.miou
