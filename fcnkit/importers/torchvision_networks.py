"""torchvision's DeepLabV3 and LR-ASPP, recognised from a state dict and built by torchvision."""

from pathlib import Path
from typing import Any

from torch import nn
from torchvision.models import segmentation

from fcnkit.importers.known_checkpoints import class_count, resnet_name
from fcnkit.importers.unwrap import Tensors, state_dict_in, without_prefixes, without_training_state
from fcnkit.models.weights import load_weights


def torchvision_network(stored: Any, path: Path) -> tuple[str, nn.Module] | None:
    """Its builder's name, and the network with these weights."""
    for tensors in map(without_training_state, without_prefixes(state_dict_in(stored, path))):
        if found := _recognise(tensors):
            name, last_layer = found
            build = getattr(segmentation, name)
            network = build(num_classes=class_count(tensors, last_layer), weights_backbone=None)
            used = {key: val for key, val in tensors.items() if not key.startswith("aux_classif")}
            remedy = f"it looks like torchvision's {name}; if it is not, build it with --from"
            load_weights(network, used, path, remedy)
            return name, network
    return None


def _recognise(tensors: Tensors) -> tuple[str, str] | None:
    if "classifier.cbr.0.weight" in tensors:
        return "lraspp_mobilenet_v3_large", "classifier.low_classifier"
    if "classifier.0.project.0.weight" not in tensors:
        return None
    if "backbone.conv1.weight" not in tensors:
        return "deeplabv3_mobilenet_v3_large", "classifier.4"
    depth = 101 if resnet_name(tensors) == "resnet101" else 50
    return f"deeplabv3_resnet{depth}", "classifier.4"
