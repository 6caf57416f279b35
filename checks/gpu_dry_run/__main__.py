"""Export the networks, then run the tests beside this file on each release of ONNX Runtime."""

import os
import subprocess
import sys
from pathlib import Path

from checks.gpu_dry_run.models import export_models

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = CHECKOUT / ".gpu_cache"
RELEASES = {
    "oldest": ["onnxruntime-gpu==1.23.*", "cuda-bindings==12.8.*"],
    "newest": ["onnxruntime-gpu"],
}


def start(release: str, models: Path) -> subprocess.Popen[bytes]:
    """Each has a folder of its own, since the package overwrites `onnxruntime`."""
    packages = CACHE / release
    if not packages.exists():
        install = ["install", "--quiet", "--no-deps", "--target", packages, *RELEASES[release]]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    tests = [Path(__file__).parent, "-q", "-p", "no:cacheprovider", *sys.argv[1:]]
    return subprocess.Popen(
        [sys.executable, "-m", "pytest", *tests],
        env=os.environ | {"PYTHONPATH": str(packages), "DRY_RUN_MODELS": str(models)},
        cwd=CHECKOUT,
        stdout=subprocess.PIPE,
    )


if __name__ == "__main__":
    export_models(CACHE / "models")
    runs = {release: start(release, CACHE / "models") for release in RELEASES}
    for release, run in runs.items():
        print(f"The {release} ONNX Runtime:\n{run.communicate()[0].decode()}")
    sys.exit(any(run.returncode for run in runs.values()))
