"""What is particular to the openvino engine. test_engines.py holds it to the contract."""

import os
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fcnkit import InputError, Segmenter, SetupError
from fcnkit.core.errors import CheckFailedError
from fcnkit.data.shapes import CLASSES as SHAPES
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.choose import open_engine
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.engines.cpu.openvino import cache, library, network
from fcnkit.runtime.engines.cpu.openvino.engine import OpenVinoEngine
from fcnkit.runtime.fp16.ranges import float_tensors
from fcnkit.runtime.graph.edit import Writer, assemble, rewired
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.parity import GATES, Parity
from fcnkit.workflows.engine_checks import CHECKS, expect_right
from fcnkit.workflows.tiny_model import noise
from tests.helpers import CHECKOUT, edited, fcnkit, negate_first_layer, skip_without

IMAGE = noise((64, 96), 0)
ARITHMETIC = ("Conv", "MatMul", "Add", "Mul", "Softmax", "LayerNormalization")


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """Lists the files of a cache that begins empty."""
    skip_without("openvino")
    monkeypatch.setenv("FCNKIT_CACHE", str(tmp_path / "cache"))
    return lambda: sorted(tmp_path.glob("cache/openvino/*"))


@pytest.fixture
def compiled(monkeypatch):
    """The settings of each model that OpenVINO compiles."""
    seen, compile_graph = [], library.compile_graph

    def noting(graph, settings):
        seen.append(settings)
        return compile_graph(graph, settings)

    monkeypatch.setattr(library, "compile_graph", noting)
    return seen


def masks_are_right(model, **options):
    with open_engine(model, "openvino", EngineOptions(**options)) as engine:
        expect_right(engine, [IMAGE], [Segmenter(engine)(IMAGE)])


ALONE = """
import os, sys
def stop_before_the_network(event, _):
    if event.startswith(("socket.", "subprocess.", "os.fork")):
        os.write(2, event.encode())
        os._exit(3)
sys.addaudithook(stop_before_the_network)
sys.modules["onnxruntime"] = None
from fcnkit.cli import main
try:
    main(sys.argv[1:])
finally:
    assert "openvino.tools.ovc" in sys.modules and "openvino_telemetry" not in sys.modules
"""


