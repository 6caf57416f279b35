"""Which engine `auto` takes on a CPU, and what a tuned file asks for."""

import sys

import pytest
from PIL import Image

from fcnkit import ModelError, Segmenter, SetupError
from fcnkit.export import export
from fcnkit.runtime.engines.cpu.openvino import library
from fcnkit.workflows.tiny_model import noise
from tests.helpers import edited, fcnkit, negate_first_layer, skip_with_a_gpu, skip_without


@pytest.fixture(autouse=True)
def _an_x86_with_both_engines(monkeypatch):
    skip_with_a_gpu()
    skip_without("openvino")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")


@pytest.fixture
def tuned(tiny, tmp_path):
    return lambda engine, precision=None: edited(
        tiny, tmp_path / f"{engine}-{precision}.onnx", engine=engine, run_precision=precision
    )


def taken(*arguments, **options):
    with Segmenter(*arguments, **options) as segment:
        return segment.engine, segment.spec.precision


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_openvino_comes_first_on_x86_alone(tiny, monkeypatch):
    assert taken(tiny) == ("openvino", "fp32")
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert taken(tiny) == ("cpu", "fp32")


def test_without_the_extra(tiny, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.setattr(library, "openvino", library.openvino.__wrapped__)
    assert taken(tiny) == ("cpu", "fp32")
    assert warnings(caplog) == []
    for options in ({"engine": "openvino"}, {"precision": "bf16"}):
        with pytest.raises(SetupError, match=r"pip install.*\[openvino\]"):
            Segmenter(tiny, **options)


def test_the_extra_takes_no_model_away(tiny, tmp_path, caplog):
    assert taken(edited(tiny, tmp_path / "edited.onnx", negate_first_layer)) == ("cpu", "fp32")
    (warning,) = warnings(caplog)
    assert "fails its probes on OpenVINO" in warning


def test_a_damaged_layer_is_one_error(tiny, tmp_path):
    def drop_the_weights(graph):
        del next(node for node in graph.node if node.op_type == "Conv").input[1:]

    with pytest.raises(ModelError, match=r"damaged\.onnx"):
        Segmenter(edited(tiny, tmp_path / "damaged.onnx", drop_the_weights))


def test_a_few_images_take_the_engine_that_starts_soonest(tiny, tuned, tmp_path, monkeypatch):
    def engine_for(model, count):
        images = [tmp_path / f"{seed}.png" for seed in range(count)]
        for image in images:
            Image.fromarray(noise((32, 32), 0)).save(image)
        return fcnkit("predict", model, *images, "-o", tmp_path / "out", "--json").json["engine"]

    monkeypatch.setattr("fcnkit.workflows.predict.run.FEW_IMAGES", 2)
    assert [engine_for(tiny, count) for count in (2, 3)] == ["cpu", "openvino"]
    assert engine_for(tuned("openvino"), 1) == "openvino"


def test_a_tuned_file_runs_as_tuned_unless_the_caller_chooses(tuned, caplog):
    model = tuned("cpu", "fp16")
    assert taken(model) == taken(model, "cpu") == ("cpu", "fp16")
    assert taken(model, "openvino") == taken(model, precision="fp32") == ("openvino", "fp32")
    assert taken(tuned("cpu")) == ("cpu", "fp32")
    assert warnings(caplog) == []


@pytest.mark.parametrize("sizing", [{}, {"max_side": 64}])
def test_a_tuned_choice_is_exported_only_with_its_precision(tuned, sizing):
    model = tuned("openvino", "bf16")
    same, half = (export(model, precision=each, **sizing).spec for each in ("fp32", "fp16"))
    assert (same.engine, same.run_precision) == ("openvino", "bf16")
    assert (half.engine, half.run_precision) == (None, None)


@pytest.mark.parametrize(
    ("engine", "precision", "cause"),
    [
        ("trt", "fp16", "the trt engine cannot run"),
        ("openvino", "bf16", "does not have"),
        ("of a later release", None, "must be one of"),
        ("openvino", "fp4", "must be one of"),
    ],
)
def test_what_this_machine_lacks_costs_one_warning(
    tuned, engine, precision, cause, caplog, monkeypatch
):
    monkeypatch.setattr(library, "has_bf16", lambda: False)
    assert taken(tuned(engine, precision)) == ("openvino", "fp32")
    (warning,) = warnings(caplog)
    assert f"was tuned for {engine}" in warning
    assert cause in warning
