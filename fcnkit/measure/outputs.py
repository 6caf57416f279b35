"""The forms that a foreign network's output takes, and what each means as class scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fcnkit.core.errors import ModelError
from fcnkit.core.images import Floats
from fcnkit.core.sizes import Size

MAIN_OUTPUTS = ("out", "logits", "output", "seg", "scores", "pred", "mask")
LEAST_PROBABILITY = 1e-4  # fp16 holds this; a class that is less likely wins no pixel


@dataclass(frozen=True, kw_only=True)
class OutputForm:
    channels: int
    are_probabilities: bool  # log-probabilities are scores as they are
    is_resized: bool
    chosen: str | None = None  # which of several outputs

    @property
    def class_count(self) -> int:
        return max(self.channels, 2)

    @property
    def notes(self) -> list[str]:
        threshold = "0.5" if self.are_probabilities else "0 (a probability of 0.5)"
        said = {
            f"output: {self.chosen}, of several": self.chosen,
            f"output: one channel, which is class 1 above {threshold}": self.channels == 1,
            "output: resized bilinearly to the image's size": self.is_resized,
        }
        return [note for note, applies in said.items() if applies]

    def scores(self, output: Floats, size: Size) -> Floats:
        """In NumPy, so that it shares nothing with the graph that it checks."""
        output = output[:, None] if output.ndim == 3 else output
        if self.channels == 1:
            output = np.concatenate(
                [1 - output if self.are_probabilities else 0 * output, output], 1
            )
        for axis, new in zip((2, 3), size if self.is_resized else (), strict=False):
            old = output.shape[axis]
            far, near = np.modf(np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1))
            low, high = (output.take(near.astype(int) + step, axis, mode="clip") for step in (0, 1))
            output = low + (high - low) * far.astype(np.float32).reshape(-1, *[1] * (3 - axis))
        return np.log(np.maximum(output, LEAST_PROBABILITY)) if self.are_probabilities else output


def is_resized(trials: Sequence[tuple[Size, Size]]) -> bool:
    """From the sizes of some inputs and of their scores. Only scores at a stride can be resized."""
    strides = [
        (old, new) for image, scores in trials for old, new in zip(image, scores, strict=True)
    ]
    if all(old == new for old, new in strides):
        return False
    for stride in (2, 4, 8, 16, 32):
        if all(abs(old / stride - new) <= 1 for old, new in strides):
            return True
    if all(old * 2 == new for old, new in strides):
        return True
    image, scores = trials[0]
    raise ModelError(
        f"the network gives scores of {scores} for an image of {image}, which is no stride of 2 to "
        "32, so it is unclear where they lie; it must give NxCxHxW, with the classes first and no "
        "border cropped"
    )


def main_place(shapes: Sequence[Sequence[int]]) -> int:
    """Of several maps with no telling name: the first of the largest, if their classes agree."""
    areas = [shape[-2] * shape[-1] for shape in shapes]
    largest = [place for place, area in enumerate(areas) if area == max(areas)]
    channels = {(1, *shapes[place][1:-2])[-1] for place in largest}
    if len(channels) > 1:
        raise ModelError(
            f"the network gives maps of {[tuple(each) for each in shapes]}, and any may be the "
            "scores; make it return only those"
        )
    return largest[0]
