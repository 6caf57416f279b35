"""Recognising other people's checkpoints from their keys and shapes. docs/import.md lists them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.spec import IMAGENET, Normalisation
from fcnkit.models.fcn import TORCHVISION_MODEL, Architecture

Tensors = dict[str, Tensor]

_WRAPPERS = ("model_state_dict", "state_dict", "model", "model_state", "net", "network", "weights")
_PREFIXES = re.compile(r"^(?:module\.|_orig_mod\.)+")
_CAFFE = Normalisation(
    tuple(level / 255 for level in (104.007, 116.669, 122.679)), (1 / 255,) * 3, "bgr"
)
_SEQUENTIAL = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}


@dataclass(frozen=True)
class Recognised:
    title: str
    architecture: Architecture
    tensors: Tensors  # by our network's names
    class_count: int
    normalisation: Normalisation = IMAGENET
    theirs: Mapping[str, str] | None = None  # the file's name for each of ours, where they differ
    aliases: tuple[str, ...] = ()  # what --arch may call it


def state_dict_in(stored: Any, path: Path) -> Tensors:
    """Out of whatever a training script wrapped it in, less the prefixes that wrappers add."""
    while isinstance(stored, dict):
        inner = {
            key: val for key, val in stored.items() if isinstance(val, dict) and _holds_weights(val)
        }
        chosen = next((key for key in _WRAPPERS if key in inner), None)
        if chosen is None and len(inner) > 1:
            raise ModelError(
                f"{path} holds several sets of weights ({', '.join(map(str, inner))}); save the "
                f"one that you mean: torch.save(torch.load(path)[{next(iter(inner))!r}], new_path)"
            )
        if inner:
            stored = inner[next(iter(inner)) if chosen is None else chosen]
        elif _holds_weights(stored):
            return {
                _PREFIXES.sub("", key).replace("._orig_mod.", "."): value
                for key, value in stored.items()
                if isinstance(key, str) and isinstance(value, Tensor)
            }
        else:
            break
    raise ModelError(
        f"{path} holds no state dict; save one with torch.save(model.state_dict(), path)"
    )


def _holds_weights(stored: dict[Any, Any], depth: int = 3) -> bool:
    """An optimiser's state is not taken for weights: its tensors lie under numbers."""
    return any(
        isinstance(key, str)
        and (
            isinstance(val, Tensor)
            or (depth > 0 and isinstance(val, dict) and _holds_weights(val, depth - 1))
        )
        for key, val in stored.items()
    )


def recognise(stored: Any, path: Path, arch: str | None) -> Recognised:
    tensors = state_dict_in(stored, path)
    saved_arch = stored.get("arch") if isinstance(stored.get("arch"), str) else None
    # Lightning, for one, saves the network under an attribute's name.
    tops = Counter(key.partition(".")[0] for key in tensors)
    inside = re.compile(rf"^{re.escape(tops.most_common(1)[0][0])}\.(?:module\.|_orig_mod\.)*")
    for keys in (tensors, {inside.sub("", key): val for key, val in tensors.items()}):
        found = _torchvision(keys) or _tutorial(keys) or _paper(keys, path, arch or saved_arch)
        if found:
            break
    else:
        raise ModelError(
            f"{path} has a layout that fcnkit does not know: its keys begin "
            f"{', '.join(list(tensors)[:5])[:300]}. Name a function that builds the network: "
            f"`fcnkit export {path} --from my_model.py:build --mean imagenet`"
        )
    if arch and _plain(arch) not in map(_plain, (found.architecture.model, *found.aliases)):
        raise InputError(f"--arch is {arch!r}, but {path} holds {found.title}; drop the option")
    return found


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _resnet(tensors: Tensors) -> str:
    """By the third stage's depth, and whether blocks have three layers."""
    blocks = {match[1] for key in tensors if (match := re.match(r"backbone\.layer3\.(\d+)", key))}
    if any(".conv3." in key for key in tensors):
        return "resnet101" if len(blocks) > 12 else "resnet50"
    return "resnet34" if len(blocks) > 3 else "resnet18"


