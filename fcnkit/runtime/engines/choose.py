"""Opening a model on an engine. An engine asked for by name runs or fails."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fcnkit.core.errors import CheckFailedError, InputError, SetupError, check_choice
from fcnkit.core.files import PathLike
from fcnkit.runtime.engines.base import Engine, EngineOptions
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.engines.cpu.openvino.engine import OpenVinoEngine
from fcnkit.runtime.engines.cuda import CudaEngine
from fcnkit.runtime.engines.tensorrt.engine import TrtEngine
from fcnkit.runtime.model_file import ModelFile

ENGINES: dict[str, type[Engine]] = {
    each.name: each for each in (TrtEngine, CudaEngine, CpuEngine, OpenVinoEngine)
}

log = logging.getLogger("fcnkit")


def engine_named(name: str) -> type[Engine]:
    check_choice("the engine", name, ENGINES)
    return ENGINES[name]


def usable_engines(device: int = 0) -> list[type[Engine]]:
    """Those that have their libraries and their device here."""
    usable = []
    for kind in ENGINES.values():
        with suppress(SetupError):
            kind.require(device, quick=True)
            usable.append(kind)
    return usable


def engine_of_file(path: Path) -> type[Engine] | None:
    """The engine whose own kind of file this is."""
    suffix = path.suffix.lower()
    return next((each for each in ENGINES.values() if suffix in each.file_suffixes), None)


def open_engine(model: PathLike | ModelFile, name: str, options: EngineOptions) -> Engine:
    check_choice("the engine", name, [*ENGINES, "auto"])
    if not isinstance(model, ModelFile | str | os.PathLike):
        raise InputError(f"the model is a {type(model).__name__}; give the path of an .onnx")
    if not isinstance(model, ModelFile):
        if owner := engine_of_file(Path(model)):
            if name not in (owner.name, "auto"):
                raise InputError(
                    f"{model} was built for {owner.name}, so it cannot run on {name}; "
                    "give the .onnx"
                )
            return owner.open_file(Path(model), options)
        model = ModelFile.load(model)
    if name == "auto":
        return _open_as_tuned(model, name, options) or _open_first_that_runs(model, options)
    ENGINES[name].check_takes(model.spec, options.precision)
    ENGINES[name].require(options.device)
    return _open_as_tuned(model, name, options) or ENGINES[name].open(model, options)


def _open_as_tuned(model: ModelFile, name: str, options: EngineOptions) -> Engine | None:
    """On the engine and at the precision that the spec prefers, unless the caller chose others."""
    spec = model.spec
    precision = options.precision or spec.run_precision
    if not spec.engine or name not in ("auto", spec.engine):
        return None
    if name != "auto" and precision == options.precision:  # nothing is left to the spec
        return None
    try:
        kind = engine_named(spec.engine)
        kind.check_takes(spec, precision)
        kind.require(options.device, quick=True)
        return kind.open(model, replace(options, precision=precision))
    except (SetupError, InputError, CheckFailedError) as error:
        tuned = " in ".join(filter(None, (spec.engine, spec.run_precision)))
        log.warning("%s was tuned for %s, and will be slower here: %s", model.name, tuned, error)
        return None


def _open_first_that_runs(model: ModelFile, options: EngineOptions) -> Engine:
    passed_over = []
    for kind in (each for each in ENGINES.values() if each.takes(model.spec, options.precision)):
        level = logging.DEBUG
        try:
            kind.require(options.device, quick=True)
            level = logging.WARNING  # it is installed and has its GPU, so a failure is news
            engine = kind.open(model, options)
        except SetupError as error:
            log.log(level, "auto passed over %s: %s", kind.name, error)
            passed_over.append(f"\n  {error}")
        else:
            log.info("auto took the %s engine: %s", kind.name, engine.description)
            return engine
    raise SetupError(f"no engine can run here:{''.join(passed_over)}")
