"""Profiles, engine files and the cache. Engines are really built; running them is simulated."""

import contextlib
import json
import logging
import os
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from checks.simulated_gpu.network import SimulatedExecutor, cpu_session
from fcnkit import CheckFailedError, InputError, ModelError, Segmenter
from fcnkit.core.sizes import Size
from fcnkit.runtime.engines.gpu.device import Gpu
from fcnkit.runtime.engines.gpu.kernels import Kernels
from fcnkit.runtime.engines.gpu.onnx_graph import gpu_graph
from fcnkit.runtime.engines.tensorrt import cache, library
from fcnkit.runtime.engines.tensorrt import engine as trt_engine
from fcnkit.runtime.engines.tensorrt.build import build_engine, fingerprint
from fcnkit.runtime.engines.tensorrt.files import BuiltEngine
from fcnkit.runtime.engines.tensorrt.profile import Profile
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.engine_checks import any_size, camera_frames_shrunk
from fcnkit.workflows.tiny_model import noise
from tests.helpers import change_constant, edited, fcnkit, nodes, skip_with_a_gpu

pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def engine_file(tiny, tmp_path):
    skip_with_a_gpu()
    path = tmp_path / "my model.engine"
    done = fcnkit("build", tiny, "--engine", "trt", "-o", path, "--max-size", "100x200")
    assert "not run" in done.out
    return path


@pytest.fixture
def builds(simulated_cuda, tiny, tmp_path, monkeypatch):
    """Each model that gets built. The simulated device runs the last of them, or else `tiny`."""
    models = []

    def build(model, marks, trt, gpu, head_stride):
        models.append((model, head_stride))
        return build_engine(model, marks, trt, None, head_stride)

    def load(*_):
        model, head_stride = [(ModelFile.load(tiny), 8), *models][-1]
        return cpu_session(gpu_graph(model, cut_head=bool(head_stride)).SerializeToString())

    monkeypatch.setenv("FCNKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trt_engine, "build_engine", build)
    monkeypatch.setattr(trt_engine, "Context", SimulatedExecutor)
    monkeypatch.setattr(trt_engine, "LoadedEngine", load)
    return models


def test_profiles_round_up_and_fit_their_defaults():
    assert all(Profile().takes(size) for size in (Size(1080, 1920), Size(1920, 1080), Size(1, 1)))
    assert Profile.of("33x1", None, (100, 200)) == Profile((64, 32), (128, 224), (128, 224))
    assert Profile.of(opt_size="2160x3840").max_size == (2176, 3840)
    with pytest.raises(InputError, match="must grow"):
        Profile.of("64x64", None, "32x500")
    with pytest.raises(InputError, match="--max-batch 2"):
        Profile().check(2, Size(32, 32))


def test_an_engine_file_is_the_vendors_own_bytes(engine_file, tiny):
    built, trt = BuiltEngine.load(engine_file), library.find_tensorrt()
    vendors = build_engine(ModelFile.load(tiny), built.fingerprint, trt, None, 8).plan
    assert (engine_file.read_bytes()[:16], engine_file.stat().st_size) == (
        vendors[:16],
        len(vendors),
    )
    facts = fcnkit("inspect", engine_file, "--json").json
    assert facts["fingerprint"]["profile"]["max_size"] == "128x224"
    assert trt.api.__version__ in facts["fingerprint"]["tensorrt"]


def test_the_parsers_error_reaches_the_user(tiny, tmp_path):
    def add_nonsense(graph):
        conv = nodes(graph, "Conv")[0]
        conv.CopyFrom(helper.make_node("Nonsense", conv.input, conv.output))

    model = edited(tiny, tmp_path / "odd.onnx", add_nonsense)
    assert "Nonsense" in fcnkit("build", model, "--engine", "trt", status=2).err
    assert not (tmp_path / "odd.engine").exists()


def test_progress_shows_on_a_terminal(tiny, tmp_path):
    pty = pytest.importorskip("pty")
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "fcnkit", "build", tiny, "--engine", "trt"]
    with subprocess.Popen([*command, "-o", tmp_path / "t.engine"], stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error
            while chunk := os.read(reader, 4096):
                shown += chunk
    assert process.returncode == 0
    assert b"building, " in shown


def test_damaged_engine_files(engine_file):
    engine_file.write_bytes(engine_file.read_bytes()[:-1])
    with pytest.raises(ModelError, match="cut short"):
        Segmenter(engine_file)
    engine_file.with_suffix(".engine.json").unlink()
    with pytest.raises(ModelError, match="beside it"):
        Segmenter(engine_file)


def test_an_engine_from_another_machine_names_both_and_the_way_out(engine_file, builds, tiny):
    record = engine_file.with_suffix(".engine.json")
    stored = json.loads(record.read_text())
    stored["fingerprint"]["gpu"] = "Orin"
    record.write_text(json.dumps(stored))
    with pytest.raises(ModelError, match=r"built for \[.*Orin.*has \[.*Simulated GPU") as refusal:
        Segmenter(engine_file)
    assert shlex.split(str(refusal.value).split("rebuild it here: ")[1])[:7] == [
        "fcnkit", "build", str(engine_file.parent / tiny.name), "--engine", "trt", "-o",
        str(engine_file),
    ]  # fmt: skip


def test_an_engine_never_runs_outside_its_profile(engine_file, builds):
    segment = Segmenter(engine_file)
    assert segment(noise((128, 224), 0)).mask.shape == (128, 224)
    with pytest.raises(InputError, match=r"129 high.*--max-size 160x224"):
        segment(noise((129, 50), 0))
    with pytest.raises(InputError, match="already built"):
        Segmenter(engine_file, precision="fp16")


def test_the_cache_follows_the_fingerprint(builds, tiny, tmp_path, monkeypatch):
    renamed = edited(tiny, tmp_path / "renamed.onnx", classes=list("wxyz"))
    variants = [
        (tiny, {}),
        (tiny, {"precision": "fp16"}),
        (tiny, {"min_size": (128, 128)}),
        (renamed, {}),
    ]
    for model, options in variants * 2:
        segment = Segmenter(model, "trt", **options)
    assert len(builds) == 4
    assert segment.spec.classes == tuple("wxyz")
    monkeypatch.setattr(library.find_tensorrt(), "version", "TensorRT-RTX 99")
    Segmenter(tiny, "trt")
    assert len(builds) == 5


def test_a_damaged_cache_entry_is_rebuilt(builds, tiny):
    Segmenter(tiny, "trt")
    (entry,) = cache.cache_folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-9] + bytes(range(9)))
    for _ in range(2):
        Segmenter(tiny, "trt")
    assert len(builds) == 2


