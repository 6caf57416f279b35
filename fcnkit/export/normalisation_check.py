"""`--check-on`: a wrong normalisation passes every parity check, so it is tried against labels."""

import copy
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np

from fcnkit.core.confusion import Confusion
from fcnkit.core.errors import CheckFailedError
from fcnkit.core.images.arrays import Pixels, own_rgb
from fcnkit.core.spec import CHANNEL_ORDERS, IMAGENET, Normalisation
from fcnkit.data.dataset import read_for_scoring
from fcnkit.data.options import DataOptions
from fcnkit.importers.source import Source
from fcnkit.measure.drop import Drop, Overlaps, mean_iou
from fcnkit.runtime.engines.base import Engine, FinishedRun, Run
from fcnkit.runtime.segmenter import Segmenter

IMAGES = 12
FIRST_IMAGES = 4  # a rival that is behind after these is not run on the rest
CLEAR_GAIN = 0.02  # of mIoU; its 95% interval must lie above 0 too
_BYTE = 1 / 255
_CAFFE_MEAN = tuple(level * _BYTE for level in (122.679, 116.669, 104.007))
# The mean and std of red, green and blue.
_USUAL = (
    (IMAGENET.mean, IMAGENET.std),
    ((0.0,) * 3, (1.0,) * 3),
    ((0.5,) * 3, (0.5,) * 3),
    ((0.0,) * 3, (_BYTE,) * 3),
    (_CAFFE_MEAN, (_BYTE,) * 3),
)

Samples = list[tuple[Pixels, Pixels]]  # each image, and its truth


def check_normalisation(source: Source, data: Path) -> str:
    """Refuse if another usual one is clearly better. Returns a note of what was found."""
    spec = source.spec
    (split,) = read_for_scoring(DataOptions(data), "val", spec).splits.values()
    places = np.linspace(0, len(split) - 1, min(IMAGES, len(split))).round().astype(int)
    samples = [split[place] for place in places.tolist()]
    chosen = Normalisation(tuple(spec.mean), tuple(spec.std), spec.channels)
    own, rivals = _overlaps(source, chosen, samples), _rivals(chosen)
    ahead = {}
    for rival in rivals:
        first = _overlaps(source, rival, samples[:FIRST_IMAGES])
        if _miou(first) > _miou(own[:FIRST_IMAGES]) - CLEAR_GAIN:
            ahead[rival] = [*first, *_overlaps(source, rival, samples[FIRST_IMAGES:])]
    scored = f"on {len(samples)} images of {data}, mIoU is {_miou(own):.1%}"
    for rival, overlaps in sorted(ahead.items(), key=lambda each: -_miou(each[1])):
        loss = Drop.between(np.array(overlaps), np.array(own))
        if loss.miou >= CLEAR_GAIN and loss.interval[0] > 0:
            raise CheckFailedError(
                f"{scored} with the model's input as {_as_options(chosen)}, and "
                f"{_miou(overlaps):.1%} with another; export it with {_as_options(rival)}"
            )
    pixels = np.sum(own, axis=0)[2]
    if (present := np.count_nonzero(pixels)) > 1:
        one_class = pixels.max() / pixels.sum() / present
        if _miou(own) <= one_class:
            raise CheckFailedError(
                f"{scored}, which one class for every pixel would match, and no usual "
                "normalisation is clearly better; check --mean, --std, and the order of --classes"
            )
    return f"checked: {scored}, and none of {len(rivals)} other normalisations is clearly better"


def _rivals(chosen: Normalisation) -> list[Normalisation]:
    """Code that reads BGR may or may not have reversed its numbers."""
    found = [chosen]
    for (mean, std), channels in itertools.product([chosen[:2], *_USUAL], CHANNEL_ORDERS):
        for step in (1, -1) if channels == "bgr" else (1,):
            rival = Normalisation(mean[::step], std[::step], channels)
            if not any(
                each.channels == channels and np.allclose(each[:2], rival[:2], rtol=1e-3)
                for each in found
            ):
                found.append(rival)
    return found[1:]


def _as_options(normalisation: Normalisation) -> str:
    mean, std = (
        ",".join(f"{part:.6g}" for part in (each if len(set(each)) > 1 else each[:1]))
        for each in normalisation[:2]
    )
    return f"--mean {mean} --std {std} --{normalisation.channels}"


def _overlaps(source: Source, normalisation: Normalisation, samples: Samples) -> list[Overlaps]:
    variant = copy.copy(source)
    variant.spec = replace(source.spec, **normalisation._asdict())
    segment, rows = Segmenter(_SourceEngine(variant)), []
    for image, truth in samples:
        confusion = Confusion(len(source.spec.classes))
        confusion.add(truth, segment(image).mask)
        counts = confusion.intersections, confusion.unions, confusion.counts.sum(axis=1)
        rows.append(np.array(counts))
    return rows


def _miou(overlaps: list[Overlaps]) -> float:
    return float(mean_iou(np.sum(overlaps, axis=0)))


class _SourceEngine(Engine):
    """So that images are resized or tiled as they will be for the exported model."""

    name = description = "the original"

    def __init__(self, source: Source) -> None:
        self._source, self.spec = source, replace(source.spec, raw=False, extra=None)

    def _start(self, images: Pixels, bgr: bool, overlap: bool) -> Run:
        rgb = own_rgb(images, bgr)
        return FinishedRun(self._source.scores(rgb).argmax(axis=1).astype(np.uint8), rgb)
