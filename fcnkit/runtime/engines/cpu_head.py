"""Bilinear upsampling and argmax, working only where classes meet.

Inside a cell, every score is a weighted mean of the cell's four corners. If the corners share their
best class, so does each such mean, and the cell is filled without arithmetic.
"""

import numpy as np

from fcnkit.runtime.images import Floats, Pixels

_SCORES_AT_ONCE = 1 << 16  # 256 kB, so that argmax reads what the product left in the cache


class BilinearHead:
    def __init__(self, stride: int) -> None:
        self._stride = stride
        far = (np.arange(stride, dtype=np.float32) + 0.5) / stride
        along = np.stack([1 - far, far], axis=1)
        self._weights = np.kron(along, along)  # [pixel of the cell, corner]

    def __call__(self, scores: Floats) -> Pixels:
        """[N, C, h, w] scores to [N, h * s, w * s] class ids."""
        stride = self._stride
        batch, classes, height, width = scores.shape
        # Interpolation clamps at the border, which is the same as repeating the outer scores.
        grid = np.pad(scores.transpose(0, 2, 3, 1), ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
        best = grid.argmax(axis=3).astype(np.uint8)
        first = best[:, :-1, :-1]
        masks = first.repeat(stride, axis=2).repeat(stride, axis=1)

        mixed = (first != best[:, :-1, 1:]) | (first != best[:, 1:, :-1])
        mixed |= first != best[:, 1:, 1:]
        image, row, column = mixed.nonzero()
        top_left = (image * (height + 2) + row) * (width + 2) + column
        corners = top_left[:, None] + [0, 1, width + 2, width + 3]
        points = grid.reshape(-1, classes)
        labels = np.empty((len(corners), stride * stride), np.uint8)
        step = max(1, _SCORES_AT_ONCE // (stride * stride * classes))
        for start in range(0, len(corners), step):
            part = slice(start, start + step)
            labels[part] = (self._weights @ points.take(corners[part], axis=0)).argmax(axis=2)

        cells = masks.reshape(batch, height + 1, stride, width + 1, stride)
        cells[image, row, :, column] = labels.reshape(-1, stride, stride)
        return masks[:, stride // 2 : -stride // 2, stride // 2 : -stride // 2]
