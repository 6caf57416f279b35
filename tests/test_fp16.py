from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from onnx import TensorProto

from fcnkit import InputError, Segmenter
from fcnkit.core.images.files import find_images, read_image
from fcnkit.measure.verification import compare
from fcnkit.models import Checkpoint
from fcnkit.models.reference import numpy_scores
from fcnkit.runtime.engines.cpu.engine import CpuEngine
from fcnkit.runtime.fp16 import convert, ranges
from fcnkit.runtime.fp16.convert import at_precision, rounded_like_a_gpu
from fcnkit.runtime.model_file import ModelFile
from tests.helpers import change_constant, fcnkit, nodes, real_data


def convolution_types(model):
    types = {each.name: each.data_type for each in model.onnx.graph.initializer}
    return [types[conv.input[1]] for conv in nodes(model.onnx.graph, "Conv")]


def rescaled(path, factor):
    """The same function, with the tensor between two convolutions `factor` times as large."""
    model = ModelFile.load(path)
    first, second = nodes(model.onnx.graph, "Conv")[1:3]
    for name in first.input[1:]:
        change_constant(model.onnx.graph, name, lambda value: value * factor)
    change_constant(model.onnx.graph, second.input[1], lambda weight: weight / factor)
    return model


def faults_on_a_gpu(model):
    return CpuEngine(rounded_like_a_gpu(model), as_written=True).probe(model.probes).faults


def test_export_writes_half_precision(checkpoint, exported):
    fcnkit("export", checkpoint, "--precision", "fp16")
    path = checkpoint.with_name("fcn8s.fp16.onnx")
    model = ModelFile.load(path)
    assert set(convolution_types(model)) == {TensorProto.FLOAT16}
    assert model.head.dtype is np.float16
    assert path.stat().st_size < 0.55 * exported.stat().st_size
    assert fcnkit("verify", path, "--json").json["precision"] == "fp16"
    with pytest.raises(InputError, match="cannot become fp32"):
        Segmenter(path, "cpu", precision="fp32")


@pytest.mark.parametrize("factor", [1e5, 1e-7])
def test_what_half_precision_cannot_hold_stays_in_fp32(exported, factor, monkeypatch):
    model = rescaled(exported, factor)  # which also makes the stored ranges stale
    guarded = at_precision(model, "fp16")
    kept = [n for n, kind in enumerate(convolution_types(guarded)) if kind == TensorProto.FLOAT]
    assert kept == [1, 2]
    assert faults_on_a_gpu(guarded) == []

    monkeypatch.setattr(convert, "LARGEST", np.inf)
    monkeypatch.setattr(convert, "SMALLEST", 0)
    with np.errstate(over="ignore"):
        assert faults_on_a_gpu(at_precision(model, "fp16")), "the control must fail"


def test_the_rounding_is_not_optimised_away(exported_raw):
    model = ModelFile.load(exported_raw)
    rounded = rounded_like_a_gpu(at_precision(model, "fp16"))
    scores = CpuEngine(rounded).scores(model.probes.images)
    assert np.array_equal(scores, scores.astype(np.float16))


def test_stored_ranges_need_no_onnx_runtime(exported, monkeypatch):
    model = ModelFile.load(exported)
    measured = at_precision(
        replace(model, records={"fcnkit.probes": model.records["fcnkit.probes"]}), "fp16"
    )
    monkeypatch.delattr(ranges, "open_session")
    assert at_precision(model, "fp16").onnx == measured.onnx


def test_real_photos_agree_when_rounded_like_a_gpu(demo_checkpoint):
    trained = Checkpoint.load(demo_checkpoint)
    rounded = rounded_like_a_gpu(
        at_precision(ModelFile.load(demo_checkpoint.with_suffix(".onnx")), "fp16")
    )
    photos = (read_image(path)[None] for path in find_images(real_data("voc-unlabelled"))[:4])
    (parity,) = compare(
        [CpuEngine(rounded)], partial(numpy_scores, trained.model, trained.spec), photos
    )
    assert parity.faults == []
    assert parity.pixel_agreement > 0.998