def test_an_unwritable_cache_stops_nothing(builds, tiny, monkeypatch, caplog):
    monkeypatch.setenv("FCNKIT_CACHE", str(tiny / "below a file"))
    assert Segmenter(tiny, "trt")(noise((9, 9), 0)).mask.shape == (9, 9)
    assert "FCNKIT_CACHE" in caplog.text


def test_an_engine_that_fails_its_probes_is_neither_used_nor_cached(builds, tiny, tmp_path):
    def negate(graph):
        change_constant(graph, nodes(graph, "Conv")[0].input[1], np.negative)

    with pytest.raises(CheckFailedError, match="fails its probes"):
        Segmenter(edited(tiny, tmp_path / "wrong.onnx", negate), "trt")
    assert not cache.cache_folder().exists()


@pytest.mark.parametrize("fault", ["wrong head", "wrong resizing", "no module"])
def test_a_card_on_which_our_kernels_fail_runs_the_head_as_written(
    builds, tiny, simulated_cuda, monkeypatch, caplog, fault
):
    if fault == "no module":
        simulated_cuda.failures["cuModuleLoadData"] = 218  # invalid PTX
    else:
        monkeypatch.setattr(
            Kernels, "head" if fault == "wrong head" else "enlarge", lambda *_: None
        )
    for _ in range(2):
        engine = Segmenter(tiny, "trt")._engine
    assert [head_stride for _, head_stride in builds] == [8, None]
    assert caplog.text.count("the head runs as written") == 1
    any_size(engine)
    camera_frames_shrunk(engine)


