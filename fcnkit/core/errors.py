"""The errors that fcnkit raises, and the one way to import an optional package."""

import os
from collections.abc import Collection
from importlib import import_module
from typing import Any

# Unless told not to before they are imported, these libraries report their use to their makers.
TELEMETRY_SWITCHES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")


class FcnkitError(Exception):
    """Base of every error that fcnkit raises on purpose."""


class InputError(FcnkitError):
    """An image, a data set or an option is unusable."""


class ModelError(FcnkitError):
    """A checkpoint, an ONNX file or an engine file is unusable."""


class SetupError(FcnkitError):
    """This machine lacks a package or a device, or the device reported a fault."""


class CheckFailedError(FcnkitError):
    """A model ran, but its answers did not pass a check."""


def install_command(extra: str) -> str:
    return f'`pip install ".[{extra}]"` in the fcnkit checkout'


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import an optional module, or say which extra brings it."""
    for switch in TELEMETRY_SWITCHES:
        os.environ.setdefault(switch, "1")
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        raise SetupError(
            f"{purpose} needs {module}, which cannot be imported ({error}); "
            f"run {install_command(extra)}"
        ) from error


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{what} is {value!r}; it must be one of {', '.join(choices)}")
