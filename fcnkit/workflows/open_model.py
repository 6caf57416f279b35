"""Opening any MODEL that the command line takes: `.onnx`, `.engine` or `.pt`."""

from pathlib import Path

from fcnkit.runtime.engines.base import Engine, EngineOptions
from fcnkit.runtime.engines.choose import open_engine
from fcnkit.runtime.errors import InputError
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.tensorrt.files import BuiltEngine, is_engine_file


def is_checkpoint(path: Path) -> bool:
    return path.suffix.lower() in (".pt", ".pth")


def read_exported(path: Path) -> ModelFile | BuiltEngine:
    """For its spec and probes, which need no engine."""
    return BuiltEngine.load(path) if is_engine_file(path) else ModelFile.load(path)


def open_model(path: Path, engine: str, options: EngineOptions) -> Engine:
    if not is_checkpoint(path):
        return open_engine(path, engine, options)
    if engine not in ("auto", "pytorch") or options.precision not in (None, "fp32"):
        raise InputError(
            f"{path} is a checkpoint, which runs only on PyTorch and in fp32; run "
            f"`fcnkit export {path}` and give the .onnx"
        )
    from fcnkit.models import Checkpoint
    from fcnkit.models.engine import TorchEngine, best_device

    checkpoint = Checkpoint.load(path)
    return TorchEngine(checkpoint.model.to(best_device(options.device)), checkpoint.spec)
