"""INT8 on one small network that has each kind of block: separable, gated, residual and linear."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from onnx import TensorProto
from torch import nn
from torch.nn import functional

from fcnkit import ModelError, ModelSpec
from fcnkit.core.sizes import Size
from fcnkit.data.finding import photographs
from fcnkit.data.shapes import draw_shapes
from fcnkit.export.convert import Converter
from fcnkit.export.int8.calibration import observe, read_tiles
from fcnkit.export.int8.equalise import equalise
from fcnkit.export.int8.layers import find_layers
from fcnkit.export.int8.qdq import Rounded
from fcnkit.export.int8.quantise import Int8Plan
from fcnkit.export.passes.byte_input import take_bytes
from fcnkit.importers.module import ModuleSource
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.engines.cpu.openvino import library
from fcnkit.runtime.engines.cpu.openvino.engine import OpenVinoEngine
from fcnkit.runtime.engines.cpu.openvino.int8 import for_openvino
from fcnkit.runtime.graph.edit import IMAGE, assemble, tensor_info
from fcnkit.runtime.graph.weights import split_weights
from fcnkit.runtime.ort import open_split, session_options
from fcnkit.runtime.parity import Answer, Parity
from fcnkit.runtime.probes import Probes
from tests.helpers import nodes, skip_without
from tests.test_int8 import assert_tensorrt_takes, optimised_operators

SPEC = ModelSpec(list("abcd"))
SIZE = Size(64, 96)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 16, 1)
        )
        self.wide = nn.Sequential(
            nn.Conv2d(16, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1, groups=32),
            nn.Hardswish(),
        )  # fmt: skip
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 32, 1), nn.Hardsigmoid())
        self.narrow = nn.Conv2d(32, 16, 1)
        self.smooth = nn.Sequential(nn.Conv2d(16, 16, 1), nn.SiLU(), nn.Conv2d(16, 16, 1))
        self.tokens = nn.Sequential(
            nn.LayerNorm(16), nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 16)
        )
        self.score = nn.Sequential(nn.BatchNorm2d(16), nn.Conv2d(16, 4, 1))

    def forward(self, image):
        planes = self.first(image)
        wide = self.wide(planes)
        planes = self.smooth(planes + self.narrow(wide * self.gate(wide)))
        planes = self.tokens(planes.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return functional.interpolate(self.score(planes), scale_factor=4, mode="bilinear")


@pytest.fixture(scope="module")
def converter():
    """Two of its tensors have channels of very different sizes, which the next layer evens out."""
    torch.manual_seed(0)
    network = Blocks().eval().requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    network.score[0].running_mean.normal_()
    network.score[0].running_var.uniform_(0.5, 2)
    sizes = torch.logspace(-1, 1, 32)
    network.wide[0].weight *= sizes[:, None, None, None]
    network.wide[2].weight /= sizes[:, None, None, None]
    network.tokens[0].weight *= sizes[::2]
    network.tokens[1].weight /= sizes[::2]
    return Converter(ModuleSource(network, SPEC))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    draw_shapes(folder, {"train": 8}, SIZE)
    return photographs(folder)


def test_equalising_is_exact_and_mends_uneven_channels(converter, photos):
    images = np.concatenate(list(read_tiles(photos, SPEC)))
    expected, graph = converter.source.scores(images), take_bytes(converter._plain, SPEC)

    def error(model):
        session = open_split(split_weights(model), "m", session_options())
        return (session.run(None, {IMAGE: images})[0] - expected).std() / expected.std()

    observed = observe(graph, Int8Plan(graph, "cpu").tensors, [images])
    even, scaled = equalise(graph, observed)
    assert error(even) < 1e-5
    again = observe(even, Int8Plan(even, "cpu").tensors, [images])
    for name, channels in again.items():
        assert channels.peaks == pytest.approx(scaled[name].peaks, rel=1e-3, abs=1e-5)
    without = error(Int8Plan(graph, "cpu").apply(observed))
    assert error(Int8Plan(even, "cpu").apply(scaled)) < without / 2


def test_the_first_block_the_gate_and_the_scores_stay_in_float(converter):
    graph = converter._plain
    rounded = Int8Plan(graph, "cpu").layers
    kinds = "".join("8" if name in rounded else "f" for name in find_layers(graph))
    assert kinds == "fff" + "88" + "f" + "888" + "88" + "f"
    assert nodes(graph.graph, "BatchNormalization") == []


@pytest.mark.parametrize("is_fixed", [False, True])
def test_onnx_runtime_runs_every_rounded_layer_in_integers(converter, photos, is_fixed, tmp_path):
    """At a fixed size, it first merges each MatMul with its bias."""
    model = converter.in_int8(photos, "cpu")
    assert CpuEngine(model).probe(model.probes).faults == []
    if is_fixed:
        image = tensor_info(IMAGE, TensorProto.UINT8, [1, *SIZE, 3])
        model = replace(model, onnx=assemble(model.onnx, model.onnx.graph.node, inputs=[image]))
    counts = Counter(optimised_operators(model, tmp_path))
    assert (counts["QLinearConv"], counts["QGemm"] + counts["MatMulIntegerToFloat"]) == (5, 2)


def test_openvino_runs_them_all_as_integer_convolutions(converter, photos):
    skip_without("openvino")
    model = converter.in_int8(photos, "cpu")
    images = np.concatenate(list(read_tiles(photos, SPEC)))
    with OpenVinoEngine(model) as engine:
        assert engine.probe(model.probes).faults == []
        assert (engine.masks(images) == converter.source.scores(images).argmax(1)).mean() > 0.97
    graph = for_openvino(split_weights(model.onnx, [model.head.scores_info()]))
    config = library.Settings(bf16=False, threads=1).config()
    compiled = library.openvino().Core().compile_model(library.read_graph(graph), "CPU", config)
    facts = [step.get_rt_info() for step in compiled.get_runtime_model().get_ops()]
    kinds = [
        (each["layerType"].astype(str), each["runtimePrecision"].astype(str)) for each in facts
    ]
    assert kinds.count(("Convolution", "u8")) == 7


def test_tensorrt_takes_them_all(converter, photos):
    assert_tensorrt_takes(converter.in_int8(photos, "trt"))


def test_the_bias_makes_up_for_the_mean_error_of_the_weights():
    random = np.random.default_rng(0)
    weight, means = random.normal(size=(8, 64, 1, 1)), random.uniform(0, 9, (1, 64, 1, 1))
    rounded = Rounded.of(weight, np.zeros(8), means, input_scale=0.1)
    products = (rounded.integers * means).sum(axis=(1, 2, 3)) * rounded.scales
    assert np.abs(rounded.bias).max() > 0.1
    assert products + rounded.bias == pytest.approx((weight * means).sum(axis=(1, 2, 3)))


def test_unstable_probes_may_lose_only_a_class_that_is_smaller_than_their_noise():
    masks = np.repeat(np.uint8([0, 1, 2]), [5000, 4700, 300]).reshape(1, 100, 100)
    for unstable, faults in ((0.02, ["IoU is under 25% for c 0.0%"]), (0.04, [])):
        parity = Parity(replace(SPEC, precision="int8", target="cpu"))
        parity.add(Answer(masks, np.float32(masks < 2), unstable), masks.clip(max=1))
        assert parity.faults == faults


def test_unstable_probes_allow_more_ties_to_flip_but_no_clear_pixel():
    masks = np.tile(np.arange(2, dtype=np.uint8), (1, 10, 50))
    leads = np.ones(masks.shape, np.float32)
    leads[:, :3] = 0

    def faults(unstable, flipped):
        stored = Probes(np.zeros((*masks.shape, 3), np.uint8), Answer(masks, leads, unstable))
        parity, found = Parity(replace(SPEC, precision="int8", target="cpu")), masks.copy()
        found[flipped] ^= 1
        parity.add(Probes.from_dict(stored.to_dict(), "m").answer, found)
        return "".join(parity.faults)

    assert faults(0.06, np.s_[:, :1]) == ""
    assert "95.0% must" in faults(0, np.s_[:, :1])
    assert "88.0% must" in faults(0.06, np.s_[:, :2])
    assert "is clear" in faults(0.06, np.s_[:, 9, 0])
    with pytest.raises(ModelError, match="damaged probes"):
        faults(float("nan"), np.s_[:, :1])
