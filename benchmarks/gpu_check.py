"""`make gpu-check`: the contract, parity, training and the race, on each GPU engine installed.

Each stage is a process of its own, so that a crash in a driver loses only that stage, and the
report is written again after each.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fcnkit.core.files import write_bytes

CHECKOUT = Path(__file__).parent.parent
GPU_ENGINES = ("trt", "cuda")
THREADS_PER_WORKER = 2


def run_module(*arguments: str, **environment: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(
        command, cwd=CHECKOUT, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )
    print(done.stdout, flush=True)
    return done


def contract(engines: list[str]) -> dict[str, Any]:
    return json.loads(
        run_module("fcnkit", "doctor", "--full", "--json").stdout or '{"passed": false}'
    )


def tests(engines: list[str]) -> dict[str, Any]:
    """Most of their time goes into exporting, on the CPU, so they run side by side."""
    workers = min(8, (os.cpu_count() or 1) // THREADS_PER_WORKER)
    options = ["-n", str(workers)] if workers > 1 and find_spec("xdist") else []
    options += ["-k", " and ".join(f"not {name}" for name in GPU_ENGINES if name not in engines)]
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        options += ["-q", "--tb=short", "--show-capture=no", f"--junitxml={results}"]
        threads = str(THREADS_PER_WORKER)
        done = run_module("pytest", "tests/test_on_gpu.py", *options, OMP_NUM_THREADS=threads)
        cases = ElementTree.parse(results).iter("testcase") if results.exists() else []
    outcomes = {
        case.get("name"): f"{case[0].tag}: {case[0].get('message')}" if len(case) else "passed"
        for case in cases
    }
    return {"passed": done.returncode == 0, "outcomes": outcomes}


def race(engines: list[str]) -> dict[str, Any]:
    """A missed target is reported, but does not fail the check: speed depends on the card."""
    done = run_module("benchmarks.race_gpu", *engines)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    return {"passed": done.returncode == 0, "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--no-race", action="store_true", help="check only that masks are right")
    arguments = parser.parse_args()

    report: dict[str, Any] = {"passed": False}
    stages = [contract, tests] if arguments.no_race else [contract, tests, race]
    ran: list[str] = []
    for stage in stages:
        began = time.monotonic()
        report[stage.__name__] = stage(ran) | {"seconds": round(time.monotonic() - began)}
        found = report["contract"].get("engines", {})
        ran = [name for name in GPU_ENGINES if found.get(name, {}).get("runs")]
        report["passed"] = all(report.get(each.__name__, {}).get("passed") for each in stages)
        write_bytes(arguments.report, json.dumps(report, indent=1).encode())
        if not ran:
            sys.exit("FAILED: no GPU engine ran")
    print(
        f"{'passed' if report['passed'] else 'FAILED'} on {', '.join(ran)}; see {arguments.report}"
    )
    sys.exit(0 if report["passed"] else 1)


if __name__ == "__main__":
    main()
