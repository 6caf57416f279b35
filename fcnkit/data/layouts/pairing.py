"""Pairing masks with images by their names. A pair never crosses splits."""

import itertools
import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from fcnkit.core.errors import InputError
from fcnkit.data.files.inventory import File, common_start
from fcnkit.data.files.names import IMAGE, bare_name, read_name, role_of
from fcnkit.data.files.patterns import Entry, Pattern, joined_pattern, parts_of, pattern_of
from fcnkit.data.labels.class_list import ClassList
from fcnkit.data.labels.masks import is_binary
from fcnkit.data.labels.pair import Layers, Pair
from fcnkit.data.layouts.base import EVERY_SPLIT, Found, Layout, missing_image, option, spread

Matches = list[list[Entry]]  # for each mask, the images that it may belong to
Folders = tuple[str, ...]
_SAMPLE = 30  # masks from which a prefix and suffix are learned, or advice is written


@lru_cache(1 << 16)
def _other_words(folders: Folders) -> Folders:
    """`batch1_images` and `batch1_masks` give the same."""
    return tuple(filter(None, (read_name(name).rest for name in folders)))


@lru_cache(1 << 16)
def plain_folders(folders: Folders) -> Folders:
    """Those whose names give no role or split."""
    return tuple(name for name in folders if read_name(name).says_nothing)


@lru_cache(1 << 16)
def _inner_folders(folders: Folders) -> Folders:
    """Those inside the folder of images or masks."""
    roles = [depth for depth, name in enumerate(folders) if read_name(name).role]
    return plain_folders(folders[roles[-1] :]) if roles else ()


def _anywhere(_: Folders) -> Folders:
    return ()


def match(masks: Sequence[Entry], images: Sequence[Entry]) -> Matches:
    """One rule serves all masks, or else all of one split."""
    matches = _first_good_rule(masks, images)
    by_split = defaultdict(list)
    for place, mask in enumerate(masks):
        by_split[mask.split].append(place)
    for split, places in by_split.items():
        if len(by_split) > 1 and not any(matches[place] for place in places):
            own = [image for image in images if image.split == split] or images
            again = _first_good_rule([masks[place] for place in places], own)
            for place, found in zip(places, again, strict=True):
                matches[place] = found
    return matches


def _first_good_rule(masks: Sequence[Entry], images: Sequence[Entry]) -> Matches:
    """The strictest rule that pairs most masks, so that no missing file loosens it."""
    best: Matches = [[] for _ in masks]
    for matches in _rules(masks, images):
        best = max(best, matches, key=lambda each: sum(map(bool, each)))
        if 2 * sum(map(bool, best)) > len(masks):
            break
    return best


def _rules(masks: Sequence[Entry], images: Sequence[Entry]) -> Iterator[Matches]:
    """Names are the same, or else differ by a constant; folders agree fully, partly or not."""
    marked = [image for image in images if role_of(image.file.folders) == IMAGE] or images
    levels = ((_other_words, images), (plain_folders, images), (_anywhere, marked))
    for place, pool in levels:
        matches = _look_up(masks, pool, place, [[mask.name] for mask in masks], str)
        if not all(matches):
            bare = _look_up(
                masks, pool, place, [[bare_name(mask.name)] for mask in masks], bare_name
            )
            matches = [exact or other for exact, other in zip(matches, bare, strict=True)]
        yield matches
    for place, pool in levels:
        if place is not plain_folders:
            names = _affixed(masks, pool)
        yield _look_up(masks, pool, place, names, str)
    # A constant in the middle, as in `um_road_007` for `um_007`.
    constant = (
        set.intersection(*({*bare_name(mask.name).split()} for mask in masks)) if masks[1:] else ()
    )
    if words := {word for word in constant if word.isalpha()}:
        names = [
            [" ".join(each for each in bare_name(mask.name).split() if each not in words)]
            for mask in masks
        ]
        for place, pool in levels:
            yield _look_up(masks, pool, place, names, bare_name)


