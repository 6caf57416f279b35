"""Fitting the teacher on the labelled images, and letting it label the others."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from fcnkit.core.errors import CheckFailedError, InputError
from fcnkit.core.images.arrays import Pixels, resize_image
from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import Size
from fcnkit.data.dataset import Dataset
from fcnkit.data.split import Split
from fcnkit.data.unlabelled import gather_unlabelled
from fcnkit.models import Checkpoint
from fcnkit.models.reference import standardise
from fcnkit.train.distillation.features import DEFAULT_TEACHER, FeatureCache, read_features
from fcnkit.train.distillation.linear_probe import CONFIDENT, LinearProbe, fit_probe, score_probe
from fcnkit.train.distributed import World
from fcnkit.train.examples import TrainingSet
from fcnkit.train.recipe import Preset

LEAD_OVER_GUESSING = 0.1  # of mIoU, over giving every pixel the commonest class
_RIVAL_SIDE = 384
# No copy-paste: the teacher's features describe each object in its own scene.
STUDENT = Preset(
    batch_size=16, length=2800, scales=(0.75, 1.33), copy_paste=False,
    frozen_stride=8, half_rate_stride=16, head_epochs=1,
)  # fmt: skip

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Distillation:
    unlabelled: Path  # a folder of images, or a video
    teacher: str | None = None  # a DINOv2 model's name on the hub, or its folder


@dataclass(kw_only=True)
class PseudoLabelled(TrainingSet):
    probe: LinearProbe
    entries: list[Path]  # in the feature cache: of the labelled images, then of the rest
    counts: list[NDArray[np.int64]]  # the pixels of each class, in each unlabelled image
    summary: str

    def pseudo_labels(self, index: int, size: Size) -> Pixels:
        return self.probe.labels(self.teacher_targets(index), size, CONFIDENT)

    def teacher_targets(self, index: int) -> Tensor:
        return read_features(self.entries[self.order[index]])

    def pseudo_label_pixels(self) -> NDArray[np.int64]:
        return np.reshape(self.counts, (-1, len(self.labelled.spec.classes)))

    @property
    def names(self) -> list[str]:
        return [*super().names, *(each.name for each in self.entries)]


def pseudo_label(
    dataset: Dataset, distillation: Distillation, student: Checkpoint, world: World
) -> PseudoLabelled:
    training, validation = dataset.splits["train"], dataset.splits["val"]
    if not validation:
        raise InputError("--unlabelled needs validation images to score its teacher; label more")
    teacher = distillation.teacher or DEFAULT_TEACHER
    features = FeatureCache(teacher, world.device)
    unlabelled = gather_unlabelled(distillation.unlabelled, dataset, student.spec.scale)
    log.info("%s", unlabelled)
    probe = fit_probe(features, training, "fitting the teacher")
    scores = score_probe(probe, features, validation)
    miou = scores.accuracy.miou
    log.info("the teacher, %s with one linear layer: mIoU %.1f%% on val", teacher, 100 * miou)
    _require_a_lead(miou, scores.confusion.counts.sum(axis=1), student, training, validation)

    if world.size > 1:  # each process fills its part of the machine's cache
        for path in unlabelled.paths[world.rank % world.local_size :: world.local_size]:
            features.entry(read_image(path, training.spec))
    entries, counts = [features.entry(image) for image, _ in training], []
    for path, size in tqdm(
        [*zip(unlabelled.paths, unlabelled.sizes, strict=True)],
        "labelling",
        leave=False,
        disable=None,
    ):
        entries.append(features.entry(read_image(path, training.spec)))
        labels = probe.labels(read_features(entries[-1]), size, CONFIDENT)
        counts.append(np.bincount(labels.ravel(), minlength=256)[: len(scores.classes)])
    log.info("the teacher looked at %d images; the rest were in its cache", features.computed)
    summary = (
        f"Trained on {len(training)} labelled images and {len(unlabelled.paths)} model-labelled by "
        f"{Path(teacher).name}, which scores {miou:.1%} mIoU on val."
    )
    return PseudoLabelled(
        training, unlabelled, probe=probe, entries=entries, counts=counts, summary=summary
    )


def _require_a_lead(
    miou: float, truth: NDArray[np.int64], student: Checkpoint, training: Split, validation: Split
) -> None:
    """A teacher must beat guessing, and the student's own backbone used in the same way."""
    rival = "guessing the commonest class"
    least = truth.max() / truth.sum() / np.count_nonzero(truth)
    if miou >= least + LEAD_OVER_GUESSING:
        backbone = student.trainable.backbone.eval()

        @torch.no_grad()
        def own_features(image: Pixels) -> Tensor:
            small = resize_image(image, Size(*image.shape[:2]).shrunk(_RIVAL_SIDE).padded())
            found = backbone(standardise(torch.tensor(small).permute(2, 0, 1)[None], student.spec))
            coarse = functional.interpolate(found[32], scale_factor=2, mode="bilinear")
            return torch.cat([found[16], coarse], dim=1)[0]

        probe = fit_probe(own_features, training, "fitting the student's backbone")
        rival = "the student's own frozen backbone"
        least = score_probe(probe, own_features, validation).accuracy.miou
        log.info("%s: mIoU %.1f%% on val", rival, 100 * least)
        if miou > least:
            return
    raise CheckFailedError(
        f"the teacher is too weak to help on this data: it scores {miou:.1%} mIoU on val, and "
        f"{rival} {least:.1%}. Thin regions and images unlike photographs defeat it; drop "
        "--unlabelled, or try a larger --teacher"
    )
