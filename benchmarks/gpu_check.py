"""`make gpu-check`: the contract, parity, training and the race, on each GPU engine installed."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fcnkit.measure.machine import describe_machine
from fcnkit.runtime.files import write_bytes
from fcnkit.workflows.doctor import doctor

CHECKOUT = Path(__file__).parent.parent
THREADS_PER_WORKER = 2


def run_gpu_tests() -> dict[str, Any]:
    """Most of their time goes into exporting, on the CPU, so they run side by side."""
    workers = min(8, (os.cpu_count() or 1) // THREADS_PER_WORKER)
    parallel = ["-n", str(workers)] if workers > 1 and find_spec("xdist") else []
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        command = [sys.executable, "-m", "pytest", "tests/test_on_gpu.py", "-q", "--tb=short"]
        done = subprocess.run(
            [*command, *parallel, f"--junitxml={results}"],
            cwd=CHECKOUT,
            env={**os.environ, "OMP_NUM_THREADS": str(THREADS_PER_WORKER)},
        )
        cases = ElementTree.parse(results).iter("testcase") if results.exists() else []
    outcomes = {
        case.get("name"): f"{case[0].tag}: {case[0].get('message')}" if len(case) else "passed"
        for case in cases
    }
    return {"passed": done.returncode == 0, "outcomes": outcomes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--no-race", action="store_true", help="check only that masks are right")
    arguments = parser.parse_args()

    began, engines = time.monotonic(), doctor(full=True)
    ran = [name for name in ("trt", "cuda") if engines[name].runs]
    report: dict[str, Any] = {
        "passed": False,
        "machine": describe_machine(),
        "engines": {name: asdict(diagnosis) for name, diagnosis in engines.items()},
    }
    print(json.dumps(report["engines"], indent=1), flush=True)
    try:
        if not ran:
            sys.exit("FAILED: no GPU engine ran")
        report["tests"] = run_gpu_tests()
        if not arguments.no_race:
            from benchmarks.race_gpu import race_gpu

            report["race"] = race_gpu(ran)
        wrong = any(diagnosis.wrong for diagnosis in engines.values())
        report["passed"] = report["tests"]["passed"] and not wrong
    finally:
        report["seconds"] = round(time.monotonic() - began)
        write_bytes(arguments.report, json.dumps(report, indent=1).encode())
    print(
        f"{'passed' if report['passed'] else 'FAILED'} on {', '.join(ran)}; see {arguments.report}"
    )
    sys.exit(0 if report["passed"] else 1)


if __name__ == "__main__":
    main()
