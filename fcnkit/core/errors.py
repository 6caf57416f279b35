"""The errors that fcnkit raises, and the one way to import an optional package."""

import errno
import os
import re
from collections.abc import Collection
from importlib import import_module
from typing import Any

# Unless told not to before they are imported, these libraries report their use to their makers.
TELEMETRY_SWITCHES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")
# PyTorch and ONNX Runtime report a failed allocation only in the text of a general error.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate|not enough memory|bad.alloc|ALLOC_FAILED"
    r"|can't start new thread|DataLoader worker .*(Killed|Bus error)",
    re.IGNORECASE,
)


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


def is_out_of_memory(error: BaseException | None) -> bool:
    """Did memory run out, here or in the error that caused this one?"""
    if error is None:
        return False
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    # Our own messages, and OSError's, quote file names.
    if not isinstance(error, FcnkitError | OSError) and _OUT_OF_MEMORY.search(str(error)):
        return True
    return is_out_of_memory(error.__cause__)


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def install_command(extra: str) -> str:
    from fcnkit.core.installing import pip_command  # importlib.metadata is slow to import

    return pip_command(extra)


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
