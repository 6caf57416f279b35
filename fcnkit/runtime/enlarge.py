"""Bringing a mask to another size with smooth edges: each pixel takes the class that has most
bilinear weight among its four neighbours. Only cells on a boundary need that worked out."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fcnkit.core.images.arrays import Floats, Pixels, with_edges
from fcnkit.core.sizes import Size

_BAND_PIXELS = 1 << 20
_UNDECIDED = np.uint8(255)


def enlarge_mask(mask: Pixels, size: Size) -> Pixels:
    if size == mask.shape:
        return mask
    grid = with_edges(mask)
    corners = [grid[:-1, :-1], grid[:-1, 1:], grid[1:, :-1], grid[1:, 1:]]
    mixed = (corners[0] != corners[1]) | (corners[0] != corners[2]) | (corners[0] != corners[3])
    (cell_rows, down), (cell_columns, across) = map(_cells, mask.shape, size)
    cells = corners[0] | mixed.view(np.uint8) * _UNDECIDED
    result = cells.take(cell_columns, axis=1).take(cell_rows, axis=0)
    offsets = np.array([0, 1, grid.shape[1], grid.shape[1] + 1])[:, None]
    step = max(_BAND_PIXELS // size.width, 1)
    for top in range(0, size.height, step):
        undecided = np.flatnonzero(result[top : top + step] == _UNDECIDED)
        rows, columns = np.divmod(undecided + top * size.width, size.width)
        labels = grid.take(cell_rows[rows] * grid.shape[1] + cell_columns[columns] + offsets)
        weights = (down.take(rows, axis=1)[:, None] * across.take(columns, axis=1)).reshape(4, -1)
        best, most = labels[0], np.zeros(len(rows), np.float32)
        for label in labels:
            support = (weights * (labels == label)).sum(axis=0)
            best, most = np.where(support > most, label, best), np.maximum(support, most)
        result[rows, columns] = best
    return result


def enlarge_planes(planes: Floats, size: Size) -> Floats:
    """1xKxHxW scores or confidence, bilinearly."""
    if size == planes.shape[2:]:
        return planes
    pictures = map(Image.fromarray, np.ascontiguousarray(planes[0]))
    return np.array([[each.resize(size[::-1], Image.Resampling.BILINEAR) for each in pictures]])


@lru_cache(16)
def _cells(old: int, new: int) -> tuple[NDArray[np.intp], Floats]:
    """For each new pixel along an axis: its cell, and the weights of the cell's two ends."""
    far, cell = np.modf((np.arange(new) + 0.5) * old / new + 0.5)
    return cell.astype(np.intp), np.stack([1 - far, far]).astype(np.float32)
