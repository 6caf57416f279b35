"""Downloads from the Hugging Face hub."""

import errno
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fcnkit.core.errors import SetupError, first_line, require

RETRY_SECONDS = (1, 4)  # the wait before each further try
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_ABSENT_STATUSES = (401, 403, 404)  # the hub does not tell a private model from none
_CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)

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
    """Make a call that downloads, and again after a passing server error."""
    cache = _hub().constants.HF_HUB_CACHE
    for attempt in itertools.count():
        try:
            return call()
        except Exception as error:  # the hub passes on its HTTP client's own errors
            causes = list(_causes(error))
            statuses = (
                getattr(getattr(each, "response", None), "status_code", 0) for each in causes
            )
            status = next(filter(None, statuses), None)
            if status in _PASSING_STATUSES and attempt < len(RETRY_SECONDS):
                logging.getLogger("fcnkit").info("the hub answered %s; trying again", status)
                time.sleep(RETRY_SECONDS[attempt])
                continue
            if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
                raise SetupError(
                    f"cannot download {name}: the cache {cache} cannot be written "
                    f"({error.strerror}); set HF_HUB_CACHE to a writable folder with room"
                ) from error
            cause = first_line(causes[-1])
            if status:
                meaning = (
                    "no such model is open to you" if status in _ABSENT_STATUSES else "a fault"
                )
                cause = f"it answered {status}: {meaning}"
            raise SetupError(
                f"cannot download {name} from the Hugging Face hub ({cause}); {remedy}"
            ) from error
    raise AssertionError


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _hub() -> Any:
    return require("huggingface_hub", extra="train", purpose="Downloading a model")
