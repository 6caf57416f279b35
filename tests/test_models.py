"""Every kind of network, through export, the cpu engine and TensorRT's builder."""

from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from onnx import TensorProto, checker, shape_inference

from fcnkit.export.convert import Converter
from fcnkit.importers.module import ModuleSource
from fcnkit.measure.verification import CASES, compare, mosaics
from fcnkit.models import FCN, Architecture
from fcnkit.models.catalogue import ARCHITECTURES
from fcnkit.models.reference import numpy_scores
from fcnkit.models.weights import load_imagenet_weights
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.engines.gpu.onnx_graph import fusable_stride, gpu_graph
from fcnkit.runtime.engines.tensorrt.build import build_engine, fingerprint
from fcnkit.runtime.engines.tensorrt.library import find_tensorrt
from fcnkit.runtime.engines.tensorrt.profile import Profile
from fcnkit.runtime.fp16.convert import at_precision, rounded_like_a_gpu
from fcnkit.runtime.graph.edit import attributes
from tests.helpers import enlivened, heavy, lively_checkpoint

EVERY_RUN = (
    "fcn8s-resnet18-bilinear", "fcn16s-resnet18-learned", "fcn32s-resnet18-learned",
    "fcn8s-vgg16-bilinear", "fcn8s-mobilenetv3-bilinear",
)  # fmt: skip


@pytest.fixture(
    scope="module",
    params=[each if str(each) in EVERY_RUN else heavy(each) for each in ARCHITECTURES],
    ids=str,
)
def forms(request):
    """A network's checkpoint, its default graph and its raw graph."""
    checkpoint = lively_checkpoint(request.param)
    converter = Converter(ModuleSource(checkpoint.model, checkpoint.spec))
    return checkpoint, converter.in_float(), converter.in_float(raw=True)


def test_parity_on_the_cpu(forms):
    checkpoint, default, raw = forms
    assert default.head, "the fast head was declined"
    engines = [CpuEngine(default), CpuEngine(default, as_written=True), CpuEngine(raw)]
    reference = partial(numpy_scores, checkpoint.model, checkpoint.spec)
    parities = compare(engines, reference, [default.probes.images, *mosaics(default.probes, CASES)])
    assert [parity.faults for parity in parities] == [[], [], []]
    assert parities[2].score_error is not None


def test_fp16_passes_its_probes_when_rounded_like_a_gpu(forms):
    rounded = rounded_like_a_gpu(at_precision(forms[1], "fp16"))
    assert CpuEngine(rounded).probe(rounded.probes).faults == []


def test_tensorrt_builds_both_precisions(forms):
    pytest.importorskip("tensorrt_rtx")
    trt, sizes = find_tensorrt(), {}
    for model, precision in ((forms[1], "fp32"), (forms[1], "fp16"), (forms[2], "fp32")):
        marks = fingerprint(model, precision, Profile(), trt, None)
        built = build_engine(model, marks, trt, None, fusable_stride(model))
        sizes["raw" if model.spec.raw else precision] = len(built.plan)
    weights = sum(each.numel() for each in forms[0].model.parameters())
    # In so small an engine as MobileNetV3's, the kernels take a real share.
    kernels = 4e6 if forms[0].model.architecture.backbone == "mobilenetv3" else 0
    assert min(sizes["fp32"], sizes["raw"]) > 3.8 * weights
    assert 1.9 * weights < sizes["fp16"] < 0.6 * sizes["fp32"] + kernels


def test_graphs_keep_tensorrt_10s_rules(forms):
    for model in (forms[1], at_precision(forms[1], "fp16")):
        checker.check_model(model.onnx)
        assert tensorrt_10_violations(model.onnx) == []
        assert tensorrt_10_violations(gpu_graph(model, cut_head=False)) == []


def tensorrt_10_violations(model):
    """The documented limits that TensorRT-RTX's builder does not enforce, or that 10 adds."""
    graph = shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    values = {
        each.name: each.type.tensor_type
        for each in (*graph.input, *graph.value_info, *graph.output)
    }
    types = {name: value.elem_type for name, value in values.items()}
    types |= {each.name: each.data_type for each in graph.initializer}
    ends = {each.name for each in (*graph.input, *graph.output)}
    broken = [f"{name} is double" for name in types if types[name] == TensorProto.DOUBLE]
    broken += [f"{name} has over 8 axes" for name in values if len(values[name].shape.dim) > 8]
    for node in graph.node:
        tensors = [name for name in (*node.input, *node.output) if name]
        if (
            node.domain
            or attributes(node).get("select_last_index")
            or attributes(node).get("antialias")
        ):
            broken.append(f"{node.name} is unsupported")
        for name in (name for name in tensors if types[name] == TensorProto.UINT8):
            others = {types[other] for other in tensors if other != name}
            floats = {TensorProto.FLOAT, TensorProto.FLOAT16}
            if node.op_type != "Cast" or name not in ends or not others <= floats:
                broken.append(f"{node.name} uses uint8 other than in a float cast at an end")
    return broken


def test_the_rules_catch_a_cast_from_argmax_to_uint8(tiny):
    from fcnkit.runtime.model_file import ModelFile

    model = ModelFile.load(tiny).onnx
    *_, argmax, _, cast = model.graph.node
    cast.input[0] = argmax.output[0]
    assert "uint8" in tensorrt_10_violations(model)[0]


@pytest.mark.parametrize("name", ["fcn32s", "fcn8s"])
def test_learned_upsampling_starts_bilinear_and_fades_at_the_border(name):
    fixed, learned = (
        FCN(Architecture(model=name, upsample=kind), 3).upsample for kind in ("bilinear", "learned")
    )
    scores, half = torch.rand(1, 3, 4, 5) + 1, learned.stride[0] // 2
    difference = (fixed(scores) - learned(scores)).detach().numpy()
    assert np.abs(difference[..., half:-half, half:-half]).max() < 1e-5
    assert difference[..., 0, :].min() > 0.1


def test_vgg_skips_come_after_pooling():
    model = FCN(Architecture(backbone="vgg16"), 3)
    features = model.backbone(torch.zeros(1, 3, 64, 96))
    assert [tuple(each.shape[1:]) for each in features.values()] == [
        (256, 8, 12),
        (512, 4, 6),
        (512, 2, 3),
    ]
    assert [type(layer).__name__ for layer in model.score] == ["Conv2d", "ReLU", "Conv2d"]
    assert model.score[0].weight.shape == (4096, 512, 1, 1)


def test_mobilenet_takes_timms_and_torchvisions_weights_alike(tmp_path):
    timm, image = pytest.importorskip("timm"), torch.randn(1, 3, 64, 64)
    theirs = timm.create_model("mobilenetv3_large_100"), torchvision.models.mobilenet_v3_large()
    for classifier, features in zip(theirs, ("forward_features", "features"), strict=True):
        torch.save(enlivened(classifier).state_dict(), tmp_path / "w.pth")
        backbone = FCN(Architecture(backbone="mobilenetv3"), 2).backbone.eval()
        load_imagenet_weights(backbone, "mobilenetv3", tmp_path / "w.pth")
        expected = getattr(classifier, features)(image)
        assert (backbone(image)[32] - expected).abs().max() < 1e-4 * expected.abs().max()
