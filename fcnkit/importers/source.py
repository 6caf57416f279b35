"""A source: the original that a model is exported from, and verified against."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from onnx import ModelProto

from fcnkit.core.images import Floats, Pixels
from fcnkit.core.spec import ModelSpec

if TYPE_CHECKING:
    from torch import nn


class Source(ABC):
    spec: ModelSpec
    notes: list[str]  # what was assumed where the file does not say
    module: "nn.Module | None" = None  # normalised NCHW to full-size scores, if it is PyTorch's

    @abstractmethod
    def scores(self, images: Pixels) -> Floats:
        """The original's NxCxHxW scores for RGB bytes, with preprocessing of its own."""

    @abstractmethod
    def weights_hash(self) -> str: ...

    @abstractmethod
    def plain_graph(self) -> ModelProto:
        """Normalised float NCHW `image` in, `logits` of the same size out."""