def _look_up(
    masks: Sequence[Entry],
    images: Sequence[Entry],
    place: Callable[[Folders], Folders],
    names: Sequence[Sequence[str]],
    name_of: Callable[[str], str],
) -> Matches:
    index = defaultdict(list)
    for image in images:
        index[place(image.folders), name_of(image.name)].append(image)

    def fits(mask: Entry, image: Entry) -> bool:
        inner = {_inner_folders(each.folders) for each in (mask, image)} - {()}
        is_other_scene = place is _anywhere and len(inner) > 1 and role_of(image.folders) == IMAGE
        is_other_class = mask.label and image.label not in (None, mask.label)
        return len({mask.split, image.split} - {None}) < 2 and not (
            is_other_scene or is_other_class
        )

    matches = []
    for mask, wanted in zip(masks, names, strict=True):
        same = (image for name in wanted for image in index.get((place(mask.folders), name), ()))
        found = list(itertools.islice((image for image in same if fits(mask, image)), _SAMPLE))
        found = [image for image in found if mask.label in image.file.folders] or found
        matches.append([image for image in found if image.split == mask.split] or found)
    return matches


def _affixed(masks: Sequence[Entry], images: Sequence[Entry]) -> list[list[str]]:
    """Each mask's name with the images' prefix and suffix for its own; twice, if two fit."""
    names = [mask.name for mask in masks]
    head = common_start(names).rstrip(string.digits)
    tail = common_start([name[len(head) :][::-1] for name in names])
    tail = tail.rstrip(string.digits)[::-1]
    cores = [name[len(head) : len(name) - len(tail)] for name in names]
    sample, known = (
        spread(sorted(set(filter(None, cores))), _SAMPLE),
        {each.name for each in images},
    )
    affixes = set()
    for core in spread(sample, 3):
        whole = re.compile(rf"(?<!\d(?=\d)){re.escape(core)}(?!(?<=\d)\d)")  # no number is cut
        hits = (hit for name in known if core in name for hit in whole.finditer(name))
        affixes |= {(hit.string[: hit.start()], hit.string[hit.end() :]) for hit in hits}

    def is_other_series(before: str, after: str) -> bool:
        """`clip2_007` is not the image of `clip1_007`."""
        forms = {re.sub(r"\d+", "0", each) for each in (f"{head}/{tail}", f"{before}/{after}")}
        return len(forms) == 1 and (head, tail) != (before, after)

    scores = {
        (before, after): sum(before + core + after in known for core in sample)
        for before, after in affixes
        if not is_other_series(before, after)
    }
    most = max(2, *scores.values()) if scores else 2
    best = sorted(affix for affix, score in scores.items() if score == most)[:2]
    return [[before + core + after for before, after in best] for core in cores]


def pair_up(
    layout: Layout, masks: Sequence[Entry], images: Sequence[Entry], combines: bool = False
) -> None:
    """With `combines`, an image may have several masks."""
    by_image: dict[Entry, list[Entry]] = defaultdict(list)
    by_name = {image.name: image for image in images}
    extras: list[tuple[File, File]] = []  # masks whose names only begin or end as an image's
    for mask, found in zip(masks, match(masks, images), strict=True):
        if len(found) == 1:
            by_image[found[0]].append(mask)
        elif not found and (owner := extended_name(mask.name, by_name)):
            extras.append((mask.file, by_name[owner].file))
        else:
            why = _two_images(mask, found) if found else missing_image(mask.file.path)
            layout.found.append(Found(why, None, mask.file, mask.split))

    labels = sorted({mask.label for mask in masks if mask.label})
    classes = ClassList.of_labels(labels) if labels else None
    layout.classes = classes or layout.classes
    for image, own in by_image.items():
        paths = tuple(mask.file.path for mask in own)
        values = [classes.value_of(mask.label) for mask in own if classes and mask.label]
        layers = Layers(paths, tuple(values) or None)
        name = "/".join((*plain_folders(image.file.folders), image.name))
        pair = Pair(name, image.file.path, layers if values or paths[1:] else paths[0])
        splits = {each.split for each in (image, *own)} - {None}
        why = f"{image.file.path} has masks in several splits: {layers}; keep one"
        outcome = why if len(splits) > 1 else pair
        layout.found.append(
            Found(outcome, image.file, own[0].file, min(splits, default=None, key=str))
        )

    several = [] if combines else _with_several_kinds(by_image)
    if extras or several:
        usual = [
            (own[0].file, image.file) for image, own in spread(list(by_image.items()), _SAMPLE)
        ]
        layout.faults[EVERY_SPLIT].append(several_masks([*several, *extras], usual))
        layout.roles |= {mask.path: "mask" for mask, _ in extras}


