"""`doctor`: which engines really run here, and what would mend the others."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fcnkit.core.errors import CheckFailedError, FcnkitError
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.choose import ENGINES, open_engine
from fcnkit.runtime.engines.gpu.engine import GpuEngine
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.engine_checks import CHECKS, GPU_CHECKS
from fcnkit.workflows.tiny_model import tiny_model

log = logging.getLogger("fcnkit")


@dataclass
class Diagnosis:
    runs: bool
    detail: str  # what it ran on, or why it did not
    wrong: bool = False  # it ran, and gave wrong masks
    checks: dict[str, str] = field(default_factory=dict)  # "passed", or why not


def doctor(*, full: bool = False, device: int = 0) -> dict[str, Diagnosis]:
    model = tiny_model()
    found = {name: _diagnose(model, name, device) for name in ENGINES}
    for name, diagnosis in found.items():
        if full and diagnosis.runs:
            log.info("checking the %s engine", name)
            _run_checks(model, name, device, diagnosis)
    return found


def _diagnose(model: ModelFile, name: str, device: int) -> Diagnosis:
    try:
        with open_engine(model, name, EngineOptions(device=device)) as engine:
            faults = engine.probe(model.probes).faults
    except FcnkitError as error:
        return Diagnosis(False, str(error), wrong=isinstance(error, CheckFailedError))
    return Diagnosis(not faults, "; ".join([engine.description, *faults]), wrong=bool(faults))


def _run_checks(model: ModelFile, name: str, device: int, diagnosis: Diagnosis) -> None:
    kind = ENGINES[name]
    checks: list[Callable[[Any], None]] = [*CHECKS]
    if issubclass(kind, GpuEngine):
        checks += GPU_CHECKS
    for precision in (each for each in kind.precisions_here() if each != "int8"):  # it needs images
        for check in checks:
            title = f"{precision}: {check.__name__.replace('_', ' ')}"
            try:
                options = EngineOptions(precision=precision, device=device)
                with open_engine(model, name, options) as engine:
                    check(engine)
                diagnosis.checks[title] = "passed"
            except FcnkitError as error:
                diagnosis.checks[title], diagnosis.wrong = str(error), True
