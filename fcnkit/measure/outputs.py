"""The forms that a foreign network's output takes, and what each means as class scores."""

from dataclasses import dataclass

import numpy as np

from fcnkit.runtime.images import Floats
from fcnkit.runtime.sizes import Size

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
