"""A source: the original that a model is exported from, and verified against."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from onnx import ModelProto

from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.spec import ModelSpec
from fcnkit.importers.onnx_graph import GraphSource
from fcnkit.importers.options import ImportOptions

if TYPE_CHECKING:
    from torch import nn


class Source(Protocol):
    spec: ModelSpec
    notes: list[str]  # what was assumed where the file does not say

    @property
    def module(self) -> "nn.Module | None":
        """Normalised NCHW to full-size scores, if the source is PyTorch's."""

    def scores(self, images: Pixels) -> Floats:
        """The original's NxCxHxW scores for RGB bytes, with preprocessing of its own."""

    def weights_hash(self) -> str: ...

    def plain_graph(self) -> ModelProto:
        """Normalised float NCHW `image` in, `logits` of the same size out."""


def open_source(path: Path, options: ImportOptions) -> Source:
    if path.suffix.lower() == ".onnx":
        return GraphSource(path, options)
    import fcnkit.models  # noqa: F401  (names the extra to install, if PyTorch is missing)
    from fcnkit.importers.module import ModuleSource

    return ModuleSource.from_file(path, options)
