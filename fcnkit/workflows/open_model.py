"""Opening any MODEL that the command line takes: `.onnx`, `.engine` or `.pt`."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fcnkit.core.errors import InputError
from fcnkit.core.images.files import read_header
from fcnkit.core.scaling import Scaling
from fcnkit.core.sizes import Size, check_run_size
from fcnkit.core.spec import ModelSpec
from fcnkit.runtime.engines.base import Engine, EngineFile, EngineOptions
from fcnkit.runtime.engines.choose import engine_of_file, open_engine
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.resize_or_tile import tiles_by_default


def is_checkpoint(path: Path) -> bool:
    return path.suffix.lower() in (".pt", ".pth", ".tar", ".safetensors", ".ckpt", ".bin")


def read_exported(path: Path) -> ModelFile | EngineFile:
    """For its spec and probes, which need no engine."""
    owner = engine_of_file(path)
    return owner.read_file(path) if owner else ModelFile.load(path)


def read_spec(path: Path) -> ModelSpec:
    if not is_checkpoint(path):
        return read_exported(path).spec
    from fcnkit.importers.known_checkpoints import open_checkpoint

    return open_checkpoint(path).spec


def open_model(
    path: Path,
    engine: str,
    options: EngineOptions,
    image_sizes: Iterable[Size] = (),
    max_side: int | None = None,
    tile: int | None = None,
) -> Engine:
    """The engine has room for `image_sizes`, if the model cannot run such images in tiles."""
    if engine_of_file(path):
        return open_engine(path, engine, options)
    if not is_checkpoint(path):
        model = ModelFile.load(path)
        if image_sizes and not (tile or tiles_by_default(model.spec)):
            sizes = run_sizes(image_sizes, model.spec.scaling.with_max_side(max_side))
            options = replace(options, run_sizes=sizes)
        return open_engine(model, engine, options)
    if engine not in ("auto", "pytorch") or options.precision not in (None, "fp32"):
        raise InputError(
            f"{path} is a checkpoint, which runs only on PyTorch and in fp32; run "
            f"`fcnkit export {path}` and give the .onnx"
        )
    from fcnkit.importers.known_checkpoints import open_checkpoint
    from fcnkit.models.engine import TorchEngine, best_device

    checkpoint = open_checkpoint(path)
    for note in checkpoint.notes:
        logging.getLogger("fcnkit").info("%s", note)
    return TorchEngine(checkpoint.model.to(best_device(options.device)), checkpoint.spec)


def sizes_of(images: Iterable[Path]) -> Iterator[Size]:
    """The files are opened only if an engine asks. A bad one is reported in its turn."""
    for path in images:
        with suppress(InputError):
            yield read_header(path).size


def run_sizes(image_sizes: Iterable[Size], scaling: Scaling) -> Iterator[Size]:
    """As the engine gets them, less those that will be refused."""
    for size in image_sizes:
        with suppress(InputError):
            scaling.check(size)
            check_run_size(1, scaling.run_size(size))
            yield scaling.run_size(size)
