"""`make arm-check`: install the wheel as on a Jetson or a Raspberry Pi, and run it under QEMU.

The target is aarch64 with Python 3.10 and NumPy 1. This file needs only the standard library and
pip; `arm_commands.py` is the part that runs on the target.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
DOWNLOADS = CHECKOUT / ".arm_cache"
PYTHON_VERSION = "3.10"  # JetPack 6's
PROCESSOR = "cortex-a76"  # the Raspberry Pi 5's
WHEEL_PLATFORMS = ("manylinux2014_aarch64", "manylinux_2_27_aarch64", "manylinux_2_28_aarch64")
C_LIBRARY = Path("/usr/aarch64-linux-gnu")  # where Debian and Ubuntu install it


def emulator() -> list[str | Path]:
    """What to put before an aarch64 program to run it. Exits if any tool is missing."""
    is_native = platform.machine() == "aarch64"
    qemu = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
    missing = []
    if not is_native and not qemu:
        missing.append("QEMU: sudo apt-get install qemu-user-static")
    if not is_native and not (C_LIBRARY / "lib/ld-linux-aarch64.so.1").exists():
        missing.append("the C library for aarch64: sudo apt-get install libc6-arm64-cross")
    if not shutil.which("micromamba"):
        missing.append("micromamba, to fetch Python for aarch64: put its one program on the PATH")
    if missing:
        sys.exit("\n  ".join(["arm-check needs Linux, and on Debian or Ubuntu:", *missing]))
    return [] if is_native else [qemu, "-cpu", PROCESSOR, "-L", C_LIBRARY]


def run(*command: str | Path, **settings) -> None:
    if subprocess.run(command, **settings).returncode:
        sys.exit(f"arm-check FAILED in: {' '.join(map(str, command))}")


def pip(*arguments: str | Path) -> None:
    run(sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments)


def build_wheel(folder: Path) -> Path:
    """From a copy, since setuptools would add the old files that it finds in `build/`."""
    shutil.copytree(CHECKOUT / "fcnkit", folder / "source/fcnkit")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, folder / "source")
    pip("wheel", "--no-deps", "--wheel-dir", folder, folder / "source")
    return next(folder.glob("*.whl"))


def install(wheel: Path) -> Path:
    """The target's Python, with this wheel. The rest is kept until pyproject.toml changes."""
    prefix, stamp = DOWNLOADS / "python", DOWNLOADS / "installed-for.toml"
    packages = prefix / f"lib/python{PYTHON_VERSION}/site-packages"
    for_target = [
        *("install", "--no-compile", "--upgrade", "--only-binary=:all:", "--target", packages),
        "--no-warn-conflicts",  # with the packages of the Python that runs pip
        f"--python-version={PYTHON_VERSION}",
        *(f"--platform={name}" for name in WHEEL_PLATFORMS),
    ]
    project = (CHECKOUT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == project:
        pip(*for_target, "--no-deps", wheel)
    else:
        shutil.rmtree(DOWNLOADS, ignore_errors=True)
        run(
            *("micromamba", "create", "--quiet", "--yes", "--platform", "linux-aarch64"),
            *("--root-prefix", DOWNLOADS / "micromamba", "--prefix", prefix),
            *("--channel", "conda-forge", "--override-channels", f"python={PYTHON_VERSION}"),
        )
        pip(*for_target, f"{wheel}[cpu]", "numpy<2")
        stamp.write_bytes(project)
    return prefix / f"bin/python{PYTHON_VERSION}"


def main() -> None:
    qemu = emulator()
    with tempfile.TemporaryDirectory() as folder:
        print(f"installing for aarch64 in {DOWNLOADS}", flush=True)
        python = install(build_wheel(Path(folder)))
        # With -I, neither the checkout nor PYTHONPATH can take the place of the installed wheel.
        run(
            *(*qemu, python, "-I", CHECKOUT / "checks/arm_commands.py"),
            cwd=folder,
            env=os.environ | {"FCNKIT_CACHE": folder},
        )
    print("arm-check passed")


if __name__ == "__main__":
    main()
