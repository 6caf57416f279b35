"""Opening a model on an engine. An engine asked for by name runs or fails."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fcnkit.core.errors import (
    CheckFailedError,
    FcnkitError,
    InputError,
    ModelError,
    SetupError,
    check_choice,
)
from fcnkit.core.files import PathLike
from fcnkit.runtime.engines.base import Engine, EngineOptions
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.engines.cpu.mnn.engine import MnnEngine
from fcnkit.runtime.engines.cpu.openvino.engine import OpenVinoEngine
from fcnkit.runtime.engines.cuda import CudaEngine
from fcnkit.runtime.engines.tensorrt.engine import TrtEngine
from fcnkit.runtime.model_file import ModelFile

# The fastest first, for a model that each is preferred for.
ENGINES: dict[str, type[Engine]] = {
    each.name: each for each in (TrtEngine, CudaEngine, MnnEngine, OpenVinoEngine, CpuEngine)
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
    if name != "auto":
        ENGINES[name].check_takes(model.spec, options.precision)
        ENGINES[name].require(options.device)
    if tuned := _open_as_tuned(model, name, options):
        return tuned
    if name == "auto":
        return _open_first_that_runs(model, options)
    return ENGINES[name].open(model, options)


def _open_as_tuned(model: ModelFile, name: str, options: EngineOptions) -> Engine | None:
    """On the spec's engine and at its precision, unless the caller chose, or they fail here."""
    spec = model.spec
    if not spec.engine or options.precision or name not in ("auto", spec.engine):
        return None
    if name != "auto" and not spec.run_precision:  # nothing is left to the spec
        return None
    try:
        kind = engine_named(spec.engine)
        kind.check_takes(spec, spec.run_precision)
        kind.require(options.device, quick=True)
        return kind.open(model, replace(options, precision=spec.run_precision))
    except (SetupError, InputError, CheckFailedError) as error:
        tuned = " in ".join(filter(None, (spec.engine, spec.run_precision)))
        log.warning("%s was tuned for %s, and may be slower here: %s", model.name, tuned, error)
        return None


def _open_first_that_runs(model: ModelFile, options: EngineOptions) -> Engine:
    kinds = [each for each in ENGINES.values() if each.takes(model.spec, options.precision)]
    if not kinds:
        raise InputError(f"no engine runs {model.name} in {options.precision}; drop the precision")
    lacks: list[str] = []
    failures: dict[str, FcnkitError] = {}  # of engines that have all they need, so these are news
    for kind in sorted(kinds, key=lambda each: not each.is_preferred(model, options)):
        try:
            kind.require(options.device, quick=True)
        except SetupError as error:
            log.debug("auto passed over %s: %s", kind.name, error)
            lacks.append(str(error))
            continue
        try:
            engine = kind.open(model, options)
        except (SetupError, ModelError, CheckFailedError) as error:
            if not (kind.is_optional or isinstance(error, SetupError)):
                raise
            failures[kind.name] = error
            continue
        for name, failure in failures.items():
            log.warning("auto passed over %s: %s", name, failure)
        log.info("auto took the %s engine: %s", kind.name, engine.description)
        return engine
    if failures:
        raise next(iter(failures.values()))
    raise SetupError("\n  ".join(["no engine can run here:", *lacks]))
