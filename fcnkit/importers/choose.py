"""Which importer reads a file. PyTorch is imported only for a file that needs it."""

from pathlib import Path

from fcnkit.importers.onnx_graph import GraphSource
from fcnkit.importers.options import ImportOptions
from fcnkit.importers.source import Source


def open_source(path: Path, options: ImportOptions) -> Source:
    if path.suffix.lower() == ".onnx":
        return GraphSource(path, options)
    import fcnkit.models  # noqa: F401  (names the extra to install, if PyTorch is missing)
    from fcnkit.importers.module import ModuleSource

    return ModuleSource.from_file(path, options)
