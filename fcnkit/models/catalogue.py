"""The networks that fcnkit trains, by the name that `--backbone` takes."""

from collections.abc import Callable

from fcnkit.core.errors import check_choice
from fcnkit.models.backbones import BACKBONES
from fcnkit.models.fcn import FCN
from fcnkit.models.network import SKIP_STRIDES, UPSAMPLINGS, Architecture, TrainableNetwork

NETWORKS: dict[str, Callable[[Architecture, int], TrainableNetwork]] = {
    **dict.fromkeys(BACKBONES, FCN)
}

# For tests and races: every head on the two classic backbones, and the default one on the rest.
ARCHITECTURES = [
    Architecture(model=model, backbone=backbone, upsample=upsample)
    for backbone in NETWORKS
    for model in SKIP_STRIDES
    for upsample in UPSAMPLINGS
    if backbone in ("resnet18", "vgg16")
    or ((model, upsample) == ("fcn8s", "bilinear") and backbone != "resnet101")
]


def check_backbone(architecture: Architecture) -> None:
    check_choice("the backbone", architecture.backbone, NETWORKS)


def new_network(architecture: Architecture, class_count: int) -> TrainableNetwork:
    return NETWORKS[architecture.backbone](architecture, class_count)
