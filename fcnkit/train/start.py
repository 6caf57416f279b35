"""The network that a run starts from, with pretrained weights, an earlier model's, or none."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fcnkit.core.errors import InputError
from fcnkit.core.spec import ModelSpec
from fcnkit.data.labels.class_list import plain_name
from fcnkit.importers.known_checkpoints import open_checkpoint
from fcnkit.models import Architecture, Checkpoint, TrainableNetwork
from fcnkit.models.catalogue import family_of, new_network
from fcnkit.models.dinov2 import holds_dinov2
from fcnkit.models.network import STRIDES
from fcnkit.models.tensor_file import read_tensors

DEFAULT_BACKBONE = "dinov2"
CONVOLUTIONAL_BACKBONE = "resnet18"

log = logging.getLogger("fcnkit")


@dataclass(frozen=True, kw_only=True)
class Start:
    choices: dict[str, str] = field(default_factory=dict)  # those of Architecture's that are stated
    weights: Path | None = None  # pretrained weights, to use instead of the hub's
    init: Path | None = None  # a model to fine-tune

    def earlier(self, pretrained: bool) -> Checkpoint | None:
        """The model to fine-tune, once it is known to agree with the other options."""
        given = {"--weights": self.weights, "--init": self.init, "--no-pretrained": not pretrained}
        if len(stated := [option for option, value in given.items() if value]) > 1:
            raise InputError(f"{' and '.join(stated)} contradict each other; keep one")
        if not self.init:
            return None
        earlier = open_checkpoint(self.init)
        if not isinstance(earlier.model, TrainableNetwork):
            raise InputError(
                f"{self.init} is not one of fcnkit's own networks, so it can be exported but not "
                "trained; drop --init"
            )
        backbone = earlier.model.architecture.backbone
        if self.choices.get("backbone", backbone) != backbone:
            raise InputError(f"{self.init} has the backbone {backbone}; drop --backbone")
        return earlier

    def architecture(self, earlier: Checkpoint | None, *, fine_tunes: bool) -> Architecture:
        """`fine_tunes`: the recipe is one that changes the whole backbone, as dinov2's does not."""
        usual = Architecture(backbone=DEFAULT_BACKBONE)
        if earlier:
            usual = earlier.model.architecture
        elif self.choices.get("backbone") is None and (fine_tunes or not self._may_be_dinov2()):
            usual = Architecture(backbone=CONVOLUTIONAL_BACKBONE)
        architecture = replace(usual, **self.choices)  # type: ignore[arg-type]
        family_of(architecture)
        return architecture

    def for_thin_classes(self, architecture: Architecture, widths: Sequence[float]) -> Architecture:
        if self.init or "model" in self.choices:
            return architecture
        finer = for_thin_classes(architecture, widths)
        if finer != architecture:
            log.info(
                "the classes are thin, so the model is %s; --model fcn8s runs faster", finer.model
            )
        return finer

    def checkpoint(
        self,
        architecture: Architecture,
        spec: ModelSpec,
        earlier: Checkpoint | None,
        *,
        pretrained: bool,
        as_student: bool,
    ) -> Checkpoint:
        model = new_network(architecture, len(spec.classes))
        spec = replace(spec, **model.backbone.normalisation._asdict())
        if model.tiling:
            spec = replace(spec, tile=model.tiling[0], margin=model.tiling[1])
        if earlier:
            known = {plain_name(name): label for label, name in enumerate(earlier.spec.classes)}
            names = enumerate(map(plain_name, spec.classes))
            shared = {label: known[name] for label, name in names if name in known}
            model.take_over(earlier.model, shared)
            if (count := len(spec.classes)) > len(shared):
                log.info("fine-tuning: %d of the %d classes keep their weights", len(shared), count)
            spec = replace(
                spec, mean=earlier.spec.mean, std=earlier.spec.std, channels=earlier.spec.channels
            )
        elif pretrained:
            model.load_pretrained(self.weights, as_student=as_student)
        return Checkpoint(model, spec)

    def _may_be_dinov2(self) -> bool:
        return not self.weights or self.weights.is_dir() or holds_dinov2(read_tensors(self.weights))


def for_thin_classes(architecture: Architecture, widths: Sequence[float]) -> Architecture:
    """A finer stride, if the network has one and a quarter of the classes are that thin."""
    if not widths:
        return architecture
    width = max(np.quantile(widths, 0.25, method="lower"), family_of(architecture).finest_stride)
    model = next(name for name, stride in STRIDES.items() if stride <= min(width, 8))
    return replace(architecture, model=model)
