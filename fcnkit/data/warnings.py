"""What does not make a data set unusable, but may spoil the model or flatter its score."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fcnkit.core.checksums import is_unchanged
from fcnkit.core.sizes import round_up
from fcnkit.data.dataset import ALL, Dataset
from fcnkit.data.labels.pair import Pair
from fcnkit.data.near_duplicates import Seen, find_leaks
from fcnkit.data.split import Split
from fcnkit.data.survey import glimpse
from fcnkit.runtime.segmentation import MASK_KIND

LARGE_SIDE = 1024
LEAST_MAX_SIDE = 512
KEPT_WIDTH = 12  # pixels that the thinnest class keeps when photos are shrunk


def dataset_warnings(dataset: Dataset, stride: int, max_side: int | None) -> list[str]:
    thin = _thin(dataset, stride, max_side)
    leaks = _leaks(dataset, dataset.splits["train"].samples)
    return [*_missing_classes(dataset), *_blank_masks(dataset), *thin, *leaks, *_predicted(dataset)]


def score_warnings(dataset: Dataset) -> list[str]:
    """Why the score of a data set's one split may be too high."""
    (name,), layout = dataset.splits, dataset.layout
    warnings = list(_predicted(dataset))
    if dataset.holdout and not dataset.holdout.is_clean:
        warnings.append(dataset.holdout.note)
    if name == "train" or (name == ALL and not layout.only_split):
        which = "these are the training images" if name == "train" else "no image is held out"
        warnings.append(f"{which}; any that the model was trained on make the score too high")
    elif name != ALL and not dataset.holdout:
        warnings += _leaks(dataset, glimpse(layout.splits.get("train", []), dataset.spec.bands))
    return warnings


def suggested_max_side(split: Split) -> int | None:
    """For large photos, the least size at which the thinnest class stays well above the stride."""
    longer = np.array([max(size) for size in split.sizes])
    if np.median(longer) <= LARGE_SIDE:
        return None
    shares = _usual_widths(split, 1 / longer)  # of the longer side
    side = round_up(round(max(KEPT_WIDTH / min(shares.values(), default=1), LEAST_MAX_SIDE)))
    return side if side < 0.9 * np.median(longer) else None


def class_widths(split: Split, max_side: int | None) -> dict[str, float]:
    """Each class's median width, in the pixels that the network sees."""
    scales = np.array([max(size.shrunk(max_side)) / max(size) for size in split.sizes])
    return _usual_widths(split, scales)


def _usual_widths(split: Split, scales: np.ndarray) -> dict[str, float]:
    widths = (split.widths * scales[:, None]).T
    return {
        name: float(np.nanmedian(column))
        for name, column in zip(split.spec.classes, widths, strict=True)
        if np.isfinite(column).any()
    }


def _missing_classes(dataset: Dataset) -> Iterator[str]:
    for name, split in dataset.splits.items():
        absent = itertools.compress(split.spec.classes, split.class_pixels.sum(axis=0) == 0)
        if len(split) and (names := list(absent)):
            effect = "learned" if name == "train" else "scored"
            yield f"{name} has no pixel of {_some(names, 12)}, so it cannot be {effect} there"


def _blank_masks(dataset: Dataset) -> Iterator[str]:
    splits = dataset.splits.values()
    background = sum(split.class_pixels.sum(axis=0) for split in splits)
    label = int(np.argmax(background))
    blank = dict.fromkeys(
        str(pair.mask)
        for split in splits
        for pair, pixels in zip(split.pairs, split.class_pixels, strict=True)
        if pixels.sum() == pixels[label]
    )
    if blank:
        yield (
            f"{len(blank)} masks are all {dataset.spec.classes[label]}: {_some(list(blank), 3)}. "
            "Remove those of frames that nobody labelled, which teach the model to miss things"
        )


def _thin(dataset: Dataset, stride: int, max_side: int | None) -> Iterator[str]:
    widths = class_widths(dataset.splits["train"], max_side)
    if thin := [f"{name} ({width:.1f})" for name, width in widths.items() if width < stride]:
        yield (
            f"these classes' regions are thinner, in pixels, than the model's stride of {stride}, "
            f"so their outlines will be rough: {_some(thin, 12)}. "
            "A finer --model, down to fcn2s, or a larger --max-side helps"
        )


def _leaks(dataset: Dataset, training: Sequence[Seen]) -> Iterator[str]:
    for name, split in dataset.splits.items():
        if name in ("train", ALL) or (name == "val" and dataset.holdout):  # which says so itself
            continue
        held = split.samples
        if found := find_leaks(held, training):
            shown = [f"{held[a].pair.image} = {training[b].pair.image}" for a, b in found.items()]
            remedy = "keep each on one side"
            if 2 * len(found) > len(held) and 2 * len(find_leaks(training, held[:1])) > len(
                training
            ):
                remedy = "most images are near-copies of each other, so no clean split exists"
            yield (
                f"{len(found)} images are in both train and {name}, or nearly so, which makes "
                f"the {name} score too high; {remedy}: {_some(shown, 3)}"
            )


def _predicted(dataset: Dataset) -> Iterator[str]:
    for name, split in dataset.splits.items():
        is_scored = name != "train" or len(dataset.splits) == 1
        if masks := [str(pair.mask) for pair in split.pairs if is_scored and _is_predicted(pair)]:
            yield (
                f"{len(masks)} masks of {name} are model-labelled: fcnkit predicted them and "
                f"nobody has changed them, so the score is too high: {_some(masks, 3)}"
            )


def _is_predicted(pair: Pair) -> bool:
    return is_unchanged(pair.files[1], MASK_KIND)


def _some(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
