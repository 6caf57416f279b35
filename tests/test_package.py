"""The product as users get it: the wheel, the demo and the README."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.helpers import CHECKOUT, fcnkit, run


def oldest_python():
    """3.10, as on a Jetson, where this machine has one."""
    found = [shutil.which("python3.10"), *Path.home().glob(".pyenv/versions/3.10*/bin/python")]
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


def test_the_readmes_python_runs(demo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(demo[0] / "demo/fcn8s.onnx", "fcn8s.onnx")
    shutil.copy(demo[0] / "demo/shapes/JPEGImages/val000.jpg", "street.jpg")
    (code,) = re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.S)
    exec(code, {"frames": ["street.jpg"] * 2})
    assert Path("mask.png").is_file()


def test_the_docs_use_only_options_that_exist():
    text = "\n".join(
        path.read_text() for path in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md"))
    )
    shell = "".join(re.findall(r"```sh\n(.*?)```", text, re.S))
    commands = re.findall(r"^fcnkit (\w+)([^#\n]*)", shell.replace("\\\n", ""), re.M)
    assert len(commands) > 10
    for command, rest in commands:
        known = fcnkit(command, "--help").out
        assert [flag for flag in re.findall(r"--[\w-]+", rest) if flag not in known] == []


def test_a_wheel_with_only_the_cpu_extra_and_numpy_1(demo, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "fcnkit", source / "fcnkit")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    run(sys.executable, "-m", "build", "--wheel", "-o", tmp_path, source, folder=tmp_path)
    run(oldest_python(), "-m", "venv", "env", folder=tmp_path)
    python = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    numpy = ["numpy<2"] if run(python, "-V", folder=tmp_path) < "Python 3.13" else []
    wheel = f"{next(tmp_path.glob('*.whl'))}[cpu]"
    run(python, "-m", "pip", "install", "--no-compile", wheel, *numpy, folder=tmp_path)

    program, made = python.with_name("fcnkit"), demo[0] / "demo"
    assert run(program, "verify", made / "fcn8s.onnx", folder=tmp_path).endswith("passed\n")
    image = made / "shapes/JPEGImages/val000.jpg"
    run(program, "predict", made / "fcn8s.onnx", image, "-o", "out", "--overlay", folder=tmp_path)
    assert (tmp_path / "out/val000.png").is_file()
    assert "cpu" in run(program, "bench", made / "fcn8s.onnx", "--seconds", "0", folder=tmp_path)
    for arguments in (["export", made / "fcn8s.pt"], ["train", made / "shapes"], ["demo"]):
        done = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 2
        assert ".[train]" in done.stderr
