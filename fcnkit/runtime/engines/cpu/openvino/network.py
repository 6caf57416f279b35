"""One compiled model for any shape, and a faster one for each shape that keeps coming.

Compiling takes as long as dozens of runs, and each model holds its own copy of the weights. So a
shape must earn its model, which is compiled in the background while the general one carries on.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from fcnkit.core.errors import SetupError
from fcnkit.runtime.engines.cpu.openvino.library import Compiled, Settings
from fcnkit.runtime.process import after_fork

RECENT_RUNS = 64
STEADY_RUNS = 16  # of the recent ones
MAX_STATIC_MODELS = 3
IDLE_RUNS_BEFORE_EVICTION = 500

log = logging.getLogger("fcnkit")


class Network:
    _general: Compiled | None
    _general_lock: threading.Lock

    def __init__(self, compile_with: Callable[[Settings], Compiled], general: Settings) -> None:
        self._compile_with, self._general_settings = compile_with, general
        self._reset()
        after_fork(self._reset)

    def general(self) -> Compiled:
        with self._general_lock:
            self._general = self._general or self._compile_with(self._general_settings)
            return self._general

    def __call__(self, tensor: NDArray[Any], streams: int = 1, *, warming_up: bool = False) -> Any:
        """`streams` such runs are under way at once. `warming_up` compiles for the shape now."""
        settings = self._general_settings._replace(shape=tensor.shape, streams=streams)
        if warming_up:
            self.wait()
        model = self._static_model(settings, warming_up)
        if warming_up and not model:
            self.wait()
            model = self._static.get(settings)
        return (model or self.general())(tensor)

    def wait(self) -> None:
        """Until nothing is being compiled."""
        if compiler := self._compiler:
            compiler.join()

    def _reset(self) -> None:
        """Again in a forked child, which has none of the models' threads."""
        self._general = None
        self._static: dict[Settings, Compiled | None] = {}  # None: not ready, or it failed
        self._last_run: dict[Settings, int] = {}
        self._recent: deque[Settings] = deque(maxlen=RECENT_RUNS)
        self._runs = 0
        self._compiler: threading.Thread | None = None
        self._lock, self._general_lock = threading.Lock(), threading.Lock()

    def _static_model(self, settings: Settings, is_wanted: bool) -> Compiled | None:
        if settings == self._general_settings:  # a graph of one size
            return None
        with self._lock:
            self._runs += 1
            self._recent.append(settings)
            if settings not in self._static:
                is_steady = is_wanted or self._recent.count(settings) >= STEADY_RUNS
                is_busy = self._compiler and self._compiler.is_alive()
                if not is_steady or is_busy or not self._make_room(is_wanted):
                    return None
                self._static[settings] = None
                compiler = threading.Thread(target=self._compile, args=[settings], name="fcnkit")
                compiler.start()
                self._compiler = compiler
            self._last_run[settings] = self._runs
            return self._static[settings]

    def _make_room(self, at_any_cost: bool) -> bool:
        if len(self._static) < MAX_STATIC_MODELS:
            return True
        stalest = min(self._last_run, key=self._last_run.__getitem__)
        if not at_any_cost and self._runs - self._last_run[stalest] < IDLE_RUNS_BEFORE_EVICTION:
            return False
        del self._static[stalest], self._last_run[stalest]
        return True

    def _compile(self, settings: Settings) -> None:
        try:
            self._static[settings] = self._compile_with(settings)
        except SetupError as error:
            log.warning("inputs of shape %s will run more slowly: %s", settings.shape, error)
