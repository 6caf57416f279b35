"""Timing calls."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

WARM_UP_CALLS = 5  # enough for a GPU engine to capture its graph
MIN_CALLS = 10
PAUSE_SECONDS = 0.06  # ONNX Runtime spins for about 0.04

_Name = TypeVar("_Name")


@dataclass(frozen=True)
class Latency:
    p50_ms: float
    p95_ms: float
    p99_ms: float
    mean_ms: float
    runs: int

    @classmethod
    def of(cls, seconds: list[float]) -> "Latency":
        milliseconds = np.array(seconds) * 1000
        p50, p95, p99 = np.percentile(milliseconds, [50, 95, 99]).tolist()
        return cls(p50, p95, p99, float(milliseconds.mean()), len(seconds))


def time_calls(call: Callable[[], object], seconds: float, at_least: int) -> list[float]:
    """Each call's duration, until both the time and the count are reached."""
    durations: list[float] = []
    end = time.perf_counter() + seconds
    while len(durations) < at_least or time.perf_counter() < end:
        began = time.perf_counter()
        call()
        durations.append(time.perf_counter() - began)
    return durations


def measure(call: Callable[[], object], seconds: float) -> Latency:
    time_calls(call, 0, WARM_UP_CALLS)
    return Latency.of(time_calls(call, seconds, MIN_CALLS))


def race(
    calls: Mapping[_Name, Callable[[], object]],
    rounds: int,
    turn_seconds: float,
    turn_calls: int = 1,
    warm_up: int = WARM_UP_CALLS,
) -> dict[_Name, Latency]:
    """Time rivals in turns, so that a noisy machine slows them all alike.

    A turn begins with a pause, for the last rival's threads to stop spinning, and an untimed call.
    """
    durations: dict[_Name, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        time_calls(call, 0, warm_up)
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            call()
            durations[name] += time_calls(call, turn_seconds, turn_calls)
    return {name: Latency.of(each) for name, each in durations.items()}
