"""What a measurement ran on."""

import platform
import re
import sys
from pathlib import Path

import numpy as np

from fcnkit import __version__
from fcnkit.core.cpu_count import usable_cores


def describe_machine() -> dict[str, str | int]:
    return {
        "processor": _proc_field("cpuinfo", "model name") or platform.processor() or "unknown",
        "cores": usable_cores(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "numpy": np.__version__,
        "fcnkit": __version__,
    }


def peak_memory_mb() -> float | None:
    """The most host memory that this process has held; None on Windows."""
    if peak := _proc_field("self/status", "VmHWM"):  # unlike getrusage, not inherited from a parent
        return int(peak.split()[0]) / 1024
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def _proc_field(file: str, key: str) -> str | None:
    path = Path("/proc", file)
    match = re.search(rf"^{key}\s*:\s*(.+)$", path.read_text(), re.M) if path.exists() else None
    return match[1] if match else None
