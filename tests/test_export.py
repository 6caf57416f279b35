import os
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fcnkit import CheckFailedError, InputError, ModelError, ModelSpec, Segmenter
from fcnkit.core.sizes import Size
from fcnkit.export import convert, export
from fcnkit.export.passes.mask_output import cell_kernel
from fcnkit.models.fcn import upsampling
from fcnkit.runtime.engines.cpu.head import cpu_head
from fcnkit.runtime.graph.edit import sides
from fcnkit.runtime.graph.head import Head
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.tiny_model import noise
from tests.helpers import CHECKOUT, change_constant, fcnkit, nodes, on_onnx_runtime

SPEC = ModelSpec(["a", "b", "c"])


def small_network(upsampling):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 3, 8, stride=8), upsampling)


def test_the_file_runs_by_itself_as_documented(exported):
    model = onnx.load(exported)
    assert sides(model.graph.input[0]) == ["batch", "32*h", "32*w", 3]
    assert sides(model.graph.output[0]) == ["batch", "32*h", "32*w"]
    assert (model.ir_version, [each.domain for each in model.opset_import]) == (9, [""])
    images = np.stack([noise((64, 96), seed) for seed in range(2)])
    (masks,) = onnxruntime.InferenceSession(exported).run(["mask"], {"image": images})
    assert masks.dtype == np.uint8
    assert np.mean(masks[1] == Segmenter(exported, "cpu")(images[1]).mask) > 0.999


def test_variants_have_their_own_names_and_hold_no_paths(exported, exported_raw):
    assert (exported.name, exported_raw.name) == ("fcn8s.onnx", "fcn8s.raw.onnx")
    for secret in (CHECKOUT, exported.parent, "site-packages"):
        assert os.fsencode(secret) not in exported.read_bytes()


@pytest.mark.parametrize(
    ("upsampling", "reason"),
    [
        (nn.ConvTranspose2d(3, 3, 16, stride=8, padding=4, bias=True), None),
        (nn.ConvTranspose2d(3, 3, 8, stride=8), "kernel 2s"),
        (nn.Upsample(scale_factor=8, mode="bilinear", align_corners=True), "align_corners"),
        (nn.Sequential(nn.Upsample(scale_factor=8), nn.Tanh()), "Tanh"),
    ],
)
def test_a_head_is_rewritten_exactly_or_declined_with_a_reason(upsampling, reason, tmp_path):
    module = small_network(upsampling).train()
    done = export(module, SPEC, tmp_path / "m.onnx")
    assert module.training
    assert (ModelFile.load(done).head is None) == bool(reason)
    assert all(reason in note for note in done.notes)
    assert len(done.notes) == bool(reason)


def test_a_faulty_pass_leaves_the_old_file_in_place(tmp_path, monkeypatch):
    def faulty(graph, spec):
        model = take_bytes(graph, spec)
        change_constant(model.graph, nodes(model.graph, "Sub")[0].input[1], lambda mean: mean + 9)
        return model

    take_bytes = convert.take_bytes
    monkeypatch.setattr(convert, "take_bytes", faulty)
    (tmp_path / "m.onnx").write_text("old")
    with pytest.raises(CheckFailedError, match="was not written"):
        export(small_network(nn.Upsample(scale_factor=8)), SPEC, tmp_path / "m.onnx")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m.onnx", "old")]


def test_a_model_with_one_answer_is_inconclusive(tmp_path):
    module = small_network(nn.Upsample(scale_factor=8))
    module[0].bias.data[0] = 1000
    with pytest.raises(CheckFailedError, match="inconclusive"):
        export(module, SPEC, tmp_path / "m.onnx")


def test_misuse_is_refused(checkpoint):
    with pytest.raises(ModelError, match="gives 3 classes, and the spec names 2"):
        export(small_network(nn.Identity()), ModelSpec(["a", "b"]))
    with pytest.raises(InputError, match="with a ModelSpec"):
        export(small_network(nn.Identity()))
    assert "also an input" in fcnkit("export", checkpoint, "-o", checkpoint, status=2).err


@given(
    st.sampled_from([2, 8, 32]),
    st.tuples(st.integers(1, 2), st.integers(2, 12), st.integers(1, 6), st.integers(1, 6)),
    st.sampled_from([0, 2]),
    st.sampled_from([None, 0, 0.01, 1]),
)
def test_leaving_out_the_classes_that_cannot_win_is_exact(stride, shape, background, drift):
    """`drift` is how far a learned kernel is from the bilinear one; None is fixed upsampling."""
    torch.manual_seed(sum(shape))
    scores, classes = torch.randn(shape), shape[1]
    scores[:, 0] += background  # so that many cells have one class
    layer, head = upsampling(classes, stride, drift is not None), Head("x", classes, stride)
    if drift is not None:
        layer.weight.data += drift * torch.randn_like(layer.weight)
        layer.bias = nn.Parameter(torch.randn(classes))
        kernel = cell_kernel(layer.weight.detach().numpy())
        head = replace(head, kernel=kernel, bias=layer.bias.detach().numpy())
    full = layer(scores)
    ours, size = cpu_head(head, on_onnx_runtime), Size(*full.shape[2:])
    masks = np.stack([ours(each, size, size) for each in scores.numpy()])
    chosen = full.gather(1, torch.tensor(masks)[:, None].long())
    assert (full.amax(1, keepdim=True) - chosen).max() < 1e-5
