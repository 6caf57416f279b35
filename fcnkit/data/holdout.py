"""Making a validation split, with near-duplicates and neighbouring frames on one side of it."""

import hashlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fcnkit.data.near_duplicates import find_leaks, similar
from fcnkit.data.survey import Sample

SHARE = 0.2  # of the images are held out
MAX_IMAGES = 500
NEIGHBOURS = 0.7  # the correlation at which two files in a row are frames of one scene
GAP = 0.05  # of the frames, left out where one long scene must be cut
NO_CLEAN_SPLIT = (
    "the images are near-copies of each other, so no clean split exists: val is like train, and "
    "its score holds only for this scene. Label other scenes to know more"
)
_COMPARED = 100  # images, each with all the others
_CHANGED_BITS = 2  # of a fingerprint, which saving the image anew may flip


class Holdout(NamedTuple):
    train: list[Sample]
    val: list[Sample]
    note: str
    is_clean: bool = True  # no image of val has a near-copy in train
    is_the_models: bool = False


def fingerprint(sample: Sample) -> str:
    """What a model stores of a held-out image: its name's hash, and 16 bits of light or dark."""
    corners = sample.thumbnail[2::4, 2::4]
    return _hash(sample.pair.name) + np.packbits(corners > 0).tobytes().hex()


def _hash(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]


def held_out_before(pool: Sequence[Sample], fingerprints: Collection[str]) -> Holdout | None:
    """The split that training made, if most of its images are here."""
    looks = defaultdict(list)
    for mark in filter(re.compile("[0-9a-f]{12}").fullmatch, fingerprints):
        looks[mark[:8]].append(int(mark[8:], 16))

    def was_held_out(sample: Sample) -> bool:
        """The data's folder may now be named from further out."""
        parts, look = sample.pair.name.split("/"), int(fingerprint(sample)[8:], 16)
        names = ("/".join(parts[start:]) for start in range(len(parts)))
        stored = (each for name in names for each in looks.get(_hash(name), ()))
        return any((each ^ look).bit_count() <= _CHANGED_BITS for each in stored)

    pool = _in_order(pool)
    known = [place for place, each in enumerate(pool) if was_held_out(each)]
    if not known or 2 * len(known) < len(fingerprints):
        return None
    made = _split(pool, _groups(pool), known, "val is the images that training held out")
    return made._replace(is_the_models=True)


def hold_out(pool: Sequence[Sample]) -> Holdout:
    """A choice that the data alone decides."""
    pool = _in_order(pool)
    if len(pool) < 2:
        return Holdout(pool, [], "one image is too few to hold any out for validation")

    wanted = min(max(round(SHARE * len(pool)), 1), MAX_IMAGES)
    groups = sorted(_groups(pool), key=lambda group: fingerprint(pool[group[0]]))
    left = Counter(key for each in pool for key in each.keys.tolist())
    chosen: list[int] = []
    for group in groups:
        taken = Counter(key for place in group for key in pool[place].keys.tolist())
        leaves_every_class = all(count < left[key] for key, count in taken.items())
        if len(chosen) < wanted and len(chosen) + len(group) <= 1.5 * wanted and leaves_every_class:
            chosen += group
            left -= taken
    if 2 * len(chosen) < wanted:
        fitting = [group for group in groups if 2 * len(group) <= len(pool)]
        chosen = max(
            [chosen, *fitting], key=lambda group: min(len(group), wanted) - len(group) / len(pool)
        )
    if 4 * len(chosen) >= wanted:
        return _split(pool, groups, chosen, "there is no val split, so one is held out of train")
    made = _split(pool, groups, range(len(pool) - wanted, len(pool)), "")
    if made.is_clean:
        return made._replace(
            note="there is no val split and the images are all much alike, so the last by name "
            f"are held out, and {len(pool) - len(made.train) - wanted} next to them left unused; "
            "expect a lower score on other scenes"
        )
    if unlike := _unlike_the_rest(pool)[:wanted]:
        note = "there is no val split, and most images are near-copies, so others are held out"
        other = _split(pool, [], unlike, note)
        return other if other.is_clean else made
    return made


def _unlike_the_rest(pool: list[Sample]) -> list[int]:
    """Those that are no near-copy of the images that most are near-copies of."""
    step = -(-len(pool) // _COMPARED)
    usual = pool[::step]
    counts = [len(find_leaks(usual, [each])) for each in usual]
    common = [
        each for each, count in zip(usual, counts, strict=True) if 4 * count >= max(counts) > 1
    ]
    alike = find_leaks(pool, common)
    return [place for place in range(len(pool)) if place not in alike]


def _split(
    pool: list[Sample], groups: list[list[int]], chosen: Iterable[int], note: str
) -> Holdout:
    """Where that cuts a group, train loses the frames next to the cut, and any copies of val."""
    held, gap = set(chosen), round(GAP * len(pool))
    near = np.zeros(len(pool), bool)
    for group in groups:
        members = np.array(group)
        for place in held.intersection(group):
            near[members[np.abs(members - place) <= gap]] = True
    training = [each for each, is_near in zip(pool, near, strict=True) if not is_near]
    validation = [pool[place] for place in sorted(held)]
    doubles = find_leaks(training, validation)
    if 2 * len(doubles) > len(training):
        return Holdout(training, validation, NO_CLEAN_SPLIT, is_clean=False)
    training = [each for place, each in enumerate(training) if place not in doubles]
    return Holdout(training, validation, note)


def _groups(pool: list[Sample]) -> list[list[int]]:
    """Places in the pool, joined by similarity, by being frames in a row, or by their source."""
    groups, small = np.arange(len(pool)), [each.thumbnail for each in pool]

    def join(members: Sequence[int] | np.ndarray) -> None:
        found = np.unique(groups[members])
        if len(found) > 1:
            groups[np.isin(groups, found)] = found[0]

    for place, others in similar(small, small):
        join(np.append(others, place))
    for place, (first, second) in enumerate(itertools.pairwise(pool)):
        names = first.pair.name, second.pair.name
        one_source = len({name.partition(".rf.")[0] for name in names}) == 1  # Roboflow's variants
        one_series = len({re.sub(r"\d+|\.rf\..*", "", name) for name in names}) == 1
        if one_source or (one_series and np.vdot(small[place], small[place + 1]) >= NEIGHBOURS):
            join([place, place + 1])
    members = defaultdict(list)
    for place, group in enumerate(groups.tolist()):
        members[group].append(place)
    return list(members.values())


def frame_order(name: str) -> str:
    """A key that sorts frame 9 before frame 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def _in_order(pool: Sequence[Sample]) -> list[Sample]:
    return sorted(pool, key=lambda each: frame_order(each.pair.name))
