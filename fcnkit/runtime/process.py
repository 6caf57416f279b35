"""Keeping native libraries safe when the process forks or exits."""

import atexit
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_fork_handlers = weakref.WeakKeyDictionary[Any, Callable[[Any], None]]()
_forking = threading.local()

NO_FORK = threading.RLock()  # hold it from making an object until its handler is registered


def after_fork(method: Any) -> None:
    """Call a bound method in every forked child, for as long as its object lives."""
    _fork_handlers[method.__self__] = method.__func__


def never_free(thing: object) -> None:
    """For a forked child: a destructor there would wait for threads that only the parent has."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def never_free_after_fork(thing: object) -> None:
    _fork_handlers[thing] = never_free


class _DaemonCalls:
    """Python ends a daemon thread when it next asks for the GIL after exit. Inside C++ code, that
    aborts the process. So exit waits for such calls, and allows no new ones."""

    def __init__(self) -> None:
        self.reset()
        after_fork(self.reset)

    def reset(self) -> None:
        self._change = threading.Condition()
        self._count = 0
        self._exiting_thread: int | None = None

    @contextmanager
    def one(self) -> Iterator[None]:
        with self._change:
            if self._exiting_thread not in (None, threading.get_ident()):
                raise SystemExit  # which ends a thread without a traceback
            self._count += 1
        try:
            yield
        finally:
            with self._change:
                self._count -= 1
                self._change.notify()

    def finish(self) -> None:
        with self._change:
            self._exiting_thread = threading.get_ident()
            self._change.wait_for(lambda: self._count <= 0)


_daemon_calls = _DaemonCalls()


def native_call() -> AbstractContextManager[None]:
    """Put this around any call into C++ that releases the GIL."""
    is_daemon = threading.current_thread().daemon  # Python itself waits for the other threads
    return _daemon_calls.one() if is_daemon else nullcontext()


def _before_fork() -> None:
    """Hold every owner, since the child drops other threads' objects before any handler runs."""
    NO_FORK.acquire()
    owners = [reference() for reference in _fork_handlers.keyrefs()]
    _forking.owners = [owner for owner in owners if owner is not None]


def _in_parent() -> None:
    _forking.owners = []
    NO_FORK.release()


def _in_child() -> None:
    for owner in _forking.owners:
        _fork_handlers[owner](owner)
    _forking.owners = []
    NO_FORK.release()


atexit.register(_daemon_calls.finish)
if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
