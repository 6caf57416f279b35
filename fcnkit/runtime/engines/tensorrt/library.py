"""Finding TensorRT, and hearing its errors."""

import logging
import os
from collections import deque
from functools import cache
from importlib import import_module
from typing import Any

from fcnkit.core.errors import SetupError, check_choice, install_command

CHOICE_VARIABLE = "FCNKIT_TENSORRT"
PACKAGES = ("tensorrt", "tensorrt_rtx")  # in order of preference

log = logging.getLogger("fcnkit")


class TensorRT:
    def __init__(self, package: str) -> None:
        self.api: Any = import_module(package)
        self.is_rtx = package == "tensorrt_rtx"
        self.version = f"TensorRT{'-RTX' if self.is_rtx else ''} {self.api.__version__}"
        if not self.is_rtx and [*map(int, self.api.__version__.split(".")[:2])] < [10, 3]:
            raise ImportError(f"{self.version} is older than 10.3")
        self._errors: deque[str] = deque(maxlen=3)
        self.logger = _logger(self.api, self._errors)

    def take_errors(self) -> str:
        """TensorRT returns None or False, and tells only its logger why."""
        errors = "; ".join(list(self._errors)) or "it gave no reason"
        self._errors.clear()
        return errors

    def check(self, outcome: Any, action: str) -> Any:
        if outcome is None or outcome is False:
            raise SetupError(
                f"{self.version} could not {action}: {self.take_errors()}. If memory ran out, "
                "lower --max-size or use fp16; `fcnkit doctor` checks the set-up"
            )
        return outcome


def find_tensorrt() -> TensorRT:
    """Classic TensorRT, which tunes on the GPU itself, unless it is absent or the user says."""
    chosen = os.environ.get(CHOICE_VARIABLE)
    if chosen:
        check_choice(CHOICE_VARIABLE, chosen, PACKAGES)
    causes = []
    for package in [chosen] if chosen else PACKAGES:
        try:
            return _load(package)
        except (ImportError, OSError) as error:
            causes.append(str(error))
    raise SetupError(
        f"the trt engine needs TensorRT 10.3 or later, or TensorRT-RTX ({'; '.join(causes)}); run "
        f"{install_command('trt')}, or use the extra trt-rtx for an RTX card or jetson for a Jetson"
    )


_load = cache(TensorRT)  # TensorRT keeps the first logger that it is given for good


def _logger(api: Any, errors: deque[str]) -> Any:
    class Logger(api.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.ERROR):
                errors.append(message[:400])
            if int(severity) <= int(api.ILogger.INFO):
                log.debug("TensorRT: %s", message)

    return Logger()
