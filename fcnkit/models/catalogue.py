"""The networks that fcnkit trains, by the name that `--backbone` takes."""

from collections.abc import Callable
from typing import NamedTuple

from fcnkit.core.errors import InputError, check_choice
from fcnkit.models.backbones import BACKBONES
from fcnkit.models.fcn import FCN
from fcnkit.models.hybrid import Hybrid
from fcnkit.models.network import STRIDES, UPSAMPLINGS, Architecture, TrainableNetwork
from fcnkit.models.timm_backbone import PREFIX


class Family(NamedTuple):
    build: Callable[[Architecture, int], TrainableNetwork]
    finest_stride: int
    lesser_depths: tuple[int, ...] = ()  # that `tune` tries


ANY_TIMM = f"{PREFIX}NAME"
NETWORKS = {
    "dinov2": Family(Hybrid, 2, (9, 6, 4, 2)),
    **dict.fromkeys([*BACKBONES, ANY_TIMM], Family(FCN, 8)),
}

# For tests and races: every head on the main backbones, and fcn8s on the rest.
ARCHITECTURES = [
    Architecture(model=model, backbone=backbone, upsample=upsample)
    for backbone, family in NETWORKS.items()
    for model, stride in STRIDES.items()
    for upsample in UPSAMPLINGS
    if stride >= family.finest_stride and backbone not in ("resnet101", ANY_TIMM)
    if backbone in ("resnet18", "vgg16")
    or (upsample == "bilinear" and backbone == "dinov2")
    or (model, upsample) == ("fcn8s", "bilinear")
]


def family_of(architecture: Architecture) -> Family:
    """Refuses a network that does not exist."""
    name, model = architecture.backbone, architecture.model
    key = ANY_TIMM if str(name).startswith(PREFIX) else name
    check_choice("the backbone", key, NETWORKS)
    family = NETWORKS[key]
    if STRIDES.get(model, 32) < family.finest_stride:
        raise InputError(f"{name} has no {model}; use fcn{family.finest_stride}s, or dinov2")
    if architecture.depth and not family.lesser_depths:
        raise InputError(f"{name} has the depth {architecture.depth}; only dinov2 has a depth")
    return family


def new_network(architecture: Architecture, class_count: int) -> TrainableNetwork:
    return family_of(architecture).build(architecture, class_count)