def test_it_reports_nothing_home_and_needs_no_onnx_runtime(tiny, tmp_path):
    """`openvino.tools.ovc` is what sends an event, and stores an id in the home folder."""
    (home := tmp_path / "home").mkdir()
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    kept = {
        name: os.environ[name] for name in {"PATH", "SYSTEMROOT", "FCNKIT_CACHE"} & {*os.environ}
    }
    arguments = ["predict", tiny, tmp_path / "a.png", "-o", tmp_path / "out", "--max-side", "64"]
    done = subprocess.run(
        [sys.executable, "-c", ALONE, *arguments],
        env={**kept, "HOME": str(home)},
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "1 of 1 on openvino" in done.stdout
    assert list(home.iterdir()) == []


def test_a_model_must_pass_its_probes(tiny, tmp_path):
    with pytest.raises(CheckFailedError, match="fails its probes on OpenVINO"):
        Segmenter(edited(tiny, tmp_path / "bad.onnx", negate_first_layer), "openvino")


def test_a_real_network_in_every_form(exported, exported_raw):
    for path, precision in ((exported, None), (exported, "fp16"), (exported_raw, None)):
        with Segmenter(path, "openvino", precision=precision) as segment:  # which runs the probes
            assert segment.spec.precision == (precision or "fp32")


def test_the_commands_take_it(tiny, shapes, entries):
    on = ["--engine", "openvino"]
    assert "the probes pass" in fcnkit("build", tiny, *on).out
    assert len(entries()) == 1
    assert fcnkit("verify", tiny, *on, "--json").json["engine"] == "openvino"
    (row,) = fcnkit("bench", tiny, *on, "--seconds", 0, "--size", "32x32", "--json").json["results"]
    assert (row["engine"], row["precision"]) == ("openvino", "fp32")
    named = edited(tiny, shapes.parent / "named.onnx", classes=SHAPES)
    scores = [fcnkit("eval", named, shapes, "--engine", name, "--json") for name in (on[1], "cpu")]
    assert scores[0].json["miou"] == pytest.approx(scores[1].json["miou"], abs=1e-4)


def test_verify_also_tries_a_model_that_is_compiled_for_one_shape(tiny, monkeypatch):
    def wrong_for_one_shape(graph, settings):
        for weight in graph.weights.values() if settings.shape else ():
            weight *= -1
        return compile_graph(graph, settings)

    compile_graph = library.compile_graph
    monkeypatch.setattr("fcnkit.runtime.graph.weights._LARGE_TENSOR", 100)
    monkeypatch.setattr(library, "compile_graph", wrong_for_one_shape)
    assert "after warming up" in fcnkit("verify", tiny, "--engine", "openvino", status=1).out


class TestCache:
    def test_the_second_load_compiles_nothing(self, tiny, compiled, entries):
        masks_are_right(tiny)
        masks_are_right(tiny)
        assert len(compiled) == len(entries()) == 1

    def test_other_weights_settings_or_versions_miss(self, tiny, tmp_path, compiled, monkeypatch):
        monkeypatch.setattr("fcnkit.runtime.graph.weights._LARGE_TENSOR", 100)
        masks_are_right(tiny, threads=1)
        other = edited(tiny, tmp_path / "other.onnx", negate_first_layer)
        with pytest.raises(CheckFailedError, match="pixels differ"):
            masks_are_right(other, threads=1, check_probes=False)
        masks_are_right(tiny, threads=2)
        masks_are_right(tiny, threads=1, precision="fp16")
        monkeypatch.setattr(library.openvino(), "__version__", "3000.1")
        masks_are_right(tiny, threads=1)
        monkeypatch.setattr(cache, "_instruction_sets", lambda: ["another"])
        masks_are_right(tiny, threads=1)
        assert len(compiled) == 6

    @pytest.mark.parametrize("damage", ["empty", "short", "one bit", "another model's"])
    def test_a_damaged_entry_is_replaced(self, tiny, tmp_path, compiled, entries, damage):
        unprobed = EngineOptions(check_probes=False)
        open_engine(edited(tiny, tmp_path / "other.onnx", negate_first_layer), "openvino", unprobed)
        (other,) = entries()
        masks_are_right(tiny)
        (entry,) = set(entries()) - {other}
        whole = entry.read_bytes()
        damaged = {
            "empty": b"",
            "short": whole[:-1],
            "one bit": whole[:999] + bytes([whole[999] ^ 64]) + whole[1000:],
            "another model's": other.read_bytes(),
        }
        entry.write_bytes(damaged[damage])
        for _ in range(2):
            masks_are_right(tiny, check_probes=False)
        assert len(compiled) == 3

    def test_a_whole_entry_that_fails_is_passed_over(self, tiny, tmp_path, monkeypatch):
        wrong = OpenVinoEngine(
            ModelFile.load(edited(tiny, tmp_path / "other.onnx", negate_first_layer))
        )
        for content in (b"no model", wrong._network.general().export()):
            monkeypatch.setattr(type(cache.CACHE), "read", lambda *_, it=content: bytearray(it))
            masks_are_right(tiny)

    def test_a_folder_that_cannot_be_written_costs_a_warning(self, tiny, tmp_path, caplog):
        (tmp_path / "cache").write_text("a file is in the way")
        masks_are_right(tiny)
        assert "set FCNKIT_CACHE" in caplog.text

    def test_the_least_recently_used_make_room(self, entries):
        small = replace(cache.CACHE, max_entries=3, max_bytes=100)

        def kept_after(key, length):
            for entry in entries():  # the clock may be too coarse to tell them apart
                os.utime(entry, (0, entry.stat().st_mtime - 1))
            small.write(key, bytes(length))
            return "".join(each for each in "abcdef" if small._path(each).exists())

        assert [kept_after(key, 10) for key in "abcd"] == ["a", "ab", "abc", "bcd"]
        assert kept_after("e", 101) == "bcd"
        assert small.read("b") == bytes(10)
        assert kept_after("f", 85) == "bf"


class TestShapes:
    @pytest.fixture
    def engine(self, tiny, compiled, monkeypatch):
        monkeypatch.setattr(network, "RECENT_RUNS", 8)
        monkeypatch.setattr(network, "STEADY_RUNS", 4)
        with OpenVinoEngine(ModelFile.load(tiny), threads=2) as opened:
            compiled.clear()
            yield opened

    def run(self, engine, widths, *, as_stream=False):
        frames, segment = [noise((32, 32 * width), width) for width in widths], Segmenter(engine)
        expect_right(engine, frames, segment.stream(frames) if as_stream else map(segment, frames))
        engine._network.wait()

    def test_only_a_steady_shape_is_compiled_for(self, engine, compiled):
        self.run(engine, [1, 2, 3] * 9)
        assert compiled == []
        self.run(engine, [2] * 9)
        assert [(each.shape, each.streams) for each in compiled] == [((1, 32, 64, 3), 1)]

    def test_a_stream_of_changing_sizes_runs_side_by_side(self, engine, compiled):
        for _ in range(2):
            self.run(engine, [1, 2, 3, 4] * 3, as_stream=True)
        assert [(each.shape, each.streams) for each in compiled] == [(None, 2)]

    def test_frames_go_on_while_it_compiles(self, engine, monkeypatch):
        done, compile_graph, outcomes = threading.Event(), library.compile_graph, []

        def held_up(*arguments):
            outcomes.append(done.wait(20))
            return compile_graph(*arguments)

        monkeypatch.setattr(library, "compile_graph", held_up)
        expect_right(engine, [IMAGE] * 9, map(Segmenter(engine), [IMAGE] * 9))
        done.set()
        engine._network.wait()
        assert outcomes == [True]

    def test_models_are_few_and_only_idle_ones_go(self, engine, compiled, monkeypatch):
        for width in range(1, 9):
            self.run(engine, [width] * 5)
        assert len(compiled) == network.MAX_SPECIALISED
        monkeypatch.setattr(network, "IDLE_RUNS_BEFORE_EVICTION", 30)
        self.run(engine, [8])
        assert [each.shape[2] // 32 for each in engine._network._specialised] == [2, 3, 4, 8]

    def test_after_warm_up_nothing_is_compiled(self, engine, compiled):
        Segmenter(engine).warm_up((32, 64))
        assert [each.streams for each in compiled] == [1, 2]
        self.run(engine, [2] * 9)
        self.run(engine, [2] * 9, as_stream=True)
        assert len(compiled) == 2

    def test_a_failed_compilation_is_not_tried_again(self, engine, monkeypatch, caplog):
        monkeypatch.setattr(library, "read_graph", lambda _: bytearray(1 << 60))
        for _ in range(2):
            self.run(engine, [1] * 9)
        assert caplog.text.count("will run more slowly") == 1


def rounded_to_bf16(model):
    """Rounds the weights and every result, which is more than OpenVINO does: it fuses layers."""
    graph, floats = Writer("bf16"), float_tensors(model.onnx)
    splitter = graph.constant(2**16 + 1, np.float32)

    def write_rounded(exact, output=""):
        scaled = graph.op("Mul", exact, splitter)  # Veltkamp's splitting keeps 8 bits of the 24
        return graph.op("Sub", scaled, graph.op("Sub", scaled, exact), output=output)

    for node in rewired(model.onnx.graph.node, {}):
        if node.op_type in ("Conv", "MatMul"):
            node.input[:2] = [*map(write_rounded, node.input[:2])]
        graph.nodes.append(node)
        if (name := node.output[0]) in floats and node.op_type in ARITHMETIC:
            node.output[0] = f"{name}/exact"
            write_rounded(node.output[0], name)
    return replace(model, onnx=assemble(model.onnx, graph.nodes, graph.constants))


class TestBf16:
    def test_fp32_stays_fp32(self, tiny):
        model = OpenVinoEngine(ModelFile.load(tiny))._network.general()._model
        layers = model.get_runtime_model().get_ops()
        used = {layer.get_rt_info()["runtimePrecision"].astype(str) for layer in layers}
        assert "f32" in used
        assert not used & {"bf16", "f16"}

    def test_the_gate_allows_its_rounding_and_no_fault(self, exported):
        model = ModelFile.load(exported)
        masks = CpuEngine(rounded_to_bf16(model)).masks(model.probes.images)

        def faults(precision, found):
            parity = Parity(model.spec, GATES[precision])
            parity.add(model.probes.answer, found)
            return parity.faults

        assert faults("fp32", masks)
        assert faults("bf16", masks) == []
        assert faults("bf16", np.roll(masks, 2, axis=2))
        assert faults("bf16", CpuEngine(model).masks(model.probes.images[..., ::-1]))

    @pytest.fixture
    def _with_it(self):
        if not library.has_bf16():
            pytest.skip("this processor has no bf16")

    @pytest.fixture
    def _without_it(self):
        if library.has_bf16():
            pytest.skip("this tests a processor with no bf16")

    @pytest.mark.usefixtures("_with_it")
    @pytest.mark.parametrize("check", CHECKS)
    def test_contract(self, tiny, check):
        with open_engine(tiny, "openvino", EngineOptions(precision="bf16", threads=2)) as engine:
            check(engine)

    @pytest.mark.usefixtures("_with_it")
    def test_it_rounds_and_passes_its_gate(self, exported_raw, exported, checkpoint):
        engines = [OpenVinoEngine(ModelFile.load(exported_raw), bf16=it) for it in (False, True)]
        exact, rounded = (engine.scores(IMAGE[None]) for engine in engines)
        error = np.abs(exact - rounded).max() / np.abs(exact).max()
        assert GATES["fp32"].rounding < error < GATES["bf16"].rounding
        arguments = ["--reference", checkpoint, "--precision", "bf16", "--json"]
        assert fcnkit("verify", exported, *arguments).json["precision"] == "bf16"

    @pytest.mark.usefixtures("_without_it")
    def test_without_it_each_command_gives_one_error(self, tiny, shapes, entries):
        for command, *rest in (
            ["build", "--engine", "openvino"],
            ["bench", "--engine", "openvino"],
            ["verify"],
            ["predict", shapes / "JPEGImages", "-o", shapes / "out"],
        ):
            message = fcnkit(command, tiny, *rest, "--precision", "bf16", status=2).err
            assert message.startswith("error: the precision is bf16, which this processor")
            assert message.count("\n") == 1
        assert entries() == []

    @pytest.mark.usefixtures("_without_it")
    def test_an_ignored_request_is_an_error(self, tiny, monkeypatch):
        if "avx512" in "".join(cache._instruction_sets()):
            pytest.skip("OpenVINO may emulate bf16 with AVX-512")
        monkeypatch.setattr(library, "has_bf16", lambda: True)
        with pytest.raises(SetupError, match=r"would run .* in f32"):
            Segmenter(tiny, "openvino", precision="bf16")

    def test_what_cannot_be_bf16(self, tiny, tmp_path):
        with pytest.raises(InputError, match="use the openvino engine"):
            Segmenter(tiny, "cpu", precision="bf16")
        with pytest.raises(InputError, match="use the fp32 export"):
            Segmenter(edited(tiny, tmp_path / "a.onnx", precision="fp16"), precision="bf16")
        model = ModelFile.load(tiny)
        for_trt = replace(model, spec=replace(model.spec, precision="int8", target="trt"))
        with pytest.raises(InputError, match="drop the precision"):
            Segmenter(for_trt, precision="bf16")
