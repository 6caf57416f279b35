"""All that the passes, and the proof, need of an original."""

from abc import ABC, abstractmethod
from pathlib import Path

from onnx import ModelProto

from fcnkit.core.images import Floats, Pixels
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.importers.options import Statement
from fcnkit.runtime.probes import Probes

PROBE_SIZE = Size(96, 128)


class Source(ABC):
    spec: ModelSpec
    notes: list[str]  # what was taken for all that a foreign file does not say

    @property
    def is_foreign(self) -> bool:
        return bool(self.notes)

    @abstractmethod
    def scores(self, images: Pixels) -> Floats:
        """The original's own NxCxHxW answer for RGB bytes, with preprocessing of its own."""

    @abstractmethod
    def weights_hash(self) -> str: ...

    @abstractmethod
    def plain_graph(self) -> ModelProto:
        """Normalised float NCHW `image` in, `logits` of the same size out."""

    @abstractmethod
    def probes(self) -> Probes: ...


def open_source(path: Path, statement: Statement) -> Source:
    if path.suffix.lower() == ".onnx":
        from fcnkit.export.sources.graph import GraphSource

        return GraphSource(path, statement)
    import fcnkit.models  # noqa: F401  (names the extra to install, if PyTorch is missing)
    from fcnkit.export.sources.module import ModuleSource

    return ModuleSource.from_file(path, statement)
