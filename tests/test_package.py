"""The product as users get it: the wheel and the demo."""

import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import CHECKOUT, coloured_blobs, run


def some_python(minors):
    """The first of these versions that this machine has, or else the one that is running."""
    found = [
        path
        for minor in minors
        for path in (
            shutil.which(f"python3.{minor}"),
            *Path.home().glob(f".pyenv/versions/3.{minor}.*/bin/python"),
        )
    ]
    works = (
        each
        for each in found
        if each and not subprocess.run([each, "-V"], capture_output=True).returncode
    )
    return next(works, sys.executable)


def test_the_demo_learns_and_its_next_commands_work(demo):
    folder, shown = demo
    assert (folder / "demo/masks/val000.overlay.jpg").is_file()
    commands = shown.split("Next, try:")[1].strip().splitlines()
    outputs = [run(*shlex.split(command), folder=folder) for command in commands]
    assert float(re.search(r"mIoU ([\d.]+)%", outputs[0])[1]) > 80


def installed(python, requirements, folder):
    """The `fcnkit` program of a new environment."""
    run(python, "-m", "venv", "env", folder=folder)
    python = folder / "env" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    run(python, "-m", "pip", "install", "--no-compile", *requirements, folder=folder)
    assert sum(path.lstat().st_size for path in (folder / "env").rglob("*")) < 300e6
    assert next((folder / "env").rglob("fcnkit/py.typed"))
    return python.with_name("fcnkit")


def sources(folder):
    shutil.copytree(CHECKOUT / "fcnkit", folder / "source/fcnkit")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, folder / "source")
    return folder / "source"


def git_url(folder):
    source = sources(folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "source"]):
        run(*git, *arguments, folder=source)
    return f"git+{source.as_uri()}"


def wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "-o", folder, sources(folder), folder=folder)
    return next(folder.glob("*.whl"))


def test_a_git_url_on_the_newest_python(tiny, tmp_path):
    url = f"fcnkit[cpu] @ {git_url(tmp_path)}"
    program = installed(some_python(range(20, 10, -1)), [url], tmp_path)
    assert run(program, "verify", tiny, folder=tmp_path).endswith("passed\n")


@pytest.mark.heavy
@pytest.mark.parametrize("package", [wheel, git_url])
def test_from_labels_to_masks_outside_the_checkout(package, tmp_path, monkeypatch):
    """It borrows this environment's other packages, as PyTorch takes minutes to install."""
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site"]
    run(*pip, package(tmp_path), folder=tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    script = "import fcnkit; print(fcnkit.__file__)"
    assert str(tmp_path / "site") in run(sys.executable, "-c", script, folder=tmp_path)
    coloured_blobs(tmp_path / "data")
    program = partial(run, sys.executable, "-m", "fcnkit", folder=tmp_path)
    short = ["--no-pretrained", "--no-augment", "--epochs", "12", "--max-side", "64"]
    program("train", "data", "-o", "m.pt", "--backbone", "resnet18", *short)
    program("export", "m.pt")
    program("predict", "m.onnx", "data/images/0.png", "-o", "out")
    found, truth = (Image.open(tmp_path / each / "0.png") for each in ("out", "data/masks"))
    assert np.mean(np.equal(found, truth)) > 0.5


def test_a_wheel_with_only_the_cpu_extra_and_numpy_1(demo, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python = some_python([10])  # as on a Jetson
    numpy = ["numpy<2"] if run(python, "-V", folder=tmp_path) < "Python 3.13" else []
    program = installed(python, [f"{wheel(tmp_path)}[cpu]", *numpy], tmp_path)
    made = demo[0] / "demo"
    assert run(program, "verify", made / "fcn8s.onnx", folder=tmp_path).endswith("passed\n")
    image = made / "shapes/JPEGImages/val000.jpg"
    run(program, "predict", made / "fcn8s.onnx", image, "-o", "out", "--overlay", folder=tmp_path)
    assert (tmp_path / "out/val000.png").is_file()
    assert "cpu" in run(program, "bench", made / "fcn8s.onnx", "--seconds", "0", folder=tmp_path)
    (tmp_path / "drive.mp4").touch()
    for missing, *arguments in (
        ("torchvision", "export", made / "fcn8s.pt"),
        ("torchvision", "train", made / "shapes"),
        ("torchvision", "demo"),
        ("av", "predict", made / "fcn8s.onnx", "drive.mp4", "-o", "out"),
    ):
        done = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 2
        assert re.search(rf"needs {missing}, .* run `pip install [^`]*\b{missing}\b", done.stderr)
        assert "checkout" not in done.stderr
