"""Probes for a graph, which has no gradients: try random patterns, and mutate the best."""

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.sizes import Size
from fcnkit.measure.verification import Reference, answer_from
from fcnkit.runtime.probes import Probes

PROBES = 3  # and one plain one
FRESH_PATTERNS = 40  # tried before any is mutated
MAX_TRIES = 600
ENOUGH = 0.1  # of a probe must be other classes than the usual one


def search_probes(scores_of: Reference, size: Size) -> Probes:
    random = np.random.default_rng(0)
    usual = int(scores_of(np.full((1, *size, 3), 128, np.uint8))[0].mean(axis=(1, 2)).argmax())
    best: list[tuple[float, Floats]] = []
    for attempt in range(MAX_TRIES):
        pattern = _pattern(size, random)
        if attempt >= FRESH_PATTERNS:
            place = random.integers(PROBES)
            pattern = _mutated(best[place][1], pattern, random)
        entry = _fitness(scores_of(_pixels(pattern)[None])[0], usual), pattern
        if attempt < FRESH_PATTERNS:
            best = sorted([*best, entry], key=lambda each: -each[0])[:PROBES]
        elif entry[0] > best[place][0]:
            best[place] = entry
        if attempt >= FRESH_PATTERNS and max(fitness for fitness, _ in best) > 0:
            break
    # The last is plain, for the usual class.
    patterns = [*(pattern for _, pattern in best), _pattern(size, random) / np.float32(8)]
    images = np.stack([_pixels(pattern) for pattern in patterns])
    return Probes(images, answer_from(scores_of(images)))


def _fitness(scores: Floats, usual: int) -> float:
    """Above 0 once enough pixels have another class."""
    coarse = scores[:, ::4, ::4]
    leads = np.delete(coarse, usual, axis=0).max(axis=0) - coarse[usual]
    return float(np.quantile(leads, 1 - ENOUGH))


def _pixels(pattern: Floats) -> Pixels:
    return (127.5 + 127.5 * np.tanh(pattern)).round().astype(np.uint8)


def _noise(size: Size, cell: ArrayLike, random: np.random.Generator) -> Floats:
    cells = np.divide(size, cell).astype(int) + 2
    kind = Image.Resampling.BICUBIC if random.random() < 0.6 else Image.Resampling.NEAREST
    return np.asarray(
        Image.fromarray(random.normal(size=cells).astype(np.float32)).resize(size[::-1], kind)
    )


def _pattern(size: Size, random: np.random.Generator) -> Floats:
    """Blobs, blocks and stripes of a few colours, at several scales."""
    pattern = np.zeros((*size, 3), np.float32) + random.normal(0, 0.5, 3).astype(np.float32)
    for _ in range(3):
        cell = 2 ** random.uniform(1.5, 6) * 2 ** random.normal(0, 0.7, 2)
        layer = _noise(size, cell.clip(min=2), random)
        layer = (layer, np.sign(layer), np.sin(4 * layer))[random.integers(3)]
        pattern += layer[..., None] * (random.normal(0, 0.5) + random.normal(0, 0.3, 3)).astype(
            np.float32
        )
    return pattern


def _mutated(parent: Floats, pattern: Floats, random: np.random.Generator) -> Floats:
    size = Size(*parent.shape[:2])
    region = _noise(size, (size.height / 3, size.width / 3), random)[..., None] > random.uniform(
        0, 1
    )
    if random.random() < 0.5:
        return np.where(region, pattern, parent)
    return parent + region * pattern * np.float32(random.uniform(0.2, 0.7))
