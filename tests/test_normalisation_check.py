"""`export --check-on`."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fcnkit.workflows.tiny_model import noise
from tests.helpers import fcnkit
from tests.test_import import caffe, imagenet, made, save_onnx
from tests.their_networks import Small

pytestmark = pytest.mark.filterwarnings("ignore")


def labelled_by(prepare, relabel=lambda labels: labels):
    """A graph, and data whose masks are its own answers when it is fed by `prepare`."""
    network = made(Small)
    save_onnx(network, "theirs.onnx")
    for part in ("images", "masks"):
        Path("data", part).mkdir(parents=True)
    for index in range(12):
        image = Image.fromarray(noise((5, 5), index)).resize((64, 64), Image.Resampling.BICUBIC)
        image.save(f"data/images/{index}.png")
        scores = network(prepare(torch.tensor(np.array(image))).permute(2, 0, 1)[None])
        labels = relabel(scores[0].argmax(0).byte().numpy())
        Image.fromarray(labels).save(f"data/masks/{index}.png")


@pytest.mark.parametrize(
    ("prepare", "advice"),
    [
        (lambda pixels: pixels / 255, "--mean 0 --std 1 --rgb"),
        (lambda pixels: imagenet(pixels.flip(-1)), "--mean 0.485,0.456,0.406 .* --bgr"),
        (caffe, "--mean 0.407871,.* --bgr"),
    ],
)
def test_a_wrong_one_is_refused_and_the_advice_works(prepare, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labelled_by(prepare)
    command = ["export", "theirs.onnx", "-o", "ours.onnx", "--check-on", "data"]
    error = fcnkit(*command, "--mean", "imagenet", status=1).err
    options = error.partition("export it with ")[2].strip()
    assert re.fullmatch(advice, options)
    assert not Path("ours.onnx").exists()
    assert "mIoU is 100.0%, and none of" in fcnkit(*command, *options.split()).out


def test_classes_in_another_order_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labelled_by(imagenet, lambda labels: (labels + 1) % 3)
    fcnkit("export", "theirs.onnx", "--mean", "imagenet", "--check-on", "data", status=1)
    assert not Path("theirs.fcnkit.onnx").exists()
