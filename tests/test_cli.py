import os
import re
import shutil
import subprocess
import sys
from importlib import import_module

import numpy as np
import onnx
import pytest
import torch
import typer
from PIL import Image

from fcnkit import Segmenter
from fcnkit.cli import application
from fcnkit.workflows.tiny_model import noise
from tests.helpers import CHECKOUT, CLASSES, fcnkit, skip_with_a_gpu, skip_without


def picture(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise((40, 60), seed)).save(path)
    return path


def written(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.*"))


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", CHECKOUT / "cli.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {
        "torch",
        "onnxruntime",
        "tensorrt",
        "tensorrt_rtx",
        "cuda",
        "onnx",
        "numpy",
    }


def test_onnx_runtime_is_kept_from_reporting_home(tiny, tmp_path):
    """Its telemetry begins by storing an identifier for the device in the home folder."""
    (home := tmp_path / "home").mkdir()
    command = [sys.executable, CHECKOUT / "cli.py", "verify", tiny, "--engine", "cpu"]
    kept = {name: value for name, value in os.environ.items() if name in ("PATH", "SYSTEMROOT")}
    subprocess.run(command, env={**kept, "HOME": str(home)}, check=True, capture_output=True)
    assert list(home.rglob("*")) == []


def test_the_launcher_names_the_install_command():
    done = subprocess.run(
        [sys.executable, "-S", "-E", CHECKOUT / "cli.py"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "pip install -e" in done.stderr


def test_eval_scores_the_masks_that_predict_writes(exported, checkpoint, shapes, tmp_path):
    grid, named = tmp_path / "grid.png", ["--classes", ",".join(CLASSES), "--json"]
    report = fcnkit("eval", exported, shapes, *named, "--report", grid).json
    assert report["miou"] == pytest.approx(
        fcnkit("eval", checkpoint, shapes, *named).json["miou"], abs=1e-4
    )
    fcnkit("predict", exported, shapes / "JPEGImages", "-o", tmp_path / "masks")
    folders = (tmp_path / "masks", shapes / "SegmentationClass")
    masks, truth = (
        np.array([Image.open(p) for p in sorted(each.glob("val*"))]) for each in folders
    )
    assert (report["images"], report["pixel_accuracy"]) == (
        3,
        pytest.approx(np.mean(masks == truth)),
    )
    assert np.array_equal(
        np.asarray(Image.open(grid))[24:94, :90], Image.open(shapes / "JPEGImages/val000.jpg")
    )
    assert (
        "the class 'disc', which the model lacks" in fcnkit("eval", exported, shapes, status=2).err
    )


def test_predict_mirrors_folders_and_keeps_clashing_extensions(tiny, tmp_path):
    photos = tmp_path / "photos"
    for seed, name in enumerate(("a.jpg", "a.png", "v1.2.png", "sub/é b.PNG")):
        picture(photos / name, seed)
    for _ in range(2):  # the second run must not take the first one's masks for photos
        fcnkit("predict", tiny, photos, "-o", photos / "out")
    assert written(photos / "out") == ["a.jpg.png", "a.png.png", "sub/é b.png", "v1.2.png"]
    assert np.array_equal(
        Image.open(photos / "out/a.png.png"), Segmenter(tiny)(photos / "a.png").mask
    )


def test_predict_keeps_equal_names_from_two_folders_apart(tiny, tmp_path):
    inputs = [picture(tmp_path / side / "x.jpg") for side in ("left", "right")]
    report = fcnkit("predict", tiny, *inputs, "-o", tmp_path / "out", "--overlay", "--json").json
    assert written(tmp_path / "out") == [
        f"{side}/x.{end}" for side in ("left", "right") for end in ("overlay.jpg", "png")
    ]
    assert Image.open(report["results"][0]["overlay"]).height > 40, "no room for a legend"


def test_predict_never_replaces_an_input(tiny, tmp_path):
    before = picture(tmp_path / "a.png").read_bytes()
    assert "replace an input" in fcnkit("predict", tiny, tmp_path, "-o", tmp_path, status=2).err
    assert (tmp_path / "a.png").read_bytes() == before


def test_predict_reports_a_bad_file_and_does_the_rest(tiny, tmp_path):
    picture(tmp_path / "in/b.jpg")
    (tmp_path / "in/a.jpg").write_text("no image")
    assert "a.jpg" in fcnkit("predict", tiny, tmp_path / "in", "-o", tmp_path / "out", status=1).err
    assert written(tmp_path / "out") == ["b.png"]
    assert "a.jpg" in fcnkit("predict", tiny, tmp_path / "in/a.jpg", "-o", tmp_path, status=2).err


def test_bench_takes_the_newest_model_and_shows_pytorch(
    exported, checkpoint, tiny, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for path in (tiny, exported, checkpoint):
        shutil.copy(path, tmp_path)
    os.utime(tiny.name, (0, 0))
    sizes = ["--size", "64x64", "--size", "33x40"]
    report = fcnkit("bench", "--engine", "cpu", *sizes, "--batch", 2, "--seconds", 0, "--json").json
    assert report["model"] == "fcn8s.onnx"
    assert [(row["engine"], row["size"]) for row in report["results"]] == [
        (engine, size) for engine in ("cpu", "pytorch") for size in ("33x40", "64x64")
    ]
    for row in report["results"]:
        assert 0 < row["p50_ms"] <= row["p95_ms"] <= row["p99_ms"]
        assert row["images_per_second"] == pytest.approx(2000 / row["mean_ms"])


def test_bench_with_no_model_says_that_it_is_untrained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        "untrained fcn8s"
        in fcnkit("bench", "--engine", "cpu", "--size", "32x32", "--seconds", 0).out
    )
    assert written(tmp_path) == []


def test_inspect(exported, checkpoint):
    facts, source = (fcnkit("inspect", path, "--json").json for path in (exported, checkpoint))
    assert facts["weights_sha256"] == source["weights_sha256"]
    assert (facts["classes"], facts["head"]) == (list(CLASSES), "bilinear 8x, then argmax")
    assert "resnet18" in fcnkit("inspect", checkpoint).out


@pytest.mark.parametrize("engine", ["trt", "cuda"])
def test_a_gpu_engine_with_no_gpu_never_falls_back(engine, tiny, tmp_path, monkeypatch):
    skip_with_a_gpu()
    monkeypatch.chdir(tmp_path)
    for arguments in (["bench"], ["verify", tiny]):
        message = fcnkit(*arguments, "--engine", engine, status=2).err
        assert "no NVIDIA driver" in message or "pip install" in message


def test_doctor_names_what_is_missing(monkeypatch):
    skip_with_a_gpu()
    skip_without("openvino")
    pytest.importorskip("cuda.bindings")
    engines = fcnkit("doctor", "--full", "--json").json["engines"]
    assert {name for name, it in engines.items() if it["runs"]} - {"mnn"} == {"openvino", "cpu"}
    assert "no NVIDIA driver" in engines["trt"]["detail"]
    assert "this is the CPU build" in engines["cuda"]["detail"]
    for name in ("cpu", "openvino"):
        assert set(engines[name]["checks"].values()) == {"passed"}
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name])
    assert "onnxruntime has overwritten" in fcnkit("doctor").out


@pytest.fixture(scope="module")
def bad_models(tmp_path_factory, exported, checkpoint, tiny):
    folder = tmp_path_factory.mktemp("bad")
    for source in (exported, checkpoint):
        (folder / f"short{source.suffix}").write_bytes(source.read_bytes()[:100_000])
        (folder / f"empty{source.suffix}").touch()
    foreign = onnx.load(tiny)
    foreign.ClearField("metadata_props")
    onnx.save(foreign, folder / "foreign.onnx")
    torch.save({"weight": torch.zeros(1)}, folder / "foreign.pt")
    return folder


@pytest.mark.parametrize("suffix", [".onnx", ".pt"])
@pytest.mark.parametrize("kind", ["missing", "short", "empty", "foreign"])
def test_a_bad_model_is_one_clear_error(bad_models, shapes, kind, suffix):
    path = bad_models / f"{kind}{suffix}"
    maker = ["export"] if suffix == ".pt" else ["build", "--engine", "trt"]
    for command, *rest in (
        maker,
        ["inspect"],
        ["verify"],
        ["eval", shapes],
        ["predict", shapes, "-o", shapes / "o"],
    ):
        message = fcnkit(command, path, *rest, status=2).err
        assert message.startswith("error: ")
        assert path.name in message
        assert message.count("\n") == 1


def test_bad_options_and_empty_data(tiny, checkpoint, shapes, tmp_path):
    (tmp_path / "empty").mkdir()
    for arguments, rule in (
        (["train", tmp_path / "empty"], "holds no data set"),
        (["eval", tiny, tmp_path / "empty"], "holds no data set"),
        (["eval", tiny, shapes, "--split", "test"], "only train, val, all"),
        (["train", shapes, "--crop", "100x100"], "100 high, 100 wide"),
        (["train", shapes, "--model", "unet"], "fcn32s, fcn16s, fcn8s"),
        (["bench", tiny, "--size", "big"], "HEIGHTxWIDTH"),
        (["verify", tiny, "--engine", "tpu"], "trt, cuda, mnn, openvino, cpu, auto"),
        (
            ["predict", checkpoint, shapes, "-o", tmp_path / "o", "--engine", "cpu"],
            "only on PyTorch",
        ),
        (["demo", "-o", shapes], "holds other files"),
    ):
        assert rule in fcnkit(*arguments, status=2).err


def test_predict_never_replaces_true_masks(tiny, shapes):
    truth = shapes / "SegmentationClass"
    assert (
        "may be a true mask"
        in fcnkit("predict", tiny, shapes / "JPEGImages", "-o", truth, status=2).err
    )


def too_large(library):
    return lambda *_, **__: import_module(library).empty(2**58)


@pytest.mark.parametrize(
    ("place", "failure"),
    [
        ("fcnkit.models.engine.full_size_scores", too_large("torch")),
        ("fcnkit.models.engine.full_size_scores", too_large("numpy")),
        ("torch.load", too_large("torch")),  # which must not be called a damaged file
    ],
)
def test_running_out_of_memory_is_one_clear_error(
    place, failure, checkpoint, tmp_path, monkeypatch
):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    monkeypatch.setattr(place, failure)
    shown = fcnkit("predict", checkpoint, tmp_path / "a.png", "-o", tmp_path / "out", status=2).err
    assert shown.startswith("error: out of memory;")
    assert shown.count("\n") == 1


def test_every_commands_help_has_an_example_that_parses():
    for name, command in typer.main.get_command(application()).commands.items():
        (example,) = re.findall(rf"Example: fcnkit {name}(.*)", command.help)
        command.make_context(name, example.split())
