"""How many cores this process may really use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask and the container's quota.

    ONNX Runtime by itself counts the whole machine, and is then throttled in a container.
    """
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = set()
    for number in os.sched_getaffinity(0):
        siblings = root / f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list"
        cores.add(siblings.read_text() if siblings.exists() else str(number))
    return max(1, min([len(cores), *map(math.floor, _quotas(root))]))


def _quotas(root: Path) -> list[float]:
    """In cores: cgroup v2's, from the process's own group up, and cgroup v1's."""
    top, own = root / "sys/fs/cgroup", Path()
    with suppress(OSError, IndexError):
        own = Path((root / "proc/self/cgroup").read_text().split("0::/")[1].splitlines()[0])
    files = [[top / group / "cpu.max"] for group in (own, *own.parents)]
    files.append([top / "cpu/cpu.cfs_quota_us", top / "cpu/cpu.cfs_period_us"])
    quotas = []
    for paths in files:
        with suppress(OSError, ValueError):  # absent, or "max"
            quota, period = map(int, " ".join(path.read_text() for path in paths).split())
            quotas += [quota / period] if quota > 0 else []
    return quotas
