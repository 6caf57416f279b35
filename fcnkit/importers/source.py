"""A source: the original that a model is exported from, and verified against."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from onnx import ModelProto

from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.spec import ModelSpec
from fcnkit.importers.exported import ExportedSource
from fcnkit.importers.onnx_graph import GraphSource
from fcnkit.importers.options import ImportOptions
from fcnkit.runtime.model_file import has_spec, parse_model
from fcnkit.runtime.probes import Probes

if TYPE_CHECKING:
    from torch import nn

    from fcnkit.models import Checkpoint

WEIGHTS_SUFFIXES = (".pt", ".pth", ".tar", ".safetensors", ".ckpt", ".bin")
_FILE_SUFFIXES = (*WEIGHTS_SUFFIXES, ".onnx", ".engine", ".plan", ".json", ".py")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Source(Protocol):
    spec: ModelSpec
    notes: list[str]  # what was assumed where the file does not say

    @property
    def module(self) -> "nn.Module | None":
        """Normalised NCHW to full-size scores, if the source is PyTorch's."""

    @property
    def checkpoint(self) -> "Checkpoint | None":
        """If the network is one that fcnkit builds itself, and so can save."""

    @property
    def probes(self) -> Probes | None:
        """If it has its own already."""

    def scores(self, images: Pixels) -> Floats:
        """The original's NxCxHxW scores for RGB bytes, with preprocessing of its own."""

    def weights_hash(self) -> str: ...

    def plain_graph(self) -> ModelProto:
        """Normalised float NCHW `image` in, `logits` of the same size out."""


def is_hub_name(path: Path) -> bool:
    """OWNER/NAME, unless it is a path: OWNER is here, or NAME ends as a model file does."""
    return (
        bool(_HUB_NAME.fullmatch(path.as_posix()))
        and not os.path.lexists(path.parent)
        and path.suffix.lower() not in _FILE_SUFFIXES
    )


def is_pretrained(path: Path) -> bool:
    """A folder that `save_pretrained` wrote, here or on the hub."""
    is_folder = path.is_dir() and path.suffix.lower() != ".onnx"
    return is_folder or is_hub_name(path)


def open_source(path: Path, options: ImportOptions) -> Source:
    """The one way in for anything that can be exported."""
    if path.suffix.lower() == ".onnx":
        model = parse_model(path)
        if has_spec(model):
            return ExportedSource(path, options)
        return GraphSource(model, path, options)
    import fcnkit.models  # noqa: F401  (names the extra to install, if PyTorch is missing)
    from fcnkit.importers.torch_sources import open_torch_source

    return open_torch_source(path, options, is_pretrained(path))
