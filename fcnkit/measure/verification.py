"""The one verification, which `export` and `verify` both call: engines against a reference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.sizes import Size
from fcnkit.runtime.engines.base import Engine, check_finite
from fcnkit.runtime.parity import INT8_AGAINST_PYTORCH, Answer, Parity
from fcnkit.runtime.probes import Probes

Reference = Callable[[Pixels], Floats]  # NxHxWx3 RGB bytes to NxCxHxW scores


class Case(NamedTuple):
    batch: int
    size: Size


# The smallest; a batch that is not square; no multiple of 32.
CASES = (Case(1, Size(32, 32)), Case(3, Size(160, 64)), Case(1, Size(101, 203)))
MEDIUM = Case(1, Size(320, 480))
LARGE = Case(1, Size(720, 1280))


def verify_engines(
    engines: Sequence[Engine],
    reference: Reference,
    probes: Probes,
    photos: Iterable[Pixels] | None,
    *,
    quick: bool = False,
) -> tuple[list[Parity], list[Case]]:
    """Each engine's parity for one model, and the synthetic cases that were run.

    INT8 is faithful only on images like its calibration's. So it is compared with the reference
    on `photos` alone, and otherwise with the answers stored with its probes.
    """
    if engines[0].spec.precision != "int8":
        cases = _cases(engines[0], probes, quick)
        stored = [probes.images] if _takes(engines[0], probes.size) else []
        batches = chain(stored, mosaics(probes, cases), photos or ())
        return compare(engines, reference, batches), cases
    on_probes = [engine.probe(probes) for engine in engines]
    if photos is None:
        return on_probes, []
    parities = compare(engines, reference, photos)
    for parity, probed in zip(parities, on_probes, strict=True):
        parity.other_faults += [f"on the probes, {fault}" for fault in probed.faults]
    return parities, []


def _cases(engine: Engine, probes: Probes, quick: bool) -> list[Case]:
    like_probes = Case(2 if quick else len(probes.images), probes.size)
    if engine.spec.fixed_size:
        return [like_probes]
    cases = [*CASES, MEDIUM] if quick else [like_probes, *CASES, MEDIUM, LARGE]
    if engine.limits:
        cases += [Case(1, engine.limits.min_size), Case(1, engine.limits.max_size)]
    return [case for case in dict.fromkeys(cases) if _takes(engine, case.size)]


def _takes(engine: Engine, size: Size) -> bool:
    return not engine.limits or engine.limits.takes(size)


def answer_from(scores: Floats) -> Answer:
    check_finite(scores)
    best, second = scores[:, 0].copy(), np.full_like(scores[:, 0], -np.inf)
    masks = np.zeros(best.shape, np.uint8)
    for label in range(1, scores.shape[1]):  # plane by plane, with no second copy of the scores
        plane = scores[:, label]
        masks[plane > best] = label
        np.maximum(second, np.minimum(best, plane), out=second)
        np.maximum(best, plane, out=best)
    largest = np.maximum(scores.max(axis=(1, 2, 3)), -scores.min(axis=(1, 2, 3)))
    return Answer(masks, (best - second) / np.maximum(largest, 1e-30)[:, None, None])


def mosaics(probes: Probes, cases: Sequence[Case]) -> Iterator[Pixels]:
    """Images tiled from the probes, which bring out several classes where noise would not."""
    random = np.random.default_rng(0)
    height, width = probes.size
    for batch, size in cases:
        grid = (batch, -(-size.height // height), -(-size.width // width))
        tiles = probes.images[random.integers(len(probes.images), size=grid)]
        whole = tiles.transpose(0, 1, 3, 2, 4, 5).reshape(batch, grid[1] * height, -1, 3)
        # Off the networks' grid, so that the answers are new and some of them close calls.
        whole = np.roll(whole, random.integers(1, 32, 2).tolist(), axis=(1, 2))
        yield np.ascontiguousarray(whole[:, : size.height, : size.width])


def compare(
    engines: Sequence[Engine], reference: Reference, batches: Iterable[Pixels]
) -> list[Parity]:
    """Each engine's parity over the same batches, with scores too where it gives them."""
    parities = [
        Parity(engine.spec, INT8_AGAINST_PYTORCH if engine.spec.precision == "int8" else None)
        for engine in engines
    ]
    for images in batches:
        expected = reference(images)
        answer = answer_from(expected)
        for engine, parity in zip(engines, parities, strict=True):
            parity.add(answer, engine.masks(images))
            if engine.spec.raw:
                parity.add_scores(expected, engine.scores(images))
            elif engine.spec.extra and engine.spec.precision != "int8":
                found, wanted = engine.start(images[:1]).extra(), expected[:1]
                largest = np.abs(wanted).max()  # a probability moves less than its score does
                if engine.spec.extra == "confidence":
                    wanted = 1 / np.exp(wanted - wanted.max(axis=1)).sum(axis=1, keepdims=True)
                parity.add_scores(wanted, found, largest)
    return parities
