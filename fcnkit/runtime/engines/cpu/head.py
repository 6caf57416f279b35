"""The last upsampling and argmax, computed only for the classes that can win a cell.

With bilinear upsampling, a class's scores inside a cell are weighted means of its four corner
values, so they lie between the least and the greatest of them. A class whose greatest is below
another's least cannot win anywhere in the cell. Most cells are left with one class and are filled
without arithmetic; the rest have two or three.

A learned kernel is split into its best bilinear fit and a remainder. The fit gives the corner
values, and the remainder can move a score by at most its norm times that of the cell's inputs, so
the bounds are widened by that much. Either way the mask is exact, and no array holds more than one
full-size plane of scores.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from fcnkit.core.images.arrays import Floats, Pixels, with_edges
from fcnkit.runtime.graph.edit import Writer, assemble, empty_model, tensor_info
from fcnkit.runtime.graph.head import Head
from fcnkit.runtime.ort import one_thread_session

_SCORES_AT_ONCE = 1 << 16  # 256 kB, which stays in the cache

# A class and some cells' numbers, to its scores there: [cell, pixel of the cell].
ClassScores = Callable[[int, NDArray[np.intp]], Floats]


class CpuHead:
    def __init__(self, head: Head) -> None:
        self._stride, self._learned = head.stride, head.kernel is not None
        far = (np.arange(head.stride, dtype=np.float32) + 0.5) / head.stride
        along = np.stack([1 - far, far])
        self._bilinear = np.kron(along, along).astype(np.float32)  # [corner, pixel of the cell]
        self._product = _matrix_product()
        if head.kernel is not None:
            inputs, classes = 4 * head.classes, head.classes
            by_class = head.kernel.reshape(inputs, -1, classes).transpose(2, 0, 1)
            self._kernels = np.ascontiguousarray(by_class, np.float32)  # [class, input, pixel]
            self._bias = np.zeros(classes, np.float32) + (0 if head.bias is None else head.bias)
            fit = self._kernels @ np.linalg.pinv(self._bilinear)  # [class, input, corner]
            self._fit = fit.transpose(2, 0, 1).reshape(inputs, inputs).copy()
            pairs = zip(self._kernels, fit, strict=True)
            rests = (
                np.linalg.norm(kernel - part @ self._bilinear, axis=0) for kernel, part in pairs
            )
            self._remainders = np.array([rest.max() for rest in rests])

    def __call__(self, scores: Floats) -> Pixels:
        """[N, C, h, w] scores to [N, h * s, w * s] class ids."""
        batch, _, height, width = scores.shape
        stride, planes = self._stride, scores.transpose(1, 0, 2, 3)
        least, greatest, class_scores = (self._kernel if self._learned else self._mean)(planes)
        can_win = greatest >= least.max(axis=0)
        numbers = np.arange(len(can_win), dtype=np.uint8)[:, None]
        sole = (can_win * numbers).max(axis=0).reshape(batch, height + 1, width + 1)
        masks = sole.repeat(stride, axis=2).repeat(stride, axis=1)

        contested = (can_win.sum(axis=0, dtype=np.uint8) > 1).nonzero()[0]
        labels = self._contest(can_win[:, contested], contested, class_scores)
        image, row, column = np.unravel_index(contested, sole.shape)
        cells = masks.reshape(batch, height + 1, stride, width + 1, stride)
        cells[image, row, :, column] = labels.reshape(-1, stride, stride)
        return masks[:, stride // 2 : -stride // 2, stride // 2 : -stride // 2]

    def samples(self, scores: Floats) -> Floats:
        """The full-size scores at the centre of each coarse one."""
        if not self._learned:
            return scores
        inputs = _neighbourhoods(scores.astype(np.float32).transpose(1, 0, 2, 3))[:, :, 1:, 1:]
        sampled = self._product(self._kernels[..., 0].copy(), inputs.reshape(len(inputs), -1))
        return (sampled + self._bias[:, None]).reshape(-1, *inputs.shape[1:]).transpose(1, 0, 2, 3)

    def _contest(
        self, can_win: NDArray[np.bool_], cells: NDArray[np.intp], class_scores: ClassScores
    ) -> Pixels:
        pixels = self._stride**2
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

    def _mean(self, planes: Floats) -> tuple[Floats, Floats, ClassScores]:
        # Interpolation clamps at the border, which is the same as repeating the outer scores.
        grid = with_edges(planes)
        behind = grid - grid.max(axis=0)  # an offset that all classes share only blurs the bounds
        bounds = []
        for extreme in (np.minimum, np.maximum):
            across = extreme(behind[..., :-1], behind[..., 1:])
            bounds.append(extreme(across[:, :, :-1], across[:, :, 1:]).reshape(len(grid), -1))
        pitch = grid.shape[3]
        top_left = np.arange(grid[0].size).reshape(grid.shape[1:])[:, :-1, :-1].ravel()
        corners = np.array([0, 1, pitch, pitch + 1])

        def class_scores(label: int, cells: NDArray[np.intp]) -> Floats:
            return self._product(grid[label].take(top_left[cells, None] + corners), self._bilinear)

        return bounds[0], bounds[1], class_scores

    def _kernel(self, planes: Floats) -> tuple[Floats, Floats, ClassScores]:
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


def _matrix_product() -> Callable[[Floats, Floats], Floats]:
    """On one thread. NumPy's own would wake BLAS threads that spin on into the next frame."""
    graph = Writer("product")
    ends = [tensor_info(name, TensorProto.FLOAT, [None, None]) for name in ("a", "b", "ab")]
    graph.op("MatMul", "a", "b", output="ab")
    model = assemble(empty_model(), graph.nodes, inputs=ends[:2], outputs=ends[2:])
    session = one_thread_session(model, "the head")
    return lambda a, b: session.run(None, {"a": a, "b": b})[0]
