"""`--backbone dinov2`. Most tests cut the transformer to one block, with weights made here."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch.nn import functional
from transformers import Dinov2Config, Dinov2Model

from fcnkit import Segmenter
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.data.finding import photographs
from fcnkit.data.shapes import draw_shapes
from fcnkit.export.convert import Converter
from fcnkit.export.pipeline import check
from fcnkit.importers.module import ModuleSource
from fcnkit.models import Architecture, Checkpoint, dinov2, hybrid, load_model
from fcnkit.models.engine import TorchEngine
from fcnkit.models.weights import weights_hash
from fcnkit.runtime.engines.cpu.openvino.engine import OpenVinoEngine
from fcnkit.runtime.engines.tensorrt.build import build_engine, fingerprint
from fcnkit.runtime.engines.tensorrt.library import find_tensorrt
from fcnkit.runtime.engines.tensorrt.profile import Profile
from fcnkit.runtime.fp16.convert import at_precision
from fcnkit.runtime.resize_or_tile import Fitter
from fcnkit.train import frozen_backbone, resume
from fcnkit.train.start import Start
from tests.helpers import (
    CHECKOUT,
    enlivened,
    fcnkit,
    lively_checkpoint,
    nodes,
    skip_with_a_gpu,
    skip_without,
)
from tests.test_int8 import assert_tensorrt_takes, optimised_operators
from tests.test_models import tensorrt_10_violations


@pytest.fixture(scope="module", autouse=True)
def _small():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dinov2, "DEPTH", 1)
        patch.setattr(hybrid, "DILATIONS", (2,))
        yield


@pytest.fixture(scope="module")
def theirs():
    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=384, num_hidden_layers=1, num_attention_heads=6, image_size=518
    )
    model = Dinov2Model(config).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "query" in name or "key" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="module")
def trained(tmp_path_factory, theirs):
    """The folder of a short run with no --backbone, its arguments, and what it printed."""
    folder = tmp_path_factory.mktemp("hybrid")
    theirs.save_pretrained(folder / "weights")
    mobilenet = enlivened(torchvision.models.mobilenet_v3_large())
    save_file(mobilenet.state_dict(), folder / "weights/mobilenet.safetensors")
    draw_shapes(folder / "data", {"train": 16, "val": 4}, Size(64, 96))
    arguments = ["train", folder / "data", "--weights", folder / "weights", "--epochs", 5]
    arguments += ["--model", "fcn2s", "-o"]
    return folder, arguments, fcnkit(*arguments, folder / "m.pt")


@torch.no_grad()
def test_the_tokens_are_those_of_transformers_on_the_shrunk_image(theirs, trained):
    ours = load_model(trained[0] / "m.pt").backbone  # so training has also left it frozen
    patches = torch.randn(37 * 37, 3, 16, 16)
    shrunk = functional.interpolate(patches, (14, 14), mode="bicubic", antialias=True)
    small, large = (
        each.unflatten(0, (37, 37)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)[None]
        for each in (shrunk, functional.interpolate(patches, scale_factor=2))
    )
    states = theirs(pixel_values=small, output_hidden_states=True).hidden_states
    expected = torch.cat([theirs.layernorm(each) for each in states], dim=2)[:, 1:]
    assert torch.allclose(ours(large)[32].flatten(2).mT, expected, atol=1e-3)


def test_it_learns_and_reports_its_progress(trained):
    folder, _, done = trained
    log = [json.loads(line) for line in (folder / "m.jsonl").read_text().splitlines()]
    assert log[-1]["loss"] < 0.8 * log[0]["loss"]
    assert all(words in done.err for words in ("fcn2s-dinov2", " left\n"))
    assert "triangle" in done.out
    assert "5 epochs, 4 crops of 64x96 a step" in (folder / "m.html").read_text()


def test_a_resumed_run_with_no_cache_ends_with_the_same_weights(trained, tmp_path, monkeypatch):
    skip_with_a_gpu()
    folder, arguments, _ = trained

    def stop(*stored, write=resume.write_tensors, **options):
        write(*stored, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(resume, "write_tensors", stop)
        fcnkit(*arguments, tmp_path / "m.pt", status=130)
    monkeypatch.setattr(frozen_backbone, "MAX_CACHED_BYTES", 0)
    fcnkit(*arguments, tmp_path / "m.pt", "--resume")
    assert len({weights_hash(load_model(each / "m.pt")) for each in (folder, tmp_path)}) == 1


@torch.no_grad()
def test_classes_keep_their_scores_when_another_network_takes_over(trained):
    earlier = Checkpoint.load(trained[0] / "m.pt")
    order = [0, 3, 1, 2]
    spec = ModelSpec([earlier.spec.classes[label] for label in order])
    architecture, image = earlier.model.architecture, torch.randn(1, 3, 64, 64)
    later = Start().checkpoint(architecture, spec, earlier, pretrained=True, as_student=False)
    assert torch.allclose(later.model.eval()(image), earlier.model(image)[:, order], atol=1e-3)


def test_fine_tuning_starts_its_linear_scores_from_the_earlier_ones(trained, tmp_path):
    folder = trained[0]
    options = ["--init", folder / "m.pt", "--model", "fcn32s", "--epochs", 1, "--lr", 1e-9]
    fcnkit("train", folder / "data", *options, "-o", tmp_path / "m.pt", status=None)
    old, new = (load_model(each / "m.pt").score for each in (folder, tmp_path))
    assert torch.allclose(old.weight, new.weight, atol=1e-5)
    assert torch.allclose(old.bias, new.bias, atol=1e-3)


@pytest.mark.heavy
def test_two_processes_train_it(trained, tmp_path):
    """With the whole transformer, since the processes are new ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dinov2, "DEPTH", 12)
        patch.setattr(hybrid, "DILATIONS", (4, 2, 1))
        lively_checkpoint(Architecture(backbone="dinov2")).save(tmp_path / "start.pt")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "fcnkit", "train"]
    command += [trained[0] / "data", "--init", "start.pt", "--epochs", "3"]
    settings = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(CHECKOUT)}
    subprocess.run(command, cwd=tmp_path, env=settings, check=True)
    log = [json.loads(line) for line in (tmp_path / "fcn8s.jsonl").read_text().splitlines()]
    assert log[-1]["loss"] < log[0]["loss"]


