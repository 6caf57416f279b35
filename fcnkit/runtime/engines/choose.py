"""Opening a model on an engine. An engine asked for by name runs or fails."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fcnkit.core.errors import InputError, SetupError, check_choice
from fcnkit.core.files import PathLike
from fcnkit.runtime.engines.base import Engine, EngineOptions
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.engines.cuda import CudaEngine, cuda_library
from fcnkit.runtime.engines.gpu.device import Gpu
from fcnkit.runtime.engines.tensorrt.engine import TrtEngine
from fcnkit.runtime.engines.tensorrt.files import BuiltEngine, is_engine_file
from fcnkit.runtime.engines.tensorrt.library import find_tensorrt
from fcnkit.runtime.graph.half import at_precision
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.ort import onnxruntime

# Each engine, with what finds its library, in the order that `auto` tries them.
ENGINES: dict[str, Callable[[], object]] = {
    "trt": find_tensorrt,
    "cuda": cuda_library,
    "cpu": onnxruntime,
}

log = logging.getLogger("fcnkit")


def open_engine(model: PathLike | ModelFile, name: str, options: EngineOptions) -> Engine:
    check_choice("the engine", name, [*ENGINES, "auto"])
    if not isinstance(model, ModelFile | str | os.PathLike):
        raise InputError(f"the model is a {type(model).__name__}; give the path of an .onnx")
    if not isinstance(model, ModelFile):
        if is_engine_file(Path(model)):
            return _open_built(Path(model), name, options)
        model = ModelFile.load(model)
    if name == "auto":
        return _open_first_that_runs(model, options)

    model.spec.check_fits(name)
    require_engine(name, options.device)
    if name == "trt":
        return TrtEngine.from_onnx(model, find_tensorrt(), Gpu(options.device), options)
    model = at_precision(model, options.precision)
    return (
        CudaEngine(model, Gpu(options.device), options)
        if name == "cuda"
        else CpuEngine(model, options.threads)
    )


def require_engine(name: str, device: int = 0, *, quick: bool = False) -> None:
    """Fail with one error that names all that an engine lacks here: its GPU, its library.

    `quick` stops at the first, so that a machine with no GPU never imports a GPU library.
    """
    check_choice("the engine", name, ENGINES)
    needs: list[Callable[[], object]] = [] if name == "cpu" else [partial(Gpu, device, name)]
    missing = []
    for need in (*needs, ENGINES[name]):
        try:
            need()
        except SetupError as error:
            missing.append(str(error))
            if quick:
                break
    if missing:
        raise SetupError(f"the {name} engine cannot run: {'. Also, '.join(missing)}")


def _open_first_that_runs(model: ModelFile, options: EngineOptions) -> Engine:
    passed_over = []
    for name in filter(model.spec.fits, ENGINES):
        level = logging.DEBUG
        try:
            require_engine(name, options.device, quick=True)
            level = logging.WARNING  # it is installed and has its GPU, so a failure is news
            engine = open_engine(model, name, options)
        except SetupError as error:
            log.log(level, "auto passed over %s: %s", name, error)
            passed_over.append(f"\n  {error}")
        else:
            log.info("auto took the %s engine: %s", name, engine.description)
            return engine
    raise SetupError(f"no engine can run here:{''.join(passed_over)}")


def _open_built(path: Path, name: str, options: EngineOptions) -> Engine:
    if name not in ("trt", "auto"):
        raise InputError(f"{path} is a TensorRT engine, so it cannot run on {name}; give the .onnx")
    built = BuiltEngine.load(path)
    require_engine("trt", options.device)
    return TrtEngine.from_file(built, path, find_tensorrt(), Gpu(options.device), options)
