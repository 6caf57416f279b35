"""Recognising other people's checkpoints from their keys and shapes. docs/import.md lists them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import fcnkit.models  # noqa: F401  # isort: skip  (first: it names the extra that brings torch)

import numpy as np
import torch

from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.spec import IMAGENET, Normalisation
from fcnkit.core.voc import VOC_CLASSES
from fcnkit.importers.metadata import Metadata, read_metadata
from fcnkit.importers.options import ImportOptions
from fcnkit.importers.outputs import OutputForm
from fcnkit.importers.unwrap import (
    Tensors,
    state_dict_in,
    without_prefixes,
    without_training_state,
)
from fcnkit.models.checkpoint import Checkpoint, is_ours
from fcnkit.models.foreign import build_network
from fcnkit.models.network import TORCHVISION_MODEL, Architecture, Network
from fcnkit.models.tensor_file import read_tensors
from fcnkit.models.weights import load_weights

_CAFFE = Normalisation(
    tuple(level / 255 for level in (104.007, 116.669, 122.679)), (1 / 255,) * 3, "bgr"
)
_SEQUENTIAL = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}


@dataclass(frozen=True)
class KnownLayout:
    title: str
    architecture: Architecture
    tensors: Tensors  # by our network's names
    class_count: int
    normalisation: Normalisation = IMAGENET
    file_names: Mapping[str, str] | None = None  # the file's own for our layers, if they differ
    aliases: tuple[str, ...] = ()  # what --arch may call it


def open_checkpoint(path: Path, options: ImportOptions | None = None) -> Checkpoint:
    """One of fcnkit's own, or another program's in a known layout."""
    return checkpoint_of(read_tensors(path), path, options or ImportOptions())


def checkpoint_of(stored: Any, path: Path, options: ImportOptions) -> Checkpoint:
    if is_ours(stored):
        checkpoint = Checkpoint.from_stored(stored, path)
        return replace(checkpoint, spec=options.renamed(checkpoint.spec, path))
    layout = _recognise(stored, path, options.arch)
    form = OutputForm(channels=layout.class_count)
    names = conventional_names(stored, path, form.class_count, layout.normalisation, options)
    spec, notes = options.spec(form.class_count, layout.normalisation, names)
    remedy = f"it looks like {layout.title}; if it is another network, build that with --from"
    with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random state
        model = build_network(layout.architecture, layout.class_count)
        load_weights(model, layout.tensors, path, remedy, layout.file_names)
        if layout.class_count == 1:
            model = _with_background(model)
    return Checkpoint(model.eval(), spec, [f"network: {layout.title}", *notes, *form.notes])


def conventional_names(
    stored: Any, path: Path, count: int, convention: Normalisation, options: ImportOptions
) -> tuple[str, ...] | None:
    """The classes of a known layout. It is an error if the file departs from the `convention`."""
    metadata = read_metadata(stored, path, count)
    if not options.states_input:
        _check_convention(convention, metadata, path)
    is_voc = count == len(VOC_CLASSES) and not metadata.other_dataset
    return metadata.classes or (VOC_CLASSES if is_voc else None)


def check_arch(arch: str | None, names: Sequence[str], title: str, path: Path) -> None:
    if arch and _plain(arch) not in map(_plain, names):
        raise InputError(f"--arch is {arch!r}, but {path} holds {title}; drop the option")


def _check_convention(convention: Normalisation, metadata: Metadata, path: Path) -> None:
    """The file's own numbers are not used, as it does not say their channel order or scale."""
    for stored, usual in ((metadata.mean, convention.mean), (metadata.std, convention.std)):
        if stored and not any(
            np.allclose(stored, np.multiply(usual, scale), rtol=0.01) for scale in (1, 255)
        ):
            raise InputError(
                f"{path} records the mean {metadata.mean} and the std {metadata.std}, which this "
                "network does not usually have; state what training used with --mean and --std, "
                f"in `fcnkit export {path}`"
            )


def _with_background(model: Network) -> Network:
    """A network of one logit, as one of two classes whose first always scores 0."""
    wider, narrow = build_network(model.architecture, 2), model.state_dict()
    for name, tensor in wider.state_dict().items():
        tensor.zero_()[tuple(slice(-side, None) for side in narrow[name].shape)] = narrow[name]
    return wider


def _recognise(stored: Any, path: Path, arch: str | None) -> KnownLayout:
    tensors = state_dict_in(stored, path)
    saved_arch = stored.get("arch") if isinstance(stored.get("arch"), str) else None
    for keys in map(without_training_state, without_prefixes(tensors)):
        found = _torchvision(keys) or _tutorial(keys) or _paper(keys, path, arch or saved_arch)
        if found:
            break
    else:
        raise ModelError(
            f"{path} has a layout that fcnkit does not know: its keys begin "
            f"{', '.join(list(tensors)[:5])[:300]}. Name a function that builds the network: "
            f"`fcnkit export {path} --from my_model.py:build --mean imagenet`"
        )
    check_arch(arch, [found.architecture.model, *found.aliases], found.title, path)
    return found


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def resnet_name(tensors: Tensors) -> str:
    """By the third stage's depth, and whether blocks have three layers."""
    blocks = {match[1] for key in tensors if (match := re.match(r"backbone\.layer3\.(\d+)", key))}
    if any(".conv3." in key for key in tensors):
        return "resnet101" if len(blocks) > 12 else "resnet50"
    return "resnet34" if len(blocks) > 3 else "resnet18"


def class_count(tensors: Tensors, layer: str) -> int:
    """2 if the layer is missing, so that loading goes on to name it."""
    found = (tensors.get(f"{layer}.{part}") for part in ("weight", "bias"))
    return next((len(each) for each in found if each is not None and each.ndim), 2)


def _torchvision(tensors: Tensors) -> KnownLayout | None:
    has_head = {"classifier.0.weight", "classifier.1.running_mean"} & tensors.keys()
    if not has_head or not any(key.startswith("backbone.layer4.") for key in tensors):
        return None
    backbone = resnet_name(tensors)
    used = {key: val for key, val in tensors.items() if not key.startswith("aux_classifier.")}
    maker = "jetson-inference" if backbone in ("resnet18", "resnet34") else "torchvision"
    title = f"{maker}'s fcn_{backbone}"
    if len(used) < len(tensors):
        title += " (its aux_classifier serves only training)"
    architecture = Architecture(model=TORCHVISION_MODEL, backbone=backbone)
    count = class_count(tensors, "classifier.4")
    return KnownLayout(title, architecture, used, count, aliases=(f"fcn_{backbone}", backbone))


def _tutorial(tensors: Tensors) -> KnownLayout | None:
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
    architecture = Architecture(model="fcn32s", backbone=resnet_name(renamed), upsample="learned")
    # The tutorial's has a bias. A copy may have none, if it has the weight.
    has_bias = "upsample.bias" in renamed or "upsample.weight" not in renamed
    file_names = {"score.0": "final_conv", "upsample": "transpose_conv"} | {
        ours: each for each, ours in layers.items()
    }
    title, count = "the d2l tutorial's FCN-32s", class_count(renamed, "score.0")
    return KnownLayout(
        title,
        replace(architecture, upsample_bias=has_bias),
        renamed,
        count,
        file_names=file_names,
        aliases=("d2l",),
    )


def _paper(tensors: Tensors, path: Path, arch: str | None) -> KnownLayout | None:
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
    count = class_count(tensors, "score_fr")
    return KnownLayout(
        f"the paper's VGG16 {name}", architecture, tensors, count, _CAFFE, aliases=(name,)
    )
