"""Opening any MODEL that the command line takes: `.onnx`, `.engine` or `.pt`."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fcnkit.core.errors import InputError, SetupError
from fcnkit.core.image_files import open_image, upright_size
from fcnkit.core.sizes import Size, check_run_size
from fcnkit.runtime.engines.base import Engine, EngineOptions
from fcnkit.runtime.engines.choose import open_engine, require_engine
from fcnkit.runtime.engines.tensorrt.files import BuiltEngine, is_engine_file
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.profile import DEFAULT_MAX, Profile


def is_checkpoint(path: Path) -> bool:
    return path.suffix.lower() in (".pt", ".pth", ".tar", ".safetensors", ".ckpt", ".bin")


def read_exported(path: Path) -> ModelFile | BuiltEngine:
    """For its spec and probes, which need no engine."""
    return BuiltEngine.load(path) if is_engine_file(path) else ModelFile.load(path)


def open_model(
    path: Path,
    engine: str,
    options: EngineOptions,
    images: Sequence[Path] = (),
    max_side: int | None = None,
    *,
    whole: bool = False,
) -> Engine:
    """If a TensorRT engine gets built, it has room for those `images` that will not be tiled."""
    if is_engine_file(path):
        return open_engine(path, engine, options)
    if not is_checkpoint(path):
        model = ModelFile.load(path)
        if whole or model.spec.margin is None:
            options = with_room_for(images, options, engine, max_side or model.spec.max_side)
        return open_engine(model, engine, options)
    if engine not in ("auto", "pytorch") or options.precision not in (None, "fp32"):
        raise InputError(
            f"{path} is a checkpoint, which runs only on PyTorch and in fp32; run "
            f"`fcnkit export {path}` and give the .onnx"
        )
    from fcnkit.importers.checkpoints import open_checkpoint
    from fcnkit.models.engine import TorchEngine, best_device

    checkpoint = open_checkpoint(path)
    for note in checkpoint.notes:
        logging.getLogger("fcnkit").info("%s", note)
    return TorchEngine(checkpoint.model.to(best_device(options.device)), checkpoint.spec)


def with_room_for(
    images: Sequence[Path], options: EngineOptions, engine: str, max_side: int | None
) -> EngineOptions:
    if not images or engine not in ("trt", "auto"):
        return options
    try:
        require_engine("trt", options.device, quick=True)
    except SetupError:
        return options
    largest = DEFAULT_MAX
    for path in images:
        with suppress(InputError), open_image(path) as image:  # a bad one is reported in its turn
            size = upright_size(image).shrunk(max_side)
            check_run_size(1, size)
            largest = Size(*map(max, largest, size))
    return replace(options, profile=Profile.of(max_size=largest))
