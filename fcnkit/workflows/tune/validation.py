"""The validation images on which `tune` scores its candidates."""

import itertools
import logging
from dataclasses import replace

import numpy as np

from fcnkit.data.near_duplicates import find_leaks
from fcnkit.data.split import Split

MAX_IMAGES = 500
IMAGES_A_RARE_CLASS = 5

log = logging.getLogger("fcnkit")


def validation_sample(validation: Split, training: Split) -> Split:
    """An even sample that misses no class, of the pictures that distillation will not see."""
    seen = find_leaks(validation.samples, training.samples)
    if 2 * len(seen) > len(validation):  # as with a fixed camera, where nothing better is left
        log.warning("most of val looks like train, so expect a larger drop on other scenes")
        seen = {}
    elif seen:
        log.info("%d pictures of val are also in train, or nearly so, and are not used", len(seen))
    places = np.setdiff1d(np.arange(len(validation)), list(seen))
    present, step = validation.class_pixels[places] > 0, -(-len(places) // MAX_IMAGES)
    chosen = np.arange(len(places)) % step == 0
    for column in present.T[~present[chosen].any(axis=0)]:
        chosen[np.flatnonzero(column)[:IMAGES_A_RARE_CLASS]] = True
    if absent := list(itertools.compress(validation.spec.classes, present.sum(axis=0) == 0)):
        log.warning("val does not show %s, so the budget cannot protect that", ", ".join(absent))
    return replace(validation, samples=[validation.samples[place] for place in places[chosen]])
