"""Models, files and commands that several test files use."""

import contextlib
import io
import json
import os
import subprocess
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from PIL import Image
from torchvision.models.resnet import Bottleneck

from fcnkit import FcnkitError, ModelSpec, SetupError
from fcnkit.cli import main
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.sizes import Size
from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions
from fcnkit.models import FCN, Checkpoint
from fcnkit.models.backbones import BACKBONES
from fcnkit.models.hybrid import Hybrid
from fcnkit.models.weights import load_imagenet_weights
from fcnkit.runtime.engines.choose import engine_named
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.ort import open_session
from fcnkit.workflows.tiny_model import tiny_scores

CHECKOUT = Path(__file__).parent.parent
CLASSES = ("background", "road", "car", "tree", "crack")
GPU_ENGINES = [pytest.param(name, marks=pytest.mark.gpu) for name in ("trt", "cuda")]
heavy = partial(pytest.param, marks=pytest.mark.heavy)
CPU_ENGINES = ["cpu", "openvino", heavy("mnn")]


def real_data(name):
    folder = Path(os.environ.get("FCNKIT_TEST_DATA", CHECKOUT.parent / "shared/data")) / name
    if not folder.exists():
        pytest.skip(f"{folder} is absent; set FCNKIT_TEST_DATA")
    return folder


def training_split(folder, **options):
    return read_dataset(DataOptions(folder, **options), ["train"]).splits["train"]


def coloured_blobs(folder):
    """Data that a few steps can learn: each pixel's class is its brightest channel."""
    for part in ("images", "masks"):
        (folder / part).mkdir(parents=True)
    for index in range(16):
        coarse = np.random.default_rng(index).integers(0, 256, (3, 3, 3), np.uint8)
        image = Image.fromarray(coarse).resize((240, 180), Image.Resampling.BICUBIC)
        image.save(folder / f"images/{index}.png")
        Image.fromarray(np.argmax(image, 2).astype(np.uint8)).save(folder / f"masks/{index}.png")
    return [
        [np.array(Image.open(folder / part / f"{index}.png")) for part in ("images", "masks")]
        for index in range(16)
    ]


def skip_without(engine):
    try:
        engine_named(engine).require()
    except FcnkitError as error:
        pytest.skip(str(error))


def skip_with_a_gpu():
    if torch.cuda.is_available():
        pytest.skip("this tests a machine with no GPU")


def lively_checkpoint(architecture, seed=0):
    torch.manual_seed(seed)
    if architecture.backbone == "dinov2":
        return Checkpoint(lively_hybrid(architecture), ModelSpec(CLASSES))
    model = FCN(architecture, len(CLASSES))
    for skip in model.skips:
        skip.reset_parameters()
    enlivened(model)
    if architecture.backbone not in ("resnet18", "vgg16"):
        model.backbone = imagenet_backbone(architecture.backbone)
    return Checkpoint(model, ModelSpec(CLASSES))


def lively_hybrid(architecture):
    model = Hybrid(architecture, len(CLASSES))
    try:
        model.load_pretrained(None, as_student=False)
    except SetupError as error:
        pytest.skip(str(error))
    return without_zero_layers(model).eval()


def without_zero_layers(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d) and not layer.weight.any():
            layer.reset_parameters()
    return model


def imagenet_backbone(name):
    """With random weights, a deep network magnifies rounding as no trained one does."""
    backbone = BACKBONES[name].build()
    try:
        load_imagenet_weights(backbone, name, None)
    except SetupError as error:
        pytest.skip(str(error))
    return backbone.eval()


@torch.no_grad()
def enlivened(model):
    """Untrained, but with no weight left at a value that would hide a fault: 0, 1 or symmetric."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d) and layer.affine:
            layer.momentum = None
            layer.weight.uniform_(0.5, 1)
            layer.bias.normal_(0, 0.1)
        elif isinstance(layer, torch.nn.ConvTranspose2d):
            layer.weight += 0.03 * torch.randn_like(layer.weight)
    for block in model.modules():
        if isinstance(block, Bottleneck):  # as in a trained one; 33 full ones magnify rounding
            block.bn3.weight *= 0.2
    model.train()(torch.nn.functional.interpolate(torch.randn(4, 3, 8, 8), (64, 64)))
    return model.eval()


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def fcnkit(*arguments, status=0):
    """Run a command in this process, and check its exit status unless that is None."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main([str(argument) for argument in arguments])
    outcome = Outcome(stop.value.code, out.getvalue(), err.getvalue())
    assert status in (None, outcome.status), outcome
    return outcome


def edited(source, target, edit=None, **spec_changes):
    """Save a copy of a model file with its graph or its spec changed."""
    model = ModelFile.load(source)
    if edit:
        edit(model.onnx.graph)
    replace(model, spec=replace(model.spec, **spec_changes)).save(target)
    return target


def change_constant(graph, name, change):
    tensor = next(each for each in graph.initializer if each.name == name)
    value = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(value.copy()), value.dtype), name))


def negate_first_layer(graph):
    change_constant(graph, nodes(graph, "Conv")[0].input[1], np.negative)


def nodes(graph, op_type):
    return [node for node in graph.node if node.op_type == op_type]


def run(*command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_video(path, pictures, milliseconds, rotation=0, mirrored=False, **options):
    import av

    with av.open(f"file:{path}", "w", options=options) as video:
        stream = video.add_stream("libx264", 25, {"crf": "5"})
        codec = stream.codec_context
        (codec.height, codec.width), codec.pix_fmt = pictures[0].shape[:2], "yuv444p"
        stream.time_base = codec.time_base = Fraction(1, 1000)
        stream.set_display_rotation(rotation, hflip=mirrored)
        for picture, time in zip(pictures, milliseconds, strict=True):
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            video.mux(stream.encode(frame))
        for packet in stream.encode(None):
            packet.duration = 40
            video.mux(packet)
    return path


def on_onnx_runtime(graph):
    """A graph as a call from its inputs to its outputs."""
    session = open_session(graph.SerializeToString(), "a graph")
    names = [each.name for each in graph.graph.input]
    return lambda *tensors: session.run(None, dict(zip(names, tensors, strict=True)))


def resized_agreement(mask, image, run_size):
    """With the tiny model's own scores for the image at that size, brought back to the image's."""
    scores = tiny_scores(resize_image(image, run_size)[None], Size(*mask.shape))
    return np.mean(mask == scores[0].argmax(axis=0))