def _class_count(tensors: Tensors, layer: str) -> int:
    """2 if the layer is missing, so that loading goes on to name it."""
    found = (tensors.get(f"{layer}.{part}") for part in ("weight", "bias"))
    return next((len(each) for each in found if each is not None and each.ndim), 2)


def _torchvision(tensors: Tensors) -> Recognised | None:
    has_head = {"classifier.0.weight", "classifier.1.running_mean"} & tensors.keys()
    if not has_head or not any(key.startswith("backbone.layer4.") for key in tensors):
        return None
    backbone = _resnet(tensors)
    used = {key: val for key, val in tensors.items() if not key.startswith("aux_classifier.")}
    maker = "jetson-inference" if backbone in ("resnet18", "resnet34") else "torchvision"
    title = f"{maker}'s fcn_{backbone}" + " (its aux_classifier serves only training)" * (
        len(used) < len(tensors)
    )
    architecture = Architecture(model=TORCHVISION_MODEL, backbone=backbone)
    count = _class_count(tensors, "classifier.4")
    return Recognised(title, architecture, used, count, aliases=(f"fcn_{backbone}", backbone))


def _tutorial(tensors: Tensors) -> Recognised | None:
    """Copies rename its last two layers, so those are found by their shapes."""
    if not any(key.startswith("7.1.conv") for key in tensors) or "4.0.conv1.weight" not in tensors:
        return None
    layers = {theirs: f"backbone.{ours}" for theirs, ours in _SEQUENTIAL.items()}
    for key, tensor in tensors.items():
        layer = key.rpartition(".")[0]
        ours = {(1, 1): "score.0", (64, 64): "upsample"}.get(tuple(tensor.shape[2:]))  # type: ignore[arg-type]
        if ours and key.partition(".")[0] not in _SEQUENTIAL and ours not in layers.values():
            layers[layer] = ours
    names = {}
    for key in tensors:
        layer = next((each for each in layers if key.startswith(f"{each}.")), "")
        names[layers.get(layer, "") + key[len(layer) :]] = key
    renamed = {ours: tensors[theirs] for ours, theirs in names.items()}
    architecture = Architecture(model="fcn32s", backbone=_resnet(renamed), upsample="learned")
    # The tutorial's has a bias. A copy may have none, if it has the weight.
    has_bias = "upsample.bias" in renamed or "upsample.weight" not in renamed
    theirs = {"score.0": "final_conv", "upsample": "transpose_conv"} | {
        ours: each for each, ours in layers.items()
    }
    title, count = "the d2l tutorial's FCN-32s", _class_count(renamed, "score.0")
    return Recognised(
        title,
        replace(architecture, upsample_bias=has_bias),
        renamed,
        count,
        theirs=theirs,
        aliases=("d2l",),
    )


def _paper(tensors: Tensors, path: Path, arch: str | None) -> Recognised | None:
    layers = {key.partition(".")[0] for key in tensors}
    if not {"conv1_2", "conv5_3"} & layers or not {"score_fr", "fc6"} & layers:
        return None
    name = "fcn16s" if layers & {"upscore16", "score_pool4"} else "fcn32s"
    if layers & {"upscore8", "score_pool3"}:
        choices = {"fcn8s": "fcn8s", "fcn8satonce": "fcn8s-at-once"}
        if (chosen := choices.get(_plain(arch or "").removeprefix("paper"))) is None:
            raise InputError(
                f"{path} holds pytorch-fcn's FCN8s or its FCN8sAtOnce, which have the same tensors "
                "but compute differently; export it with --arch fcn8s or --arch fcn8s-at-once"
            )
        name = chosen
    architecture = Architecture(model=f"paper-{name}", backbone="vgg16", upsample="learned")
    count = _class_count(tensors, "score_fr")
    return Recognised(
        f"the paper's VGG16 {name}", architecture, tensors, count, _CAFFE, aliases=(name,)
    )
