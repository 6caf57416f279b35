"""Reading a live source ahead of its user, and keeping only the newest frame."""

import atexit
import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from fcnkit.core.errors import InputError
from fcnkit.runtime.engines.gpu.arrays import is_on_gpu
from fcnkit.runtime.process import after_fork

SECONDS_TO_STOP = 2  # a source that is stuck in a read cannot be interrupted

_readers: "weakref.WeakSet[LatestFrames]" = weakref.WeakSet()


class LatestFrames(Iterator[tuple[int, Any]]):
    """Gives each frame with its number in the source. The last one is never dropped."""

    def __init__(self, frames: Iterator[Any], copy_on_device: Callable[[Any], Any]) -> None:
        self._copy_on_device = copy_on_device
        self._change = threading.Condition()
        self._frame: tuple[int, Any] | None = None
        self._end: BaseException | None = None
        self._reader = threading.Thread(
            target=self._read, args=[frames], name="fcnkit-reader", daemon=True
        )
        self._reader.start()
        _readers.add(self)
        after_fork(self._end_in_child)

    def __next__(self) -> tuple[int, Any]:
        with self._change:
            self._change.wait_for(lambda: self._frame or self._end)
            frame, self._frame = self._frame, None
        if frame is None:
            assert self._end
            raise self._end
        return frame

    def close(self, reason: BaseException | None = None) -> None:
        self._stop(reason or StopIteration())
        if self._reader is not threading.current_thread():
            self._reader.join(SECONDS_TO_STOP)

    def _read(self, frames: Iterator[Any]) -> None:
        try:
            for index, frame in enumerate(frames):
                own = self._copy_on_device(frame) if is_on_gpu(frame) else _own_copy(frame)
                with self._change:
                    if self._end:
                        return
                    self._frame = index, own
                    self._change.notify()
            self._stop(StopIteration())
        except BaseException as error:
            self._stop(error)

    def _end_in_child(self) -> None:
        self._change, self._frame = threading.Condition(), None
        self._end = InputError(
            "this stream's source is read by the parent process; start a new stream after the fork"
        )

    def _stop(self, reason: BaseException) -> None:
        with self._change:
            self._end = self._end or reason
            self._change.notify()


@atexit.register
def _stop_readers() -> None:
    """A thread that is still inside a source's C++ code, such as OpenCV's, would abort the exit."""
    for reader in list(_readers):
        reader.close(SystemExit())


def _own_copy(frame: Any) -> Any:
    """The source may reuse its buffer. What cannot be copied is passed on as it is."""
    if isinstance(frame, memoryview):
        return bytes(frame)
    with suppress(Exception):
        return copy.deepcopy(frame)
    return frame
