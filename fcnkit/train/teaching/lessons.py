"""The labelled and unlabelled images as one set, with what the teacher makes of each."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from fcnkit.core.errors import CheckFailedError, InputError
from fcnkit.core.image_files import read_image
from fcnkit.core.images import Pixels, resize_image
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOID
from fcnkit.data.dataset import Dataset
from fcnkit.data.split import Split
from fcnkit.data.unlabelled import Unlabelled, gather_unlabelled
from fcnkit.models import Checkpoint
from fcnkit.models.reference import standardise
from fcnkit.train.distributed import Team
from fcnkit.train.teaching.features import FeatureCache, read_features
from fcnkit.train.teaching.probe import CONFIDENT, Probe, fit_probe, score_probe

LABELLED_SHARE = 1 / 3  # of an epoch, roughly; the labelled images are repeated to make it up
LEAD_OVER_GUESSING = 0.1  # of mIoU, over giving every pixel the commonest class
_RIVAL_SIDE = 384

log = logging.getLogger("fcnkit")


@dataclass
class Lessons:
    """Without a probe, the unlabelled images are all void, which is enough for distillation."""

    labelled: Split
    unlabelled: Unlabelled
    probe: Probe | None = None
    entries: list[Path] = field(default_factory=list)  # features: of the labelled, then the rest
    counts: list[NDArray[np.int64]] = field(default_factory=list)  # each unlabelled image's classes
    summary: str = ""

    def __post_init__(self) -> None:
        known, unknown = len(self.labelled), len(self.unlabelled.paths)
        repeats = max(round(unknown * LABELLED_SHARE / (1 - LABELLED_SHARE) / known), 1)
        self._order = [*range(known)] * repeats + [*range(known, known + unknown)]

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> tuple[Pixels, Pixels]:
        place = self._order[index] - len(self.labelled)
        if place < 0:
            return self.labelled[self._order[index]]
        image = read_image(self.unlabelled.paths[place], self.labelled.spec.value_range)
        image = resize_image(image, size := self.unlabelled.sizes[place])
        if not self.probe:
            return image, np.full(size, VOID, np.uint8)
        return image, self.probe.labels(self.features(index), size, CONFIDENT)

    def features(self, index: int) -> Tensor:
        return read_features(self.entries[self._order[index]])

    @property
    def sizes(self) -> Sequence[Size]:
        sizes = [*self.labelled.sizes, *self.unlabelled.sizes]
        return [sizes[place] for place in self._order]

    @property
    def class_pixels(self) -> NDArray[np.int64]:
        known = self.labelled.class_pixels
        rest = self.counts or np.zeros((len(self.unlabelled.paths), known.shape[1]), np.int64)
        return np.concatenate([known, rest])[self._order]


def prepare_lessons(
    dataset: Dataset, source: Path, teacher: str, student: Checkpoint, team: Team
) -> Lessons:
    training, validation = dataset.splits["train"], dataset.splits["val"]
    if not validation:
        raise InputError("--unlabelled needs validation images to judge its teacher; label more")
    features = FeatureCache(teacher, team.device)
    unlabelled = gather_unlabelled(source, dataset)
    log.info("%s", unlabelled)
    probe = fit_probe(features, training, "fitting the teacher")
    scores = score_probe(probe, features, validation)
    miou = scores.accuracy.miou
    log.info("the teacher, %s with one linear layer: mIoU %.1f%% on val", teacher, 100 * miou)
    _require_a_lead(miou, scores.confusion.counts.sum(axis=1), student, training, validation)

    if team.size > 1:  # each process fills its part of the machine's cache
        for path in unlabelled.paths[team.rank % team.local_size :: team.local_size]:
            features.entry(read_image(path, training.spec.value_range))
    lessons = Lessons(training, unlabelled, probe, [features.entry(image) for image, _ in training])
    for path, size in tqdm(
        [*zip(unlabelled.paths, unlabelled.sizes, strict=True)],
        "labelling",
        leave=False,
        disable=None,
    ):
        lessons.entries.append(features.entry(read_image(path, training.spec.value_range)))
        labels = probe.labels(read_features(lessons.entries[-1]), size, CONFIDENT)
        lessons.counts.append(np.bincount(labels.ravel(), minlength=256)[: len(scores.classes)])
    log.info("the teacher looked at %d images; the rest were in its cache", features.computed)
    lessons.summary = (
        f"Trained on {len(training)} labelled images and {len(unlabelled.paths)} model-labelled by "
        f"{Path(teacher).name}, which scores {miou:.1%} mIoU on val."
    )
    return lessons


def _require_a_lead(
    miou: float, truth: NDArray[np.int64], student: Checkpoint, training: Split, validation: Split
) -> None:
    """A teacher must beat guessing, and the student's own backbone used in the same way."""
    rival, least = (
        "guessing the commonest class",
        truth.max() / truth.sum() / np.count_nonzero(truth),
    )
    if miou >= least + LEAD_OVER_GUESSING:
        backbone = student.fcn.backbone.eval()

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
