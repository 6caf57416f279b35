"""Export: plain ONNX first, then passes over the graph, then verification."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fcnkit.export.pipeline import Exported, export
    from fcnkit.importers.options import ImportOptions

__all__ = ["Exported", "ImportOptions", "export"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the passes can be imported alone."""
    if name not in __all__:
        raise AttributeError(f"module 'fcnkit.export' has no attribute {name!r}")
    from fcnkit.export import pipeline

    return getattr(pipeline, name)