def extended_name(name: str, names: Container[str]) -> str | None:
    """The longest of `names` that this one has at its start or end."""
    ends = (part for part in parts_of(name)[1:] if name.startswith(part) or name.endswith(part))
    return next((part for part in ends if part in names), None)


def _with_several_kinds(by_image: dict[Entry, list[Entry]]) -> list[tuple[File, File]]:
    """Masks that share an image, or lie in folders which the images lack, and may be classes."""
    if shared := [(m.file, image.file) for image, own in by_image.items() if own[1:] for m in own]:
        return shared
    kinds: dict[str | None, dict[Folders, tuple[File, File]]] = defaultdict(dict)
    for image, (mask,) in by_image.items():
        extra = tuple(name for name in _inner_folders(mask.folders) if name not in image.folders)
        kinds[mask.split][extra] = mask.file, image.file
    return next((list(each.values()) for each in kinds.values() if len(each) > 1), [])


def several_masks(odd: Sequence[tuple[File, File]], usual: Sequence[tuple[File, File]]) -> str:
    """The fault for masks of several kinds, given as (mask, image), with each reading's option."""
    examples: dict[str, tuple[File, File]] = {}
    for mask, image in [*usual, *odd[:_SAMPLE], *spread(odd, _SAMPLE)]:
        examples.setdefault(pattern_of(mask, image), (mask, image))
    masks, images = zip(*examples.values(), strict=True)

    def chosen(pattern: str, files: Sequence[File]) -> list[File]:
        with suppress(InputError):  # a name may have braces in it
            return [entry.file for entry in Pattern(None, pattern).entries(files)]
        return []

    readings = []
    for pattern, (mask, _) in list(examples.items())[:4]:
        if others := [each for each in chosen(pattern, masks) if each != mask]:
            readings.append(f"remove those like {others[0].relative}")
        else:
            readings.append(f"{option('--masks', pattern)} reads only those like {mask.relative}")
    is_one_type = len({mask.suffix for mask in masks}) == 1
    if masks[1:] and is_one_type and all(is_binary(mask.path) for mask in masks[:4]):
        for field, effect in (("{class}", "takes each kind as one class"), ("*", "combines them")):
            if (joined := joined_pattern(list(examples), field)) and not chosen(joined, images):
                readings.append(f"{option('--masks', joined)} {effect}")
    mask, image = odd[min(1, len(odd) - 1)]
    return (
        f"{mask.path} may be a mask of {image.path} too, so the labels can be read in several "
        f"ways: {'; '.join(readings)}"
    )


def masks_option(found: Sequence[Found]) -> str:
    """The --masks that chooses these label files."""
    patterns: Counter[str] = Counter()
    for _, image, labels, _ in spread([each for each in found if each.image] or found, _SAMPLE):
        is_one_images = image and (labels.stem == image.stem or labels.is_picture)
        patterns[pattern_of(labels, image) if image and is_one_images else labels.relative] += 1
    joined = joined_pattern(list(patterns), "*") if len(patterns) > 1 else None
    return option("--masks", joined or patterns.most_common(1)[0][0])


def _two_images(mask: Entry, images: Sequence[Entry]) -> str:
    one, other = (each.file for each in images[:2])
    first, second = (option("--images", pattern_of(each, mask.file)) for each in (one, other))
    remedy = (
        f"use {first} or {second}" if first != second else "arrange the masks as the images are"
    )
    return f"{mask.file.path} may belong to {one.path} or to {other.path}; {remedy}"
