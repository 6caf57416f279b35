"""What is particular to the mnn engine. test_engines.py holds it to the contract."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

from fcnkit import InputError, ModelSpec, Segmenter, SetupError
from fcnkit.core.errors import CheckFailedError
from fcnkit.export import export
from fcnkit.workflows.tiny_model import noise
from tests.helpers import edited, fcnkit, negate_first_layer, skip_with_a_gpu, skip_without

pytestmark = pytest.mark.heavy
IMAGE = noise((64, 96), 0)


@pytest.fixture(autouse=True)
def _installed():
    skip_without("mnn")


def test_it_prints_and_leaves_nothing(tiny, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with Segmenter(tiny, "mnn") as segment:
        process = segment._engine._worker._process
    assert process.returncode is not None
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == []


def test_it_takes_fp32_that_passes_the_probes(tiny, tmp_path):
    with pytest.raises(InputError, match="only fp32"):
        Segmenter(tiny, "mnn", precision="fp16")
    with pytest.raises(CheckFailedError, match="fails its probes on MNN"):
        Segmenter(edited(tiny, tmp_path / "bad.onnx", negate_first_layer), "mnn")


def test_a_killed_worker_costs_one_frame(tiny):
    with Segmenter(tiny, "mnn") as segment:
        expected = segment(IMAGE).mask
        segment._engine._worker._process.kill()
        with pytest.raises(SetupError, match="MNN could not run"):
            segment(IMAGE)
        assert np.array_equal(segment(IMAGE).mask, expected)


def test_an_interrupted_frames_mask_goes_to_no_other(tiny, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with Segmenter(tiny, "mnn") as segment:
        expected = segment(IMAGE).mask
        with monkeypatch.context() as patch:
            patch.setattr(pickle, "load", interrupt)
            with pytest.raises(KeyboardInterrupt):
                segment(255 - IMAGE)
        assert np.array_equal(segment(IMAGE).mask, expected)


def test_auto_takes_it_only_for_plain_3x3_layers(tiny, tmp_path, monkeypatch):
    def export_of(stride):
        """Its middle layer does nearly all of the work."""
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 64, 1), nn.Conv2d(64, 64, 3, stride, 1), nn.Conv2d(64, 3, 1)]
        network = nn.Sequential(*layers, nn.Upsample(scale_factor=stride, mode="bilinear"))
        return export(network.eval(), ModelSpec([*"abc"]), tmp_path / f"{stride}.onnx").path

    skip_with_a_gpu()
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    verdict = fcnkit("verify", export_of(stride=1), "--json").json
    assert (verdict["engine"], verdict["passed"]) == ("mnn", True)
    assert Segmenter(export_of(stride=2)).engine != "mnn"
