"""The networks of the dry run: ours, and the kinds that people import."""

import hashlib
import shutil
from functools import partial
from pathlib import Path

import torch

import fcnkit
from fcnkit import ModelSpec
from fcnkit.export.convert import Converter
from fcnkit.importers.module import ModuleSource
from fcnkit.models import Architecture
from fcnkit.models.catalogue import new_network
from tests import their_networks
from tests.helpers import CLASSES, enlivened, without_zero_layers


def ours(**choices):
    return without_zero_layers(new_network(Architecture(**choices), len(CLASSES)))


OURS = {
    "fcn8s-resnet18": partial(ours, backbone="resnet18"),
    "fcn32s-learned": partial(ours, backbone="resnet18", model="fcn32s", upsample="learned"),
    "fcn8s-mobilenetv3": partial(ours, backbone="mobilenetv3"),
    "fcn4s-dinov2": partial(ours, backbone="dinov2", model="fcn4s"),
}
IMPORTED = {
    "torchvision-fcn": their_networks.jetson,
    "deeplabv3": their_networks.deeplab,
    "lraspp": their_networks.lraspp,
    "unet": their_networks.unet,
    "paper-fcn8s": partial(their_networks.Paper, 8, width=4),
}


def untrained(name: str) -> ModuleSource:
    torch.manual_seed(0)
    return ModuleSource.from_module(enlivened((OURS | IMPORTED)[name]()), ModelSpec(CLASSES))


def export_models(folder: Path) -> None:
    """Unless the folder holds those of the same source code."""
    sources = [*sorted(Path(fcnkit.__file__).parent.rglob("*.py")), Path(__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    if (folder / digest).exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    for name in OURS | IMPORTED:
        print(f"exporting {name}", flush=True)
        Converter(untrained(name)).in_float().save(folder / f"{name}.onnx")
    (folder / digest).touch()
