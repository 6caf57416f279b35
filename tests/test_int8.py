import platform
import shutil
import subprocess
import sys
import tempfile
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

from fcnkit import CheckFailedError, InputError, ModelSpec, Segmenter
from fcnkit.core.sizes import Size
from fcnkit.data.finding import photographs
from fcnkit.data.shapes import draw_shapes
from fcnkit.export import export
from fcnkit.export.convert import Converter
from fcnkit.export.int8 import qdq
from fcnkit.export.int8.calibration import CalibrationImages, Channels, read_tiles
from fcnkit.export.int8.quantise import Int8Plan
from fcnkit.importers.module import ModuleSource
from fcnkit.models import Checkpoint
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.graph.edit import attributes, constant_value, readers_of
from fcnkit.runtime.model_file import ModelFile
from tests.helpers import change_constant, edited, fcnkit, nodes
from tests.test_models import tensorrt_10_violations


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    draw_shapes(folder, {"train": 16}, Size(96, 128))
    return folder


@pytest.fixture(scope="module")
def converter(checkpoint):
    loaded = Checkpoint.load(checkpoint)
    return Converter(ModuleSource(loaded.model, loaded.spec))


@pytest.fixture(scope="module")
def for_cpu(demo_checkpoint):
    data = demo_checkpoint.parent / "shapes"
    report = fcnkit("export", demo_checkpoint, "--precision", "int8", "--calibrate", data).out
    assert "triangle" in report, "agreement is reported by class"
    return demo_checkpoint.with_name("fcn8s.int8-cpu.onnx")


def optimised_operators(model, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    onnxruntime.InferenceSession(model.onnx.SerializeToString(), options)
    return [node.op_type for node in onnx.load(folder / "fused.onnx").graph.node]


def bury(layer, reader):
    """An offset takes up the range of the tensor between them, which no factor can mend."""
    layer.bias.data += 1e3
    reader.bias.data -= 1e3 * reader.weight.data.sum(dim=(1, 2, 3))


def test_int8_verifies_and_a_fault_fails(for_cpu, demo_checkpoint, tmp_path):
    def swap_classes(graph):
        for name in nodes(graph, "Conv")[-1].input[1:]:
            change_constant(graph, name, lambda rows: rows[::-1] * 5)

    against = ["--reference", demo_checkpoint, "--images", demo_checkpoint.parent / "shapes"]
    assert fcnkit("verify", for_cpu, *against, "--json").json["pixel_agreement"] > 0.98
    fcnkit("verify", for_cpu)
    fcnkit("verify", edited(for_cpu, tmp_path / "bad.onnx", swap_classes), status=1)


def test_the_cpu_form_has_no_float_detour_or_layout_change(for_cpu, tmp_path):
    operators = optimised_operators(ModelFile.load(for_cpu), tmp_path)
    counts = Counter(operators)
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["QuantizeLinear"]) == (20, 8, 0)
    assert counts["DequantizeLinear"] == counts["Transpose"] == 3  # one to each score layer


def test_layers_kept_in_float_stay_so(converter, data, tmp_path):
    layers = list(Int8Plan(converter._plain, "cpu").layers)
    for kept in (layers[:1], layers[3:5], layers[7:8]):
        model = converter.in_int8(photographs(data), "cpu", kept)
        assert optimised_operators(model, tmp_path).count("QLinearConv") == 20 - len(kept)
        assert CpuEngine(model).probe(model.probes).faults == []


def assert_tensorrt_takes(model):
    """The builder accepts uint8 Q/DQ, and a wrong axis, without a word."""
    graph, readers = model.onnx.graph, readers_of(model.onnx)
    for node in (*nodes(graph, "QuantizeLinear"), *nodes(graph, "DequantizeLinear")):
        stored, scale, zero = (constant_value(model.onnx, name) for name in node.input)
        assert (zero.dtype, zero.any(), (scale > 0).all()) == (np.int8, False, True)
        if stored is None:
            assert scale.shape == ()
        else:
            (layer,) = readers[node.output[0]]
            axes, axis = {"Conv": (4, 0), "MatMul": (2, 1)}[layer.op_type]  # of the outputs
            assert (stored.ndim, attributes(node)["axis"]) == (axes, axis)
            assert scale.shape == (stored.shape[axis],)
    assert tensorrt_10_violations(model.onnx) == []
    assert CpuEngine(model).probe(model.probes).faults == []

    pytest.importorskip("tensorrt_rtx")
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/m.onnx")
        fcnkit("build", f"{folder}/m.onnx", "--engine", "trt")


def test_the_trt_form_keeps_tensorrts_rules_and_builds(converter, data):
    model = converter.in_int8(photographs(data), "trt")
    graph = model.onnx.graph
    makers = {node.output[0]: node for node in graph.node}
    quantised = [conv for conv in nodes(graph, "Conv") if conv.input[1] in makers]
    assert len(quantised) == 20
    for conv in quantised:
        assert makers[conv.input[0]].op_type == "DequantizeLinear"
        assert constant_value(model.onnx, conv.input[2]).dtype == np.float32
    for residual in nodes(graph, "Add")[:8]:
        assert [makers[name].op_type for name in residual.input] == ["Conv", "DequantizeLinear"]
    assert_tensorrt_takes(model)


