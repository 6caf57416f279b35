"""Removing small regions from a mask."""

import numpy as np

from fcnkit.core.images.arrays import Pixels
from fcnkit.runtime.regions.tracing import label


def without_specks(mask: Pixels, min_area: int) -> Pixels:
    """A region below `min_area` takes the class of its largest neighbour, as in GDAL's sieve.

    So small holes are filled too. Void stays, and so does a speck that touches nothing else.
    """
    while True:
        numbers, count = label(mask)
        areas = np.bincount(numbers.ravel(), minlength=count + 1)
        is_small = areas < min_area
        areas[0], is_small[0] = 0, False
        rows, columns = np.nonzero(is_small[numbers])
        specks = numbers[rows, columns]
        rank = areas * (count + 1) + np.arange(count + 1)  # by area, with no ties
        largest = rank.copy()
        for down, across in np.ndindex(3, 3):
            beside = numbers[
                np.clip(rows + down - 1, 0, mask.shape[0] - 1),
                np.clip(columns + across - 1, 0, mask.shape[1] - 1),
            ]
            np.maximum.at(largest, specks, rank[beside])
        if np.array_equal(largest, rank):
            return mask
        taker = largest % (count + 1)
        while not np.array_equal(further := taker[taker], taker):  # which may be a speck too
            taker = further
        classes = np.empty(count + 1, np.uint8)
        classes[numbers] = mask
        mask = mask.copy()
        mask[rows, columns] = classes[taker[specks]]
