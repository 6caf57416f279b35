"""Choosing a few images that stand for many: k-means on their features, and one from each cluster.

The most unusual or most uncertain images alone would be a poor choice, since they resemble each
other, or nothing else. So uncertainty only weighs the images, within clusters and between them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fcnkit.core.images.arrays import Floats
from fcnkit.data.near_duplicates import copies, similar

_SAME_FEATURES = 0.999  # a cosine: such images are copies, even if they are too flat to correlate
_CLOSE_FEATURES = 0.98  # and these are, if their thumbnails are similar too
_COMPONENTS = 48  # the others tell single images apart, not kinds of image
_ROUNDS = 30
_MAX_RESTARTS = 10
_PRODUCTS_AT_ONCE = 1 << 22


class Seen(NamedTuple):
    """Of some images, a row for each."""

    features: Floats
    thumbnails: Floats


def choose(
    seen: Seen, labelled: int, count: int, uncertainty: list[float] | None, seed: int
) -> list[int]:
    """Rows of `seen`, best first. Its first `labelled` rows need no labels, and have no
    `uncertainty`. There are fewer than `count` if all the others are near-copies."""
    points = _unit(_main_components(seen.features, max(count, _COMPONENTS)))
    known, points = points[:labelled], points[labelled:]
    weights = np.ones(len(points), np.float32)
    if uncertainty is not None:  # by rank, since the figure has no scale
        weights[:] = np.searchsorted(np.sort(uncertainty), uncertainty, "right") / len(points)
    covered = _nearest(points, known)[1] if labelled else np.full(len(points), -1, np.float32)
    clusters, closeness = _best_clusters(points, weights, covered, min(count, len(points)), seed)

    directions = _unit(seen.features)
    is_free = ~_are_copies(seen.thumbnails, directions, slice(labelled))[labelled:]
    chosen: list[int] = []

    def take(merit: Floats, among: NDArray[np.bool_]) -> None:
        place = int(np.where(among, merit, -np.inf).argmax())
        chosen.append(row := labelled + place)
        is_free[_are_copies(seen.thumbnails, directions, slice(row, row + 1))[labelled:]] = False
        is_free[place] = False
        np.maximum(covered, points @ points[place], out=covered)

    masses = np.bincount(clusters[clusters >= 0], weights[clusters >= 0])
    for cluster in np.argsort(-masses, kind="stable"):
        if (members := is_free & (clusters == cluster)).any():
            take(weights * closeness.clip(min=0), members)
    while len(chosen) < count and is_free.any():  # some clusters held only copies
        take(weights * (1 - covered), is_free)
    return chosen


def _main_components(features: Floats, count: int) -> Floats:
    centred = features - features.mean(axis=0)
    return centred @ np.linalg.eigh(centred.T @ centred)[1][:, -count:]


def _are_copies(thumbnails: Floats, directions: Floats, of: slice) -> NDArray[np.bool_]:
    found = np.zeros(len(directions), bool)
    if len(originals := directions[of]):
        found |= _nearest(directions, originals)[1] >= _SAME_FEATURES
        for row, others in similar(thumbnails, thumbnails[of]):
            found[row] |= (originals[others] @ directions[row]).max() >= _CLOSE_FEATURES
        found[list(copies(thumbnails, thumbnails[of]))] = True
    return found


def _best_clusters(
    points: Floats, weights: Floats, covered: Floats, count: int, seed: int
) -> tuple[NDArray[np.intp], Floats]:
    """Each point's cluster, or -1 if a labelled image is closer, and its cosine to the centre."""
    random = np.random.default_rng(seed)
    restarts = min(max(_PRODUCTS_AT_ONCE // (len(points) * count), 1), _MAX_RESTARTS)
    tries = (_k_means(points, weights, covered, count, random) for _ in range(restarts))
    return max(tries, key=lambda each: float(weights @ np.maximum(each[1], covered)))


def _k_means(
    points: Floats, weights: Floats, covered: Floats, count: int, random: np.random.Generator
) -> tuple[NDArray[np.intp], Floats]:
    """On the unit sphere, from a k-means++ start."""
    centres, closest = np.empty((count, points.shape[1]), np.float32), covered.copy()
    for centre in centres:
        odds = np.float64(weights) * (1 - closest).clip(min=1e-9)
        centre[:] = points[random.choice(len(points), p=odds / odds.sum())]
        np.maximum(closest, points @ centre, out=closest)
    before, weighted = None, points * weights[:, None]
    for _ in range(_ROUNDS):
        clusters, closeness = _nearest(points, centres)
        clusters[closeness < covered] = -1
        if before is not None and np.array_equal(clusters, before):
            break
        for cluster in np.unique(clusters[clusters >= 0]):
            centres[cluster] = _unit(weighted[clusters == cluster].sum(axis=0))
        before = clusters
    return clusters, closeness


def _nearest(points: Floats, centres: Floats) -> tuple[NDArray[np.intp], Floats]:
    step = max(_PRODUCTS_AT_ONCE // len(centres), 1)
    blocks = (points[first : first + step] @ centres.T for first in range(0, len(points), step))
    places, cosines = zip(
        *((each.argmax(axis=1), each.max(axis=1)) for each in blocks), strict=True
    )
    return np.concatenate(places), np.concatenate(cosines)


def _unit(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
