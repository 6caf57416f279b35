"""Adapting another network's output to class scores of the image's size.

Modules and ONNX graphs share this. `plain_graph` adapts the exported graph; `scores` adapts the
original's answer with other code, so that verification compares two independent results.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto

from fcnkit.core.errors import ModelError
from fcnkit.core.sizes import Size
from fcnkit.runtime.graph.edit import IMAGE, LOGITS, Writer, assemble, clear_notes, plain_ends

MAIN_OUTPUTS = ("out", "logits", "output", "seg", "scores", "pred", "mask")
TRIAL_SIZES = (Size(96, 128), Size(192, 160))  # the output's form is found by running these
LEAST_PROBABILITY = 1e-4  # fp16 holds this; a class that is less likely wins no pixel

Shape = Sequence[int]


@dataclass(frozen=True, kw_only=True)
class OutputForm:
    channels: int
    has_class_axis: bool = True
    are_probabilities: bool = False  # log-probabilities are scores as they are
    is_resized: bool = False
    chosen: str | None = None  # which of several outputs

    @classmethod
    def of(
        cls, shapes: Mapping[Size, Shape], are_probabilities: bool, chosen: str | None
    ) -> "OutputForm":
        """From the output's shape for each of some image sizes."""
        shape = next(iter(shapes.values()))
        return cls(
            channels=_channels(shape),
            has_class_axis=len(shape) == 4,
            are_probabilities=are_probabilities,
            is_resized=_is_resized({size: Size(*each[-2:]) for size, each in shapes.items()}),
            chosen=chosen,
        )

    @property
    def class_count(self) -> int:
        return max(self.channels, 2)

    @property
    def notes(self) -> list[str]:
        threshold = "0.5" if self.are_probabilities else "0 (a probability of 0.5)"
        notes = {
            f"output: {self.chosen}, of several": self.chosen,
            f"output: one channel, which is class 1 above {threshold}": self.channels == 1,
            "output: resized bilinearly to the image's size": self.is_resized,
        }
        return [note for note, applies in notes.items() if applies]

    def plain_graph(
        self,
        model: ModelProto,
        source: str,
        output: str,
        fixed: Size | None = None,
        one_image: bool = False,
    ) -> ModelProto:
        """The graph from tensor `source` to tensor `output`, with `image` in and `logits` out.

        A fixed size off the 32-pixel grid is cut out of a padded input.
        """
        clear_notes(model)
        front, back = Writer("fit"), Writer("scores")
        if fixed and fixed != fixed.padded():
            image = front.slice(IMAGE, [0, 0], list(fixed), [2, 3])
            padding = [0] * 6 + np.subtract(fixed.padded(), fixed).tolist()
            scores = back.op("Pad", self._write(back, output, image), back.constant(padding))
        else:
            image, scores = IMAGE, self._write(back, output, IMAGE)
        nodes = [*model.graph.node, *back.nodes]
        for node in nodes:
            node.input[:] = [{source: image, scores: LOGITS}.get(each, each) for each in node.input]
            node.output[:] = [LOGITS if each == scores else each for each in node.output]
        nodes = [*front.nodes, *nodes]
        inputs, outputs = plain_ends(self.class_count, fixed and fixed.padded(), one_image)
        constants = [*front.constants, *back.constants]
        return assemble(model, nodes, constants, inputs=inputs, outputs=outputs)

    def _write(self, graph: Writer, scores: str, image: str) -> str:
        if not self.has_class_axis:
            scores = graph.op("Unsqueeze", scores, graph.constant([1]))
        if self.channels == 1:
            if self.are_probabilities:
                background = graph.op("Sub", graph.constant(1, np.float32), scores)
            else:
                background = graph.op("Mul", scores, graph.constant(0, np.float32))
            scores = graph.op("Concat", background, scores, axis=1)
        if self.is_resized:
            parts = graph.op("Shape", scores, end=2), graph.op("Shape", image, start=2)
            sizes = graph.op("Concat", *parts, axis=0)
            scores = graph.op("Resize", scores, "", "", sizes, mode="linear")
        if self.are_probabilities:
            least = graph.constant(LEAST_PROBABILITY, np.float32)
            scores = graph.op("Log", graph.op("Clip", scores, least))
        return scores

    def scores(self, output: Any, size: Size, library: Any = np) -> Any:
        """Adapt an array of this `library`: NumPy, or torch, whose gradients are kept."""
        if not self.has_class_axis:
            output = output[:, None]
        if self.channels == 1:
            background = 1 - output if self.are_probabilities else 0 * output
            output = library.concatenate([background, output], 1)
        if self.is_resized and library is np:
            output = _resize_rows(output.swapaxes(2, 3), size.width).swapaxes(2, 3)
            output = _resize_rows(output, size.height)
        elif self.is_resized:
            output = library.nn.functional.interpolate(output, tuple(size), mode="bilinear")
        return library.log(output.clip(min=LEAST_PROBABILITY)) if self.are_probabilities else output


def could_be_probabilities(output: Any) -> bool:
    """With room for rounding, as after a resize."""
    return bool(output.min() >= -0.01 and output.max() <= 1.01)


def main_output_index(shapes: Sequence[Shape]) -> int:
    """Of several outputs with no usual name: the first of the largest, if their classes agree."""
    areas = [shape[-2] * shape[-1] for shape in shapes]
    largest = [index for index, area in enumerate(areas) if area == max(areas)]
    if len({_channels(shapes[index]) for index in largest}) > 1:
        raise ModelError(
            f"the network gives maps of {[tuple(each) for each in shapes]}, and any may be the "
            "scores; make it return only those"
        )
    return largest[0]


def _channels(shape: Shape) -> int:
    return shape[1] if len(shape) == 4 else 1


def _is_resized(output_sizes: dict[Size, Size]) -> bool:
    """Only scores at a stride, or at twice the image's size, can be resized."""
    sides = [pair for sizes in output_sizes.items() for pair in zip(*sizes, strict=True)]
    if all(old == new for old, new in sides):
        return False
    is_strided = any(
        all(abs(old / stride - new) <= 1 for old, new in sides) for stride in (2, 4, 8, 16, 32)
    )
    if is_strided or all(old * 2 == new for old, new in sides):
        return True
    image, scores = next(iter(output_sizes.items()))
    raise ModelError(
        f"the network gives scores of {scores} for an image of {image}, which is no stride of 2 to "
        "32, so it is unclear where they lie; it must give NxCxHxW, with the classes first and no "
        "border cropped"
    )


def _resize_rows(scores: Any, rows: int) -> Any:
    """Linear interpolation, with align_corners=False."""
    old = scores.shape[2]
    positions = np.clip((np.arange(rows) + 0.5) * old / rows - 0.5, 0, old - 1)
    above = positions.astype(int)
    low, high = scores[:, :, above], scores[:, :, np.minimum(above + 1, old - 1)]
    return low + (high - low) * (positions - above).astype(np.float32)[:, None]
