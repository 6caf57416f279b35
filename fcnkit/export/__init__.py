"""Export: plain ONNX first, then passes over the graph, then verification."""

from fcnkit.export.pipeline import Exported, export
from fcnkit.importers.options import ImportOptions

__all__ = ["Exported", "ImportOptions", "export"]
