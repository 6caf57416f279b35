"""Networks that `tune` trains for a latency: the original again at a smaller size, perhaps with
fewer blocks, and a small student."""

import copy
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from fcnkit.data.split import Split
from fcnkit.data.unlabelled import Unlabelled
from fcnkit.data.warnings import class_widths
from fcnkit.measure.accuracy import Scores
from fcnkit.models import Architecture, Checkpoint, Network
from fcnkit.models.catalogue import family_of, new_network
from fcnkit.models.engine import TorchEngine
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.train.distillation.pseudo_labels import STUDENT, PseudoLabelled
from fcnkit.train.distillation.targets import TargetCache
from fcnkit.train.distillation.teacher import can_teach
from fcnkit.train.distributed import World
from fcnkit.train.examples import TrainingSet
from fcnkit.train.loop import Trainer
from fcnkit.train.recipe import Recipe
from fcnkit.train.start import Start, for_thin_classes

SMALL_NETWORK = Architecture(backbone="mobilenetv3")
DEPTHWISE_COST = 2.0  # of each multiply-add in that network, against a dense layer's
FIXED_COST = 0.15  # of the original's latency, which no smaller network saves
WORTH_REFITTING = 0.85  # of the side in training; its random scales cover the rest
SCREENING_IMAGES = 100
HOPELESS = 0.1  # of mIoU, below the best depth so far
SCREENING_SHARE = 0.5  # of the time for refitting, at most
TIMED_IMAGES = 16
LEAST_EPOCHS = 4  # with no time for so many, it trains on fewer images
TEACHER_SHARE = 0.3  # of a student's time

SideFor = Callable[[float], int]  # from a network's cost, against the original's

log = logging.getLogger("fcnkit")


