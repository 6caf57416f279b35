"""Downloads from the Hugging Face hub."""

import errno
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fcnkit.core.errors import SetupError, first_line, require

RETRY_SECONDS = (1, 4)  # the wait before each further try
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_ABSENT_STATUSES = (401, 403, 404)  # the hub does not tell a private model from none
_CANNOT_WRITE = (
    errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST,
)  # fmt: skip

_Result = TypeVar("_Result")


def download_file(repository: str, file: str, remedy: str) -> Path:
    return Path(downloading(repository, lambda: _hub().hf_hub_download(repository, file), remedy))


def download_files(
    repository: str, patterns: Sequence[str], remedy: str, revision: str | None = None
) -> Path:
    """The cached folder, named after its revision, with those files that match."""

    def download() -> str:
        return _hub().snapshot_download(repository, revision=revision, allow_patterns=[*patterns])

    return Path(downloading(repository, download, remedy))


def downloading(name: str, call: Callable[[], _Result], remedy: str) -> _Result:
    """Make a call that downloads, and again after a passing server error.

    The hub's client repeats only the request for a file's size, not that for a list or a file.
    """
    cache, waits = _hub(".constants").HF_HUB_CACHE, list(RETRY_SECONDS)
    while True:
        try:
            return call()
        except Exception as error:  # the hub passes on its HTTP client's own errors
            if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
                raise SetupError(
                    f"cannot download {name}: the cache {cache} cannot be written "
                    f"({error.strerror}); set HF_HUB_CACHE to a writable folder with room"
                ) from error
            status, cause = _status_and_cause(error)
            if status not in _PASSING_STATUSES or not waits:
                raise SetupError(
                    f"cannot download {name} from the Hugging Face hub ({cause}); {remedy}"
                ) from error
        logging.getLogger("fcnkit").info("the hub answered %s; trying again", status)
        time.sleep(waits.pop(0))


def _status_and_cause(error: BaseException) -> tuple[int | None, str]:
    """The hub's client wraps the error that it met in one of its own."""
    if status := getattr(getattr(error, "response", None), "status_code", None):
        meaning = "no such model is open to you" if status in _ABSENT_STATUSES else "a fault"
        return status, f"it answered {status}: {meaning}"
    return _status_and_cause(error.__cause__) if error.__cause__ else (None, first_line(error))


def _hub(submodule: str = "") -> Any:
    """The package is lazy, and does not import its submodules."""
    return require(f"huggingface_hub{submodule}", extra="train", purpose="Downloading a model")