def test_a_form_never_runs_on_the_wrong_engine(for_cpu):
    for engine in ("trt", "cuda"):
        with pytest.raises(InputError, match="INT8 for cpu"):
            Segmenter(for_cpu, engine)
    assert Segmenter(for_cpu).engine in ("openvino", "cpu")
    pytest.importorskip("tensorrt_rtx")
    assert "--target trt" in fcnkit("build", for_cpu, "--engine", "trt", status=2).err


def test_a_model_that_quantisation_breaks_is_refused(data, tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 3, 1), nn.Upsample(scale_factor=8, mode="bilinear")
    )
    bury(network[0], network[1])
    with pytest.raises(CheckFailedError, match="layers in float did not mend"):
        export(
            network, ModelSpec(list("abc")), tmp_path / "m.onnx", precision="int8", calibrate=data
        )
    assert not (tmp_path / "m.onnx").exists()


def test_a_layer_that_quantisation_breaks_stays_in_float(data, tmp_path):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 8, 8), *(nn.Conv2d(8, 8, 1) for _ in range(4))]
    for layer in layers[1:]:
        nn.init.dirac_(layer.weight)
    bury(layers[2], layers[3])
    network, path = nn.Sequential(*layers), tmp_path / "m.onnx"
    done = export(network, ModelSpec(list("abcdefgh")), path, precision="int8", calibrate=data)
    assert "the 2 most sensitive layers stay in float" in "".join(done.notes)


def test_calibration_is_bounded_and_apart_from_its_check(tmp_path, checkpoint):
    samples = CalibrationImages.of(range(100_000), "many")
    assert (len(samples.calibration), len(samples.held_out)) == (96, 32)
    assert not set(samples.calibration) & set(samples.held_out)
    Image.new("RGB", (4000, 3000)).save(tmp_path / "large.jpg")
    sides = [
        max(piece.shape) for piece in read_tiles([tmp_path / "large.jpg"], ModelSpec(["a", "b"]))
    ]
    assert (len(sides), max(sides)) == (16, 500)
    for options, rule in (([], "needs --calibrate"), (["--calibrate", tmp_path], "at least 4")):
        assert rule in fcnkit("export", checkpoint, "--precision", "int8", *options, status=2).err


def test_a_range_includes_zero_and_follows_the_values():
    values = np.random.default_rng(0).uniform(2, 6, (3, 2, 99, 99)).astype(np.float32)
    values[2] += 1
    observed = Channels.of(values[:2], axis=1).joined(Channels.of(values[2:], axis=1))
    assert observed.range(symmetric=False) == pytest.approx((0, 7), abs=0.05)
    assert observed.range(symmetric=True) == pytest.approx((-7, 7), abs=0.05)
    assert observed.means == pytest.approx(values.mean(axis=(0, 2, 3)), rel=1e-5)


@pytest.mark.skipif(
    not shutil.which("valgrind") or platform.machine() != "x86_64",
    reason="hiding VNNI needs valgrind on x86-64",
)
def test_the_cpu_form_is_right_without_vnni(tmp_path, monkeypatch):
    """The worst case: white pixels under weights that are all at their limit."""
    network = nn.Sequential(
        nn.Conv2d(3, 16, 8, 8, bias=False), nn.Conv2d(16, 2, 1), nn.Upsample(scale_factor=8)
    )
    nn.init.constant_(network[0].weight, 1 / 192)  # the mean brightness, 0 to 1
    nn.init.constant_(network[1].weight, 1 / 16)
    network[1].weight.data[0], network[1].bias.data = 0, torch.tensor([0.8, 0])
    Image.new("RGB", (32, 32), "white").save(tmp_path / "white.png")
    converter = Converter(
        ModuleSource(network, ModelSpec(["dark", "bright"], mean=[0] * 3, std=[1] * 3))
    )
    converter.in_int8([tmp_path / "white.png"], "cpu").save(tmp_path / "ours.onnx")
    monkeypatch.setattr(qdq, "CPU_WEIGHT_LIMIT", 127)
    converter.in_int8([tmp_path / "white.png"], "cpu").save(tmp_path / "control.onnx")
    script = (
        "import numpy, onnxruntime\n"
        "for name in 'ours.onnx', 'control.onnx':\n"
        "  white = {'image': numpy.full((1, 32, 32, 3), 255, 'uint8')}\n"
        "  print(onnxruntime.InferenceSession(name).run(None, white)[0].mean())"
    )
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1.0", "0.0"]


@pytest.mark.parametrize(("side", "stride", "channels"), [(3, 1, 4), (3, 2, 12), (5, 1, 3)])
def test_each_form_of_the_first_convolution_gives_the_same_sums(side, stride, channels, data):
    torch.manual_seed(0)
    first = nn.Conv2d(3, 16, side, stride, padding=side // 2)
    module = nn.Sequential(first, nn.ReLU(), nn.Conv2d(16, 4, 1), nn.Upsample(scale_factor=stride))
    source = ModuleSource(module.eval(), ModelSpec(list("abcd")))
    model = Converter(source).in_int8(photographs(data), "cpu")
    shapes = [tuple(each.dims) for each in model.onnx.graph.initializer]
    assert any(shape[:2] == (16, channels) for shape in shapes)
    image = next(read_tiles(photographs(data), source.spec))
    same = CpuEngine(model).masks(image) == source.scores(image).argmax(axis=1)
    assert same.mean() > 0.97