class Retraining:
    def __init__(
        self, original: Checkpoint, split: Split, unlabelled: Unlabelled, validation: Split,
        device: torch.device,
    ) -> None:  # fmt: skip
        self._original, self._split, self._unlabelled = original, split, unlabelled
        self._validation, self._world = _some(validation, SCREENING_IMAGES), World(device)
        self._full_side = original.spec.scaling.usual_side or max(map(max, split.sizes))
        self._full_side = min(self._full_side, original.spec.max_side or self._full_side)

    def refitted(self, side_for: SideFor, deadline: float) -> Checkpoint | None:
        """Of the depths, each at the side that it can afford, the best after a short training."""
        own = self._original.model.architecture
        options: list[tuple[Architecture, int]] = []
        lesser = [each for each in family_of(own).lesser_depths if each < (own.depth or math.inf)]
        for depth in (own.depth, *lesser):
            architecture = replace(own, depth=depth)
            side = side_for(self._cost(architecture))
            if finer := self._for_thin_classes(architecture, side):
                architecture, side = finer, side_for(self._cost(finer))
            options.append((architecture, side))
            if side >= self._full_side:
                break
        if len(options) > 1:
            until = SCREENING_SHARE * deadline + (1 - SCREENING_SHARE) * time.monotonic()
            scores: list[float] = []
            for architecture, side in options:
                scores.append(self._screened(architecture, side, until))
                if scores[-1] < max(scores) - HOPELESS:  # still fewer blocks would be worse
                    break
            options = [options[int(np.argmax(scores))]]
        architecture, side = options[0]
        if architecture == own and side > WORTH_REFITTING * self._full_side:
            return None
        start = self._start(architecture, side, self._original)
        return self._trained(start, deadline, taught=bool(self._unlabelled.paths))

    def student(self, side_for: SideFor, deadline: float) -> Checkpoint | None:
        cost = DEPTHWISE_COST * self._cost(SMALL_NETWORK)
        if cost >= 1:
            return None
        start = self._start(SMALL_NETWORK, side_for(cost), None)
        return self._trained(start, deadline, taught=True)

    def _for_thin_classes(self, architecture: Architecture, side: int) -> Architecture | None:
        finer = for_thin_classes(architecture, list(class_widths(self._split, side).values()))
        return finer if finer.stride < architecture.stride else None

    def _cost(self, architecture: Architecture) -> float:
        other = new_network(architecture, len(self._original.spec.classes))
        share = _arithmetic(other) / _arithmetic(self._original.model)
        return FIXED_COST + (1 - FIXED_COST) * share

    def _start(
        self, architecture: Architecture, side: int, earlier: Checkpoint | None
    ) -> Checkpoint:
        spec = replace(self._original.spec, max_side=side, tile=None, margin=None)
        sides = (max(spec.scaling.run_size(size)) for size in self._split.sizes)
        spec = replace(spec, trained_side=max(sides))
        return Start().checkpoint(
            architecture, spec, copy.deepcopy(earlier), pretrained=True, as_student=not earlier
        )

    def _screened(self, architecture: Architecture, side: int, deadline: float) -> float:
        if time.monotonic() > deadline:
            return -math.inf
        start = self._start(architecture, side, self._original)
        examples = TrainingSet(_some(self._split, SCREENING_IMAGES))
        network = Trainer(start, examples, Recipe(epochs=2), self._world).run()
        segment = Segmenter(TorchEngine(network, start.spec))
        miou = Scores.over(segment, self._validation).confusion.miou
        log.info("%s at max side %d, briefly trained: mIoU %.1f%%", architecture, side, 100 * miou)
        return miou

    def _trained(self, start: Checkpoint, deadline: float, *, taught: bool) -> Checkpoint:
        """On as many images, and for as many of its usual epochs, as there is time for."""
        teacher, recipe = None, Recipe()
        if taught and can_teach(self._original):
            teacher = TargetCache(copy.deepcopy(self._original), self._world.device, zoom=1)
            recipe = replace(recipe, preset=STUDENT)

        def trainer(count: int, epochs: int | None) -> Trainer:
            """Labelled images come first."""
            network, split = copy.deepcopy(start), _some(self._split, count)
            if not teacher:
                return Trainer(network, TrainingSet(split), replace(recipe, epochs=epochs), world)
            unlabelled = self._unlabelled.part(count - len(self._split))
            examples = PseudoLabelled.by(teacher, network.trainable, split, unlabelled)
            loss = examples.loss_for(network.trainable)
            return Trainer(network, examples, replace(recipe, epochs=epochs), world, loss)

        world, began = self._world, time.monotonic()
        sample = trainer(TIMED_IMAGES, 1)
        prepared = time.monotonic()
        sample.run()
        now, images = time.monotonic(), min(TIMED_IMAGES, len(self._split))
        seconds_a_crop = (now - prepared) / sample.epochs / sample.crops_an_epoch
        seconds_an_image = max(
            (prepared - began) / TEACHER_SHARE, LEAST_EPOCHS * (now - prepared) / sample.epochs
        )
        everything = len(self._split) + len(self._unlabelled.paths)
        count = int(min(max((deadline - now) / seconds_an_image * images, images), everything))
        chosen = trainer(count, None)
        epochs = (deadline - time.monotonic()) / seconds_a_crop / chosen.crops_an_epoch
        if epochs < chosen.epochs:
            chosen = trainer(count, max(int(epochs), 1))
        log.info(
            "training %s at max side %d for %d epochs",
            start.model.architecture, start.spec.max_side, chosen.epochs,
        )  # fmt: skip
        network = chosen.run(deadline).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return Checkpoint(network.requires_grad_(False), start.spec)


def _some(split: Split, count: int) -> Split:
    places = np.linspace(0, len(split) - 1, min(count, len(split))).astype(int)
    return replace(split, samples=[split.samples[place] for place in places])


@torch.no_grad()
def _arithmetic(network: Network) -> int:
    with FlopCounterMode(display=False) as counter:
        network.eval().backbone_and_scores(torch.zeros(1, 3, 128, 128))
    return counter.get_total_flops()
