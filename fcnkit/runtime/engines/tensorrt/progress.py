"""A status line on a terminal while TensorRT builds, which can take minutes."""

import sys
import threading
import time
from typing import Any


def progress_monitor(api: Any) -> Any:
    class Monitor(api.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self._lock = threading.Lock()  # the builder calls from several threads
            self._began = time.monotonic()
            self._steps: dict[str, int] = {}

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            with self._lock:
                self._steps[phase] = steps
                self._show(phase, 0)

        def step_complete(self, phase: str, step: int) -> bool:
            try:
                with self._lock:
                    self._show(phase, step + 1)
            except KeyboardInterrupt:  # Ctrl-C cannot cross the builder, but this stops it
                return False
            return True

        def phase_finish(self, phase: str) -> None:
            with self._lock:
                self._steps.pop(phase, None)
                if not self._steps:
                    print(f"\r{'':79}\r", end="", file=sys.stderr, flush=True)

        def _show(self, phase: str, done: int) -> None:
            seconds = time.monotonic() - self._began
            line = f"building, {seconds:.0f} s: {phase} {done}/{self._steps.get(phase, '?')}"
            print(f"\r{line:79.79}", end="", file=sys.stderr, flush=True)

    return Monitor()
