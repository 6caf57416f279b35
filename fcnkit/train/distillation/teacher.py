"""The teacher: a `dinov2` network that the user has trained, or one that is trained now."""

import copy
import hashlib
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.files import SCRATCH, cache_folder
from fcnkit.core.spec import IMAGENET, ModelSpec
from fcnkit.data.split import Split
from fcnkit.data.warnings import class_widths
from fcnkit.models import Architecture, Checkpoint
from fcnkit.models.hybrid import Hybrid
from fcnkit.models.tensor_file import read_tensors, write_tensors
from fcnkit.models.weights import weights_hash
from fcnkit.train.distributed import World
from fcnkit.train.examples import TrainingSet
from fcnkit.train.loop import Trainer
from fcnkit.train.recipe import Recipe
from fcnkit.train.start import for_thin_classes

log = logging.getLogger("fcnkit")


def can_teach(checkpoint: Checkpoint) -> bool:
    return isinstance(checkpoint.model, Hybrid)


def teacher_for(student: Checkpoint, named: str | None, split: Split, world: World) -> Checkpoint:
    """`named` is a trained `.pt`, or DINOv2's weights as a folder or a name on the hub.

    A student that is `dinov2` too is trained on the labelled images here, unless it starts as the
    teacher. With none named, it is then its own teacher.
    """
    given = None
    if named and Path(named).suffix.lower() in (".pt", ".pth"):
        given = _given(Path(named), student.spec)
    is_given = given and weights_hash(given.model) == weights_hash(student.model)
    if can_teach(student) and not is_given:
        trained = _trained(copy.deepcopy(student), split, world)
        student.model.load_state_dict(trained.model.state_dict())
        if not named:
            return trained
    if given:
        return given
    spec = replace(student.spec, **IMAGENET._asdict())
    widths = class_widths(split, spec.max_side)
    architecture = for_thin_classes(Architecture(backbone="dinov2"), list(widths.values()))
    weights = Path(named) if named and Path(named).exists() else named
    with torch.random.fork_rng(devices=[]):  # so that students of every backbone share it
        torch.manual_seed(0)
        network = Hybrid.of_any_size(architecture, len(spec.classes), weights)
    return _trained(Checkpoint(network, spec), split, world)


def _given(path: Path, spec: ModelSpec) -> Checkpoint:
    teacher = Checkpoint.load(path)
    if not can_teach(teacher):
        raise InputError(
            f"the teacher {path} is {teacher.model.architecture}; it must be a dinov2 network, so "
            "train one, or drop --teacher"
        )
    if teacher.spec.classes != spec.classes:
        raise InputError(
            f"the teacher {path} has the classes {', '.join(teacher.spec.classes)}; it must have "
            "this data's, in the same order, so train it again, or drop --teacher"
        )
    return teacher


def _trained(start: Checkpoint, split: Split, world: World) -> Checkpoint:
    """All but its frozen backbone is cached, so a resumed run has the same teacher at once."""
    network = start.trainable
    settings = weights_hash(network), split.sizes, replace(start.spec, tile=None, margin=None)
    key = hashlib.sha256(repr(settings).encode())
    for image, labels in split:  # a mended mask may keep its name and its classes' areas
        key.update(image.tobytes() + labels.tobytes())
    path = cache_folder() / "teachers" / f"{key.hexdigest()[:16]}.pt"
    stored = None
    with suppress(ModelError):  # absent or damaged
        stored = read_tensors(path) if world.is_main else None
    if stored := world.broadcast(stored):
        network.load_state_dict(stored, strict=False)
        return start
    log.info("training the teacher, %s, on the labelled images", network.architecture)
    with torch.random.fork_rng(devices=[]):  # as if it had been in the cache
        trained = Trainer(start, TrainingSet(split), Recipe(), world).run().cpu()
    state = world.broadcast(
        {name: each for name, each in trained.state_dict().items() if "backbone." not in name}
    )
    if world.is_main:
        write_tensors(state, path, SCRATCH)
    network.load_state_dict(state, strict=False)
    return start
