"""Opening any MODEL that the command line takes: `.onnx`, `.engine`, or a PyTorch source."""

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
from fcnkit.core.tiling import tiles_by_default
from fcnkit.importers.options import NOTHING_STATED, ImportOptions
from fcnkit.importers.source import WEIGHTS_SUFFIXES, is_pretrained, open_source
from fcnkit.runtime.engines.base import Engine, EngineFile, EngineOptions
from fcnkit.runtime.engines.choose import engine_of_file, open_engine
from fcnkit.runtime.model_file import ModelFile


def is_checkpoint(path: Path) -> bool:
    """Whether only PyTorch runs it: weights, a builder's file, a folder or a name on the hub."""
    return path.suffix.lower() in (*WEIGHTS_SUFFIXES, ".py") or is_pretrained(path)


def read_exported(path: Path) -> ModelFile | EngineFile:
    """For its spec and probes, which need no engine."""
    owner = engine_of_file(path)
    return owner.read_file(path) if owner else ModelFile.load(path)


def read_spec(path: Path, stated: ImportOptions = NOTHING_STATED) -> ModelSpec:
    return (open_source(path, stated) if is_checkpoint(path) else read_exported(path)).spec


def open_model(
    path: Path,
    engine: str,
    options: EngineOptions,
    image_sizes: Iterable[Size] = (),
    max_side: int | None = None,
    tile: int | None = None,
    stated: ImportOptions = NOTHING_STATED,
) -> Engine:
    """The engine has room for `image_sizes`, if the model cannot run such images in tiles."""
    if stated != NOTHING_STATED and not is_checkpoint(path):
        raise InputError(
            f"{path} runs as it was exported; give {', '.join(stated.given)} to `fcnkit export`"
        )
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
    source = open_source(path, stated)
    from fcnkit.models.engine import TorchEngine, best_device

    for note in source.notes:
        logging.getLogger("fcnkit").info("%s", note)
    assert source.module is not None
    return TorchEngine(source.module.to(best_device(options.device)), source.spec)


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
