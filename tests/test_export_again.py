"""One of fcnkit's own `.onnx` files as the source."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.functional import interpolate

from fcnkit import ModelSpec, Segmenter
from fcnkit.core.images.arrays import resize_image
from fcnkit.core.sizes import Size
from fcnkit.export import ImportOptions, export
from fcnkit.importers.module import ModuleSource
from fcnkit.importers.source import open_source
from fcnkit.runtime.model_file import ModelFile
from tests.helpers import change_constant, edited, fcnkit, nodes
from tests.test_import import made, picture
from tests.their_networks import Small

BGR = {"mean": (0.3, 0.4, 0.6), "std": (0.2, 0.3, 0.4), "channels": "bgr"}


def learned():
    return nn.Sequential(Small().layers, nn.ConvTranspose2d(3, 3, 8, 4, 2))


def nearest():
    return nn.Sequential(nn.ReLU(), Small().layers, nn.Upsample(scale_factor=4))


@pytest.mark.parametrize(
    ("build", "settings", "raw"),
    [(learned, BGR, False), (nearest, BGR | {"fixed_size": (52, 72)}, False), (Small, BGR, True)],
)
def test_it_has_the_scores_of_the_original(build, settings, raw, tmp_path):
    network, spec = made(build), ModelSpec(["a", "b", "c"], **settings)
    first = export(network, spec, tmp_path / "m.onnx", raw=raw)
    source, images = open_source(first.path, ImportOptions()), picture((52, 72))[None]
    expected = ModuleSource.from_module(network, spec).scores(images)
    assert np.allclose(source.scores(images), expected, atol=1e-4)
    again = ModelFile.load(export(first.path).path)
    assert again.head.stride == (1 if build is nearest else 4)
    assert again.spec.weights_sha256 == first.spec.weights_sha256
    assert np.mean(Segmenter(again.name, "cpu")(images[0]).mask == expected[0].argmax(0)) > 0.999


def test_a_model_of_one_size_has_its_scores_enlarged_and_not_its_mask(tmp_path):
    spec, image = ModelSpec(["a", "b", "c"], fixed_size=(32, 64)), picture((100, 150))
    model = export(made(nearest), spec, tmp_path / "m.onnx")
    scores = open_source(model.path, ImportOptions()).scores(
        resize_image(image, Size(32, 64))[None]
    )
    expected = interpolate(torch.tensor(scores), (100, 150), mode="bilinear")[0].argmax(0).numpy()
    camera = onnxruntime.InferenceSession(export(model.path, input_size=(100, 150)).path)
    for mask in Segmenter(model, "cpu")(image).mask, camera.run(None, {"image": image[None]})[0]:
        assert np.mean(mask == expected) > 0.999


def test_int8_needs_no_checkpoint_and_a_changed_file_is_refused(shapes, tmp_path):
    model = export(made(Small), ModelSpec(["a", "b", "c"]), tmp_path / "m.onnx").path
    fcnkit("export", model, "--precision", "int8", "--calibrate", shapes)
    small = tmp_path / "m.int8-cpu.onnx"
    fcnkit("verify", small, "--reference", model, "--images", shapes)
    assert "already int8" in fcnkit("export", small, status=2).err
    assert "drop --mean" in fcnkit("export", model, "--mean", "imagenet", status=2).err
    weight = nodes(ModelFile.load(model).onnx.graph, "Conv")[-1].input[1]
    flip = partial(change_constant, name=weight, change=np.negative)
    assert "was changed" in fcnkit("export", edited(model, tmp_path / "e.onnx", flip), status=2).err
