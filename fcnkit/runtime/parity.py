"""The gate that decides whether masks match PyTorch's. docs/export.md gives the reasons."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fcnkit.core.confusion import Confusion
from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.spec import ModelSpec


class Gate(NamedTuple):
    rounding: float  # a smaller lead, as a share of the image's largest score, is a tie
    pixel_agreement: float
    class_iou: float
    clear_differences: float = 0  # the share of pixels that may differ though they are no tie
    # INT8 moves specks about, so it holds the IoU only of classes with so many pixels.
    least_pixels: int = 0
    least_clear_pixels: int = 0

    def allowing(self, unstable: float, pixels: int) -> "Gate":
        """For a graph whose own noise changes that share of the pixels, or a smaller class."""
        return self._replace(
            pixel_agreement=min(self.pixel_agreement, 1 - NOISE_MARGIN * unstable),
            least_pixels=max(self.least_pixels, int(unstable * pixels)),
        )


GATES = {
    "fp32": Gate(5e-5, 0.999, 0.99),
    "fp16": Gate(1e-2, 0.995, 0.95),
    # Rounding moves the default network's boundaries, which changes 2e-5 of a photo's clear pixels.
    "bf16": Gate(5e-2, 0.97, 0.8, clear_differences=1e-4, least_clear_pixels=64),
    # For an INT8 file's probes, in which export has set the leads within its noise to zero.
    "int8": Gate(1e-3, 0.95, 0.25, least_pixels=256),
}
INT8_AGAINST_PYTORCH = Gate(2e-2, 0.95, 0.5, clear_differences=0.02, least_clear_pixels=64)
# A class of a few pixels cannot hold an IoU; so many may change hands, each still only at a tie.
TIED_PIXELS = 8
NOISE_MARGIN = 2  # times `Answer.unstable`, which is one draw of the noise


@dataclass(frozen=True)
class Answer:
    """The reference's masks, and by how much each pixel's best score leads its second best."""

    masks: Pixels
    leads: Floats  # as a share of the image's largest score
    unstable: float = 0  # of an INT8 graph: the share of pixels that its own rounding noise changes


class Parity:
    """Gathers comparisons, then gives the measurements and the verdict."""

    def __init__(self, spec: ModelSpec, gate: Gate | None = None) -> None:
        self._spec = spec
        self._gate = gate or GATES[spec.precision]
        self._confusion = Confusion(len(spec.classes))
        self._clear_pixels = np.zeros(256, np.int64)  # by class
        self.other_faults: list[str] = []  # found by whoever gathers the comparisons
        self.pixels = 0
        self.clear_differences = 0
        self.score_error: float | None = None

    def add(self, answer: Answer, masks: Pixels) -> None:
        self.pixels += masks.size
        self._confusion.add(answer.masks, masks)
        self._gate = self._gate.allowing(answer.unstable, masks.size)
        tied = answer.leads <= self._gate.rounding
        self._clear_pixels += np.bincount(answer.masks[~tied], minlength=256)
        self.clear_differences += int(np.count_nonzero((answer.masks != masks) & ~tied))

    def add_scores(self, reference: Floats, scores: Floats, largest: float = 0) -> None:
        error = np.abs(scores - reference).max() / max(np.abs(reference).max(), largest, 1e-30)
        self.score_error = max(self.score_error or 0.0, float(np.nan_to_num(error, nan=1.0)))

    @property
    def pixel_agreement(self) -> float:
        return float(self._confusion.intersections.sum() / max(self.pixels, 1))

    @property
    def iou(self) -> dict[str, float]:
        return {self._spec.classes[label]: iou for label, iou in self._confusion.iou.items()}

    @property
    def conclusive(self) -> bool:
        return bool(np.count_nonzero(self._clear_pixels) > 1)

    @property
    def faults(self) -> list[str]:
        """Why the gate is not passed; empty if it is."""
        gate, faults = self._gate, list(self.other_faults)
        if self.clear_differences > gate.clear_differences * self.pixels:
            faults.append(
                f"{self.clear_differences:,} of {self.pixels:,} pixels differ where PyTorch's "
                "choice is clear"
            )
        if self.pixel_agreement < gate.pixel_agreement:
            faults.append(
                f"{self.pixel_agreement:.3%} of pixels agree, and {gate.pixel_agreement:.1%} must"
            )
        moved = self._confusion.unions - self._confusion.intersections
        weak = [
            f"{self._spec.classes[label]} {iou:.1%}"
            for label, iou in self._confusion.iou.items()
            if iou < gate.class_iou
            and moved[label] > TIED_PIXELS
            and self._confusion.counts[label].sum() >= gate.least_pixels
            and self._clear_pixels[label] >= gate.least_clear_pixels
        ]
        if weak:
            faults.append(f"IoU is under {gate.class_iou:.0%} for {', '.join(weak)}")
        if self.score_error is not None and self.score_error > gate.rounding:
            faults.append(
                f"scores are off by {self.score_error:.1e} of the largest, and "
                f"{gate.rounding:.0e} is allowed"
            )
        if not faults and not self.conclusive:
            faults.append("inconclusive: PyTorch finds only one class in these inputs")
        return faults
