"""The size at which an image runs, and what it is padded with."""

import numpy as np
import pytest
import torch
from PIL import Image

from fcnkit import InputError, ModelSpec, Segmenter
from fcnkit.core.sizes import Size
from fcnkit.data.shapes import draw_shapes
from fcnkit.export import export
from fcnkit.models import Checkpoint
from fcnkit.runtime.model_file import ModelFile
from fcnkit.train.crops import Crops, Visit
from fcnkit.train.examples import TrainingSet
from fcnkit.train.recipe import Recipe
from fcnkit.workflows.tiny_model import noise
from tests.helpers import edited, fcnkit, resized_agreement, training_split

RELEASED = {"trained_side": 64}  # as the first release stored it
PLAIN = {"trained_side": 80, "source_sides": (64, 80)}
SHRUNK = {"trained_side": 32, "max_side": 32, "source_sides": (64, 80)}
TILES, REFUSED = {"tile": 1408}, None


@pytest.mark.parametrize(
    ("spec", "options", "side", "run_side"),
    [
        (RELEASED, {}, 128, 128),
        (RELEASED, {}, 130, REFUSED),
        (RELEASED, {"max_side": 96}, 256, 96),
        (RELEASED, TILES, 256, 256),
        (RELEASED | {"max_side": 64}, {}, 512, 64),  # from train
        (RELEASED | {"max_side": 64}, TILES, 512, 64),
        (RELEASED | {"max_side": 48}, {}, 128, 48),  # from tune
        (RELEASED | {"max_side": 48}, {}, 512, REFUSED),
        (RELEASED | {"max_side": 48}, TILES, 512, 512),
        (RELEASED | {"scale": "frame"}, {}, 512, 64),
        ({}, {}, 512, 512),  # imported
        ({"max_side": 64}, {}, 512, 64),
        (PLAIN, {}, 160, 160),
        (SHRUNK, {}, 160, 32),
        (SHRUNK, {}, 162, REFUSED),
        (SHRUNK, TILES, 256, 128),
        (PLAIN | {"scale": "frame"}, {}, 512, 64),
        (PLAIN | {"scale": "frame"}, {}, 40, 64),
        (PLAIN | {"scale": "frame"}, {"max_side": 48}, 512, 48),
        (PLAIN | {"scale": "frame"}, TILES, 512, 64),
        (SHRUNK | {"scale": "frame"}, {"max_side": 96}, 48, 32),
        (SHRUNK | {"scale": "pixel"}, {"max_side": 512}, 512, 256),
        (SHRUNK | {"scale": "frame"}, {}, 512, 32),
        (PLAIN | {"scale": "pixel"}, {}, 512, 512),
        (SHRUNK | {"scale": "pixel"}, {}, 512, 256),
        (SHRUNK | {"scale": "pixel"}, {}, 40, 20),
        (SHRUNK | {"scale": "pixel"}, {"max_side": 96}, 512, 96),
    ],
)
def test_the_size_that_an_image_runs_at(tiny, tmp_path, spec, options, side, run_side):
    segment = Segmenter(edited(tiny, tmp_path / "m.onnx", **spec), "cpu", **options)
    image = noise((side // 2, side), 0)
    if run_side is REFUSED:
        with pytest.raises(InputError, match=r"--max-side.*--scale frame.*--tile.*--scale pixel"):
            segment(image)
        return
    assert resized_agreement(segment(image).mask, image, Size(run_side // 2, run_side)) > 0.999


def test_scale_pixel_tiles_a_network_that_has_no_margin(tiny, tmp_path):
    fitters = (
        Segmenter(edited(tiny, tmp_path / f"{scale}.onnx", margin=None, scale=scale), "cpu")._fitter
        for scale in (None, "pixel")
    )
    assert [each.is_tiled(Size(3000, 3000)) for each in fitters] == [False, True]


@pytest.mark.parametrize(
    ("spec", "remedy"),
    [
        ({"scale": "frame"}, "--max-side"),
        (RELEASED | {"max_side": 64, "scale": "pixel"}, "train it again"),
        (PLAIN | {"fixed_size": (64, 64), "scale": "frame"}, "drop --scale"),
        ({"scale": "metre"}, "frame, pixel"),
    ],
)
def test_a_scale_that_cannot_be_kept_is_refused(spec, remedy):
    with pytest.raises(InputError, match=remedy):
        ModelSpec(["a", "b"], **spec)


def test_only_a_spec_that_the_first_release_would_misread_has_format_2():
    specs = (ModelSpec(["a", "b"], **PLAIN, scale=scale) for scale in (None, "frame", "pixel"))
    assert [spec.to_dict()["format"] for spec in specs] == [1, 2, 2]
    assert ModelSpec(["a", "b"], tile=704, margin=32).to_dict()["format"] == 2


def test_train_stores_the_scale_or_says_once_that_it_is_open(shapes, tmp_path):
    quick = ["--backbone", "resnet18", "--no-pretrained", "--epochs", 1, "--crop", "64x64"]
    for options, mentions in (([], 1), (["--scale", "frame", "--max-side", 64], 0)):
        done = fcnkit("train", shapes, "-o", tmp_path / "m.pt", *quick, *options, status=None)
        assert done.err.count("--scale frame") == mentions
    spec = Checkpoint.load(tmp_path / "m.pt").spec
    assert (spec.scale, spec.source_sides, spec.trained_side) == ("frame", (90, 90), 64)


def test_export_stores_the_scale_and_eval_takes_a_size(tmp_path, tiny):
    draw_shapes(tmp_path, {"train": 2, "val": 2}, Size(200, 300))
    names = training_split(tmp_path).spec.classes
    model = edited(tiny, tmp_path / "m.onnx", classes=names, **RELEASED)
    assert "--scale frame" in fcnkit("eval", model, tmp_path, status=2).err
    scores = [
        fcnkit("eval", model, tmp_path, *options, "--json").json["miou"]
        for options in (["--max-side", 64], ["--tile", 1408])
    ]
    assert scores[0] != scores[1]

    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3, padding=1))
    done = export(network, ModelSpec(["a", "b"], **PLAIN), tmp_path / "f.onnx", scale="frame")
    assert ModelFile.load(done).spec.scale == "frame"


@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_running_pads_with_the_colour_around_a_training_crop(tiny, tmp_path, shapes, channels):
    split = training_split(shapes)
    spec = ModelSpec(split.spec.classes, mean=(0.1, 0.4, 0.9), channels=channels)
    crops = Crops(TrainingSet(split), spec, Recipe(crop=Size(160, 160), augment=False))
    batch = crops[Visit(0, 0)]
    colour = batch.crops[batch.labels == 255].mode(dim=0).values.numpy()
    assert colour.tolist() == [26, 102, 230][:: -1 if channels == "bgr" else 1]

    segment = Segmenter(edited(tiny, tmp_path / "m.onnx", mean=spec.mean, channels=channels), "cpu")
    image, padded = noise((41, 73), 0), np.tile(colour, (64, 96, 1))
    padded[:41, :73] = image
    assert np.array_equal(segment(Image.fromarray(image)).mask, segment(padded).mask[:41, :73])
