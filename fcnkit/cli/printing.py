"""Results as text."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fcnkit.report.tables import table

if TYPE_CHECKING:
    from fcnkit.workflows.verify import Verdict


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=_plain, allow_nan=False))


def _plain(value: Any) -> object:
    return str(value) if isinstance(value, Path) else asdict(value)


def print_failures(failed: list[dict[str, str]]) -> None:
    for failure in failed:
        print(f"error: {failure['error']}", file=sys.stderr)


def print_verdict(verdict: "Verdict") -> None:
    for note in verdict.notes:
        print(note)
    against = "its stored probes" if verdict.reference == "probes" else verdict.reference
    print(f"{verdict.engine}, {verdict.precision}, against {against}: {', '.join(verdict.inputs)}")
    if verdict.iou:
        worst = min(verdict.iou, key=verdict.iou.__getitem__)
        print(
            f"{verdict.pixel_agreement:.4%} of pixels agree; of {len(verdict.iou)} classes the "
            f"lowest IoU is {verdict.iou[worst]:.2%} ({worst})"
        )
    if verdict.score_error is not None:
        print(f"scores are within {verdict.score_error:.1e} of the largest")
    print("passed" if verdict.passed else "\n  ".join(["NOT PASSED", *verdict.faults]))


def print_timings(timings: dict[str, Any]) -> None:
    machine, results = timings["machine"], timings["results"]
    print(f"{timings['model']}, image in to mask out")
    print(
        "{processor}, {cores} cores, {system}; Python {python}, fcnkit {fcnkit}".format(**machine)
    )
    for engine, description in {row["engine"]: row["description"] for row in results}.items():
        print(f"{engine}: {description}")
    columns = {
        "engine": "engine", "precision": "precision", "size": "HxW", "run_size": "runs at",
        "batch": "batch", "p50_ms": "p50 ms", "p95_ms": "p95 ms", "p99_ms": "p99 ms",
        "runs": "runs", "images_per_second": "images/s", "load_seconds": "load s",
        "peak_memory_mb": "peak MB",
    }  # fmt: skip
    rows = [[_cell(row[key]) for key in columns] for row in results]
    print(f"\n{table([list(columns.values()), *rows], text_columns=4)}")


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "-" if value is None else value


def command_line(*arguments: object) -> str:
    """An fcnkit command that works when typed in this folder, however fcnkit was started."""
    on_path = shutil.which("fcnkit")
    if on_path and Path(on_path).parent == Path(sys.executable).parent:
        words = ["fcnkit"]
    else:
        python = sys.executable.removeprefix(os.getcwd() + os.sep)
        launched = Path(sys.argv[0]).name == "cli.py"
        words = [python, sys.argv[0]] if launched else [python, "-m", "fcnkit"]
    words += map(str, arguments)
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
