"""The product as users get it: the wheel and the demo."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.helpers import CHECKOUT, run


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


def test_a_git_url_on_the_newest_python(tiny, tmp_path):
    shutil.copytree(CHECKOUT / "fcnkit", tmp_path / "source/fcnkit")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, tmp_path / "source")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "source"]):
        run(*git, *arguments, folder=tmp_path / "source")
    url = f"fcnkit[cpu] @ git+{(tmp_path / 'source').as_uri()}"
    program = installed(some_python(range(20, 10, -1)), [url], tmp_path)
    assert run(program, "verify", tiny, folder=tmp_path).endswith("passed\n")


def test_a_wheel_with_only_the_cpu_extra_and_numpy_1(demo, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "fcnkit", source / "fcnkit")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    run(sys.executable, "-m", "build", "--wheel", "-o", tmp_path, source, folder=tmp_path)
    python = some_python([10])  # as on a Jetson
    numpy = ["numpy<2"] if run(python, "-V", folder=tmp_path) < "Python 3.13" else []
    program = installed(python, [f"{next(tmp_path.glob('*.whl'))}[cpu]", *numpy], tmp_path)
    made = demo[0] / "demo"
    assert run(program, "verify", made / "fcn8s.onnx", folder=tmp_path).endswith("passed\n")
    image = made / "shapes/JPEGImages/val000.jpg"
    run(program, "predict", made / "fcn8s.onnx", image, "-o", "out", "--overlay", folder=tmp_path)
    assert (tmp_path / "out/val000.png").is_file()
    assert "cpu" in run(program, "bench", made / "fcn8s.onnx", "--seconds", "0", folder=tmp_path)
    for arguments in (["export", made / "fcn8s.pt"], ["train", made / "shapes"], ["demo"]):
        done = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 2
        assert "pip install" in done.stderr
        assert "torchvision" in done.stderr.partition("pip install")[2]
        assert "checkout" not in done.stderr