def test_the_default_backbone_follows_the_recipe_and_the_weights(trained, tmp_path):
    torch.save({"conv1.weight": torch.zeros(1)}, tmp_path / "resnet.pth")
    files = [None, trained[0] / "weights/model.safetensors", tmp_path / "resnet.pth"]
    found = [Start(weights=file).architecture(None, fine_tunes=False).backbone for file in files]
    assert found == ["dinov2", "dinov2", "resnet18"]
    assert Start().architecture(None, fine_tunes=True).backbone == "resnet18"


def test_thin_classes_get_a_finer_stride_where_the_network_has_one(tmp_path):
    for backbone, widths, model in (
        ("dinov2", [900, 1.5], "fcn2s"),
        ("dinov2", [900, 6], "fcn4s"),
        ("dinov2", [900, 40, 40, 20, 5], "fcn8s"),
        ("resnet18", [900, 1.5], "fcn8s"),
    ):
        assert Start().for_thin_classes(Architecture(backbone=backbone), widths).model == model
    refused = fcnkit("train", tmp_path, "--backbone", "resnet18", "--model", "fcn4s", status=2)
    assert "has no fcn4s" in refused.err


def test_each_similarity_is_with_the_neighbour_at_that_place():
    embedding = torch.randn(2, 4, 7, 9)
    around = functional.unfold(embedding, 3, dilation=2, padding=2).view(2, 4, 9, 7, 9)
    expected = (embedding[:, :, None] * around).sum(dim=1)
    assert torch.allclose(hybrid._similarities(embedding, 2), expected, atol=1e-5)


def test_large_images_are_tiled_by_default(trained):
    checkpoint = Checkpoint.load(trained[0] / "m.pt")
    engine = TorchEngine(checkpoint.model, replace(checkpoint.spec, scale="pixel"))
    fitter, full_hd = Fitter(engine, None, None), Size(1080, 1920)
    assert [fitter.is_tiled(size) for size in (Size(720, 1280), full_hd)] == [False, True]
    assert Segmenter(engine)(np.zeros((64, 16000), np.uint8)).mask.shape == (64, 16000)


@pytest.fixture(scope="module")
def converter(trained):
    checkpoint = Checkpoint.load(trained[0] / "m.pt")
    return Converter(ModuleSource(checkpoint.model, checkpoint.spec))


def test_the_graph_has_no_arithmetic_on_shapes(converter):
    model = converter.in_float()
    check(model, converter.source)
    assert (model.head.stride, model.spec.tile, model.spec.margin) == (2, 704, 32)
    graph = model.onnx.graph
    shapes = {node.output[0] for node in nodes(graph, "Shape")}
    readers = [node.op_type for node in graph.node if shapes & set(node.input)]
    assert sorted(readers) == ["Reshape", "Reshape", "Resize"]
    assert tensorrt_10_violations(model.onnx) == []


def test_fp16_halves_the_file_and_keeps_normalisation_and_attention_in_fp32(converter):
    whole = converter.in_float()
    half = at_precision(whole, "fp16")
    check(half, converter.source)
    assert half.onnx.ByteSize() < 0.52 * whole.onnx.ByteSize()
    assert tensorrt_10_violations(half.onnx) == []
    graph = half.onnx.graph
    makers = {node.output[0]: node for node in graph.node}
    feeders = [
        makers[node.input[0]]
        for node in nodes(graph, "LayerNormalization") + nodes(graph, "Softmax")
    ]
    assert not any(node.output[0].endswith("/half") for node in feeders)
    assert Counter(node.op_type for node in feeders)["MatMul"] == 1


def test_tensorrt_builds_it_in_fp16(converter):
    pytest.importorskip("tensorrt_rtx")
    trt, model = find_tensorrt(), converter.in_float()
    marks = fingerprint(model, "fp16", Profile(), trt, None)
    plan = build_engine(model, marks, trt, None, head_stride=2).plan
    assert len(plan) > 0.45 * model.onnx.ByteSize()


@pytest.mark.parametrize("target", ["cpu", "trt"])
def test_int8_rounds_the_transformers_linear_layers(converter, trained, target):
    images = photographs(trained[0] / "data")
    model = converter.in_int8(images, target)
    check(model, converter.source, images)
    graph = model.onnx.graph
    rounded = {node.output[0] for node in nodes(graph, "DequantizeLinear")}
    assert sum(rounded.issuperset(node.input) for node in nodes(graph, "MatMul")) == 6
    if target == "trt":
        assert_tensorrt_takes(model)
        return
    assert optimised_operators(model, trained[0]).count("MatMulIntegerToFloat") == 6
    skip_without("openvino")
    with OpenVinoEngine(model) as engine:
        assert engine.probe(model.probes).faults == []
