"""The last upsampling and argmax, without the full-size scores. `score_mask` does a bilinear one.

A learned kernel is split into its best bilinear fit and a remainder. With the fit, a class's scores
inside a cell are weighted means of four corner values, so they lie between the least and the
greatest of them. The remainder can move a score by at most its norm times that of the cell's
inputs, so the bounds are widened by that much. A class whose greatest is below another's least
cannot win anywhere in the cell. Most cells are left with one class and are filled without
arithmetic; the rest have two or three. The mask is exact.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.sizes import Size
from fcnkit.runtime.enlarge import enlarge_mask
from fcnkit.runtime.graph.edit import Writer, assemble, empty_model, tensor_info
from fcnkit.runtime.graph.head import Head
from fcnkit.runtime.score_mask import mask_from_scores

_SCORES_AT_ONCE = 1 << 16  # 256 kB, which stays in the cache

# A class and some cells' numbers, to its scores there: [cell, pixel of the cell].
ClassScores = Callable[[int, NDArray[np.intp]], Floats]
# Makes a call that runs a small graph on one thread, and gives its outputs.
GraphLoader = Callable[[ModelProto], Callable[..., Any]]


def cpu_head(head: Head, load: GraphLoader) -> "BilinearHead | LearnedHead":
    return BilinearHead(head.stride) if head.kernel is None else LearnedHead(head, load)


class BilinearHead:
    def __init__(self, stride: int) -> None:
        self.stride = stride

    def __call__(self, scores: Floats, run_size: Size, size: Size) -> Pixels:
        """[C, h, w] scores of a padded image of `run_size`, to class ids of `size`."""
        return mask_from_scores(scores, self.stride, run_size, size)

    def samples(self, scores: Floats) -> Floats:
        """The full-size scores at the centre of each coarse one."""
        return scores


class LearnedHead:
    """With the methods of `BilinearHead`."""

    def __init__(self, head: Head, load: GraphLoader) -> None:
        assert head.kernel is not None
        self.stride, self._product = head.stride, _matrix_product(load)
        far = (np.arange(head.stride, dtype=np.float32) + 0.5) / head.stride
        along = np.stack([1 - far, far])
        bilinear = np.kron(along, along).astype(np.float32)  # [corner, pixel of the cell]
        inputs, classes = 4 * head.classes, head.classes
        by_class = head.kernel.reshape(inputs, -1, classes).transpose(2, 0, 1)
        self._kernels = np.ascontiguousarray(by_class, np.float32)  # [class, input, pixel]
        self._bias = np.zeros(classes, np.float32) + (0 if head.bias is None else head.bias)
        fit = self._kernels @ np.linalg.pinv(bilinear)  # [class, input, corner]
        self._fit = fit.transpose(2, 0, 1).reshape(inputs, inputs).copy()
        pairs = zip(self._kernels, fit, strict=True)
        rests = (np.linalg.norm(kernel - part @ bilinear, axis=0) for kernel, part in pairs)
        self._remainders = np.array([rest.max() for rest in rests])

    def __call__(self, scores: Floats, run_size: Size, size: Size) -> Pixels:
        _, height, width = scores.shape
        stride = self.stride
        least, greatest, class_scores = self._bounds(scores[:, None])
        can_win = greatest >= least.max(axis=0)
        numbers = np.arange(len(can_win), dtype=np.uint8)[:, None]
        sole = (can_win * numbers).max(axis=0).reshape(height + 1, width + 1)
        mask = sole.repeat(stride, axis=1).repeat(stride, axis=0)

        contested = (can_win.sum(axis=0, dtype=np.uint8) > 1).nonzero()[0]
        labels = self._contest(can_win[:, contested], contested, class_scores)
        row, column = np.unravel_index(contested, sole.shape)
        cells = mask.reshape(height + 1, stride, width + 1, stride)
        cells[row, :, column] = labels.reshape(-1, stride, stride)
        mask = mask[stride // 2 :, stride // 2 :]
        return enlarge_mask(mask[: run_size.height, : run_size.width], size)

    def samples(self, scores: Floats) -> Floats:
        inputs = _neighbourhoods(scores.astype(np.float32).transpose(1, 0, 2, 3))[:, :, 1:, 1:]
        sampled = self._product(self._kernels[..., 0].copy(), inputs.reshape(len(inputs), -1))
        return (sampled + self._bias[:, None]).reshape(-1, *inputs.shape[1:]).transpose(1, 0, 2, 3)

    def _contest(
        self, can_win: NDArray[np.bool_], cells: NDArray[np.intp], class_scores: ClassScores
    ) -> Pixels:
        pixels = self.stride**2
        best = np.full((len(cells), pixels), -np.inf, np.float32)
        labels = np.zeros(best.shape, np.uint8)
        step = _SCORES_AT_ONCE // pixels
        for label in np.flatnonzero(can_win.any(axis=1)).tolist():
            entries = can_win[label].nonzero()[0]
            for first in range(0, len(entries), step):
                rows = entries[first : first + step]
                challenger, holder = class_scores(label, cells[rows]), best[rows]
                # Labels rise, so a maximum records the latest winner; a tie stays with the first.
                labels[rows] = np.maximum(labels[rows], (challenger > holder) * np.uint8(label))
                best[rows] = np.maximum(challenger, holder, out=holder)
        return labels

    def _bounds(self, planes: Floats) -> tuple[Floats, Floats, ClassScores]:
        neighbourhoods = _neighbourhoods(planes)
        inputs = neighbourhoods.reshape(len(neighbourhoods), -1)
        corners = self._product(self._fit, inputs).reshape(2, 2, -1, *neighbourhoods.shape[1:])
        # The outer half of a border cell, where all classes fade to a tie, is cropped off: move
        # its corners in to the image's edge.
        for pair in (corners, corners.swapaxes(0, 1).swapaxes(4, 5)):
            pair[0, ..., 0, :] = pair[..., 0, :].mean(axis=0)
            pair[1, ..., -1, :] = pair[..., -1, :].mean(axis=0)
        corners = corners.reshape(4, len(planes), -1) + self._bias[:, None]
        corners -= corners.max(axis=1, keepdims=True)
        slack = self._remainders[:, None] * np.sqrt(np.einsum("ic,ic->c", inputs, inputs))

        def class_scores(label: int, cells: NDArray[np.intp]) -> Floats:
            return self._product(inputs.T[cells], self._kernels[label]) + self._bias[label]

        return corners.min(axis=0) - slack, corners.max(axis=0) + slack, class_scores


def _neighbourhoods(planes: Floats) -> Floats:
    """[C, N, h, w] to [4 * C, N, h + 1, w + 1]: each cell's four corners, zero outside."""
    grid = np.pad(planes, ((0, 0), (0, 0), (1, 1), (1, 1)))
    shifts = (slice(-1), slice(1, None))
    return np.concatenate([grid[:, :, down, right] for down in shifts for right in shifts])


def _matrix_product(load: GraphLoader) -> Callable[[Floats, Floats], Floats]:
    """On one thread. NumPy's own would wake BLAS threads that spin on into the next frame."""
    graph = Writer("product")
    ends = [tensor_info(name, TensorProto.FLOAT, [None, None]) for name in ("a", "b", "ab")]
    graph.op("MatMul", "a", "b", output="ab")
    model = assemble(empty_model(), graph.nodes, inputs=ends[:2], outputs=ends[2:])
    run = load(model)
    return lambda a, b: run(a, b)[0]
