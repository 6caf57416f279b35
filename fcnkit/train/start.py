"""The weights that a run starts from: ImageNet's, an earlier model's, or none."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from fcnkit.core.errors import InputError
from fcnkit.core.spec import ModelSpec
from fcnkit.data.labels.class_file import plain_name
from fcnkit.importers.checkpoints import open_checkpoint
from fcnkit.models import FCN, Architecture, Checkpoint
from fcnkit.models.weights import load_imagenet_weights
from fcnkit.train.recipe import Recipe

log = logging.getLogger("fcnkit")


@dataclass(frozen=True, kw_only=True)
class Start:
    choices: dict[str, str] = field(default_factory=dict)  # those of Architecture's that are stated
    weights: Path | None = None  # ImageNet weights, to use instead of the hub's
    init: Path | None = None  # a model to fine-tune

    def earlier(self, pretrained: bool) -> Checkpoint | None:
        """The model to fine-tune, once it is known to agree with the other options."""
        given = {"--weights": self.weights, "--init": self.init, "--no-pretrained": not pretrained}
        if len(stated := [option for option, value in given.items() if value]) > 1:
            raise InputError(f"{' and '.join(stated)} contradict each other; keep one")
        if not self.init:
            return None
        earlier = open_checkpoint(self.init)
        if not isinstance(earlier.model, FCN):
            raise InputError(
                f"{self.init} is not one of fcnkit's own networks, so it can be exported but not "
                "trained; drop --init"
            )
        backbone = earlier.model.architecture.backbone
        if self.choices.get("backbone", backbone) != backbone:
            raise InputError(f"{self.init} has the backbone {backbone}; drop --backbone")
        return earlier

    def architecture(self, earlier: Checkpoint | None) -> Architecture:
        return replace(earlier.fcn.architecture if earlier else Architecture(), **self.choices)  # type: ignore[arg-type]

    def checkpoint(self, spec: ModelSpec, earlier: Checkpoint | None, recipe: Recipe) -> Checkpoint:
        model = FCN(self.architecture(earlier), len(spec.classes))
        if earlier:
            _carry_over(earlier, model, spec)
            spec = replace(
                spec, mean=earlier.spec.mean, std=earlier.spec.std, channels=earlier.spec.channels
            )
        elif recipe.pretrained:
            name, is_taught = model.architecture.backbone, bool(recipe.unlabelled)
            load_imagenet_weights(model.backbone, name, self.weights, as_student=is_taught)
        return Checkpoint(model, spec)


@torch.no_grad()
def _carry_over(earlier: Checkpoint, model: FCN, spec: ModelSpec) -> None:
    """The backbone whole, and the head's weights for each class that keeps its name."""
    source = earlier.fcn
    known = {plain_name(name): label for label, name in enumerate(earlier.spec.classes)}
    shared = {
        new: known[name] for new, name in enumerate(map(plain_name, spec.classes)) if name in known
    }
    new, old = (torch.tensor(list(ids), dtype=torch.long) for ids in (shared, shared.values()))
    model.backbone = source.backbone
    model.score = torch.nn.Sequential(*list(source.score)[:-1], model.score[-1])
    for skip, stride in zip(model.score_layers[1:], model.skip_strides, strict=True):
        skip.in_channels = source.backbone.channels[stride]  # it may be pruned
        skip.weight = torch.nn.Parameter(torch.zeros(len(spec.classes), skip.in_channels, 1, 1))
    for ours, theirs in zip(model.score_layers, source.score_layers, strict=False):
        weight = ours.weight.new_zeros(
            len(spec.classes), *theirs.weight.shape[1:]
        )  # it may be pruned
        weight[new] = theirs.weight[old]
        ours.weight, ours.in_channels = torch.nn.Parameter(weight), theirs.in_channels
        assert ours.bias is not None and theirs.bias is not None  # noqa: PT018
        ours.bias[new] = theirs.bias[old]
    pairs = zip(
        [model.upsample, *model.doublings], [source.upsample, *source.doublings], strict=False
    )
    learned = torch.nn.ConvTranspose2d
    for layer, its in pairs:
        if isinstance(layer, learned) and isinstance(its, learned) and layer.stride == its.stride:
            layer.weight[new[:, None], new] = its.weight[old[:, None], old]
            if layer.bias is not None and its.bias is not None:
                layer.bias[new] = its.bias[old]
    log.info("fine-tuning: %d of the %d classes keep their weights", len(shared), len(spec.classes))