def test_an_engine_file_of_format_1_gives_masks_itself(engine_file, builds, tiny):
    record = engine_file.with_suffix(".engine.json")
    stored = json.loads(record.read_text())
    assert (stored["format"], stored.pop("head_stride")) == (2, 8)
    record.write_text(json.dumps(stored | {"format": 1}))
    builds.append((ModelFile.load(tiny), None))
    assert Segmenter(engine_file)._engine.head_stride is None


def test_the_workspace_is_capped_and_oversized_tensors_are_refused(
    tiny, simulated_cuda, monkeypatch
):
    model, trt, limits = ModelFile.load(tiny), library.find_tensorrt(), []
    marks = fingerprint(model, None, Profile.of(max_batch=146), trt, None)
    with pytest.raises(InputError, match=r"--max-batch 146.*\[146, 4, 1920, 1920\]"):
        build_engine(model, marks, trt, None, None)

    def stop(config, pool, size):
        limits.append(size)
        raise KeyboardInterrupt  # the rest needs a GPU

    monkeypatch.setattr(trt.api.IBuilderConfig, "set_memory_pool_limit", stop)
    with pytest.raises(KeyboardInterrupt):
        build_engine(model, marks, trt, Gpu(0), 8)  # without the head, the same batch fits
    assert limits == [Gpu(0).free_bytes() // 2]


def test_a_class_costs_no_full_size_plane_of_activation_memory(tiny, tmp_path, caplog, monkeypatch):
    def reserved(classes, head_stride):
        def widen(graph):
            weight = nodes(graph, "Conv")[0].input[1]
            change_constant(graph, weight, lambda old: np.resize(old, (classes, *old.shape[1:])))

        names = {"classes": [*map(str, range(classes))], "palette": ()}
        model = ModelFile.load(edited(tiny, tmp_path / f"{classes}.onnx", widen, **names))
        build_engine(model, fingerprint(model, None, Profile(), trt, None), trt, None, head_stride)
        return int(re.findall(r"Total Activation Memory: (\d+)", caplog.text)[-1])

    trt = library.find_tensorrt()
    monkeypatch.setattr(library.log, "handlers", [caplog.handler])
    caplog.set_level(logging.DEBUG, "fcnkit")
    coarse_plane = 4 * (1920 // 8) ** 2  # bytes, at the default profile
    assert reserved(150, 8) - reserved(21, 8) <= 129 * coarse_plane
    assert reserved(150, None) > 150 * 64 * coarse_plane


def test_processes_that_race_leave_a_whole_entry(engine_file, tmp_path, monkeypatch):
    monkeypatch.setenv("FCNKIT_CACHE", str(tmp_path / "cache"))
    script = f"""
import os, pathlib, dataclasses
from fcnkit.runtime.engines.tensorrt.cache import *
built = BuiltEngine.load(pathlib.Path({str(engine_file)!r}))
for _ in range(30):
    cache_engine(dataclasses.replace(built, plan=os.urandom(1 << 18)))
    assert cached_engine(built.fingerprint)
"""
    writers = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert cache.cached_engine(BuiltEngine.load(engine_file).fingerprint)
    assert len(list(cache.cache_folder().iterdir())) == 1


def test_classic_tensorrt_is_preferred_unless_the_user_says(monkeypatch):
    rtx = library.find_tensorrt()
    monkeypatch.setitem(
        sys.modules, "tensorrt", SimpleNamespace(__version__="10.3", ILogger=rtx.api.ILogger)
    )
    monkeypatch.setattr(library, "_load", library.TensorRT)
    assert library.find_tensorrt().version == "TensorRT 10.3"
    monkeypatch.setenv("FCNKIT_TENSORRT", "tensorrt_rtx")
    assert library.find_tensorrt().is_rtx


def test_predict_builds_an_engine_large_enough_for_its_images(builds, tiny, tmp_path):
    Image.fromarray(noise((40, 2500), 0)).save(tmp_path / "wide.png")
    assert (
        fcnkit("predict", tiny, tmp_path / "wide.png", "-o", tmp_path / "out", "--json").json[
            "engine"
        ]
        == "trt"
    )
