"""One compiled model for any input, and a faster one for each kind of input that keeps coming.

Compiling takes as long as a dozen runs, and each model holds its own copy of the weights. So a
model must be earned, and is compiled in the background while a more general one carries on.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from fcnkit.core.errors import SetupError
from fcnkit.runtime.engines.cpu.openvino.library import Compiled, Settings
from fcnkit.runtime.process import after_fork

RECENT_RUNS = 64
STEADY_RUNS = 24  # of the recent ones; so two shapes at most are steady at a time
MAX_SPECIALISED = 4  # two shapes, each for single calls and for streams
IDLE_RUNS_BEFORE_EVICTION = 500

log = logging.getLogger("fcnkit")


class Network:
    def __init__(self, compile_with: Callable[[Settings], Compiled], general: Settings) -> None:
        self._compile_with, self._general_settings = compile_with, general
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        """Again in a forked child, which has none of the models' threads."""
        self._general: Compiled | None = None
        self._specialised: dict[Settings, Compiled | None] = {}  # None: not ready, or it failed
        self._last_run: dict[Settings, int] = {}
        self._recent: deque[tuple[Settings, Settings]] = deque(maxlen=RECENT_RUNS)
        self._runs = 0
        self._compiler: threading.Thread | None = None
        self._lock, self._general_lock = threading.Lock(), threading.Lock()

    def general(self) -> Compiled:
        with self._general_lock:
            self._general = self._general or self._compile_with(self._general_settings)
            return self._general

    def __call__(self, tensor: NDArray[Any], streams: int = 1, *, warming_up: bool = False) -> Any:
        """`streams` such runs are under way at once. `warming_up` compiles for the shape now."""
        any_shape = self._general_settings._replace(streams=streams)
        exact = any_shape._replace(shape=tensor.shape)
        if warming_up and exact != self._general_settings:
            self._compile_now(exact)
        return (self._best_ready(exact, any_shape) or self.general())(tensor)

    def wait(self) -> None:
        """Until nothing is being compiled."""
        if compiler := self._compiler:
            compiler.join()

    def _best_ready(self, exact: Settings, any_shape: Settings) -> Compiled | None:
        """Also begins to compile a better one, if that has been earned."""
        with self._lock:
            self._runs += 1
            self._recent.append((exact, any_shape))
            for settings in (exact, any_shape):
                if settings in self._specialised:
                    self._last_run[settings] = self._runs
                    if model := self._specialised[settings]:
                        return model
                elif settings != self._general_settings and self._is_steady(settings):
                    self._begin(settings, IDLE_RUNS_BEFORE_EVICTION)
        return None

    def _is_steady(self, settings: Settings) -> bool:
        return sum(settings in suitable for suitable in self._recent) >= STEADY_RUNS

    def _compile_now(self, settings: Settings) -> None:
        self.wait()
        with self._lock:
            if settings not in self._specialised:
                self._begin(settings, idle_runs=0)
        self.wait()

    def _begin(self, settings: Settings, idle_runs: int) -> None:
        """One at a time. With no room, it replaces a model that has been idle for `idle_runs`."""
        if self._compiler and self._compiler.is_alive():
            return
        if len(self._specialised) >= MAX_SPECIALISED:
            stalest = min(self._last_run, key=self._last_run.__getitem__)
            if self._runs - self._last_run[stalest] < idle_runs:
                return
            del self._specialised[stalest], self._last_run[stalest]
        self._specialised[settings], self._last_run[settings] = None, self._runs
        compiler = threading.Thread(target=self._compile, args=[settings], name="fcnkit")
        with suppress(RuntimeError):  # Python is exiting, or has no thread to spare
            compiler.start()
            self._compiler = compiler

    def _compile(self, settings: Settings) -> None:
        try:
            self._specialised[settings] = self._compile_with(settings)
        except SetupError as error:
            log.warning("some inputs will run more slowly: %s", error)
