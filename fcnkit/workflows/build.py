"""`build`: make a TensorRT engine file, or check that another engine takes the model."""

from dataclasses import dataclass, replace
from pathlib import Path

from fcnkit.core.errors import CheckFailedError, InputError, SetupError, check_choice
from fcnkit.core.files import check_output
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.choose import ENGINES, open_engine
from fcnkit.runtime.engines.gpu.device import Gpu
from fcnkit.runtime.engines.tensorrt.build import build_engine, fingerprint
from fcnkit.runtime.engines.tensorrt.engine import TrtEngine
from fcnkit.runtime.engines.tensorrt.files import ENGINE_SUFFIXES
from fcnkit.runtime.engines.tensorrt.library import find_tensorrt
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.profile import Profile


@dataclass(frozen=True)
class Built:
    description: str
    path: Path | None  # only `trt` writes a file
    probed: bool  # False if there was no GPU to run it on


def build(source: Path, engine: str, output: Path | None, options: EngineOptions) -> Built:
    check_choice("the engine", engine, ENGINES)
    model = ModelFile.load(source)
    if engine == "trt":
        return _build_trt(model, source, output, options)
    if output or options.profile:
        raise InputError(f"the {engine} engine has no file and no size range; drop those options")
    with open_engine(model, engine, replace(options, check_probes=False)) as running:
        if faults := running.probe(model.probes).faults:
            raise CheckFailedError(
                f"{source} fails its probes on {running.description}: {'; '.join(faults)}; "
                "export it again"
            )
        return Built(f"{running.description}, {running.spec.precision}", None, probed=True)


def _build_trt(
    model: ModelFile, source: Path, output: Path | None, options: EngineOptions
) -> Built:
    variant = "" if options.precision in (None, model.spec.precision) else f".{options.precision}"
    path = output or source.with_name(f"{source.stem}{variant}.engine")
    check_output(path, ENGINE_SUFFIXES, source)
    trt = find_tensorrt()
    try:
        gpu = Gpu(options.device, extra="trt")
    except SetupError:
        if not trt.is_rtx:
            raise
        gpu = None
    marks = fingerprint(model, options.precision, options.profile or Profile(), trt, gpu)
    built = build_engine(model, marks, trt, gpu)
    if gpu:
        TrtEngine(built, trt, gpu, check_probes=True).close()
    built.save(path)
    return Built(f"{marks.machine}; {marks.precision}, {marks.profile}", path, gpu is not None)
