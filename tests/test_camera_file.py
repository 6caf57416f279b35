"""`export --input-size` and `--max-side`: other runtimes give Segmenter's masks from one file."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from checks.simulated_gpu.network import SimulatedEngine
from fcnkit import CheckFailedError, ModelError, ModelSpec, Segmenter
from fcnkit.core.images.arrays import resize_and_pad, resize_image
from fcnkit.core.images.files import read_image
from fcnkit.core.images.resize import PILLOW_FILTERS
from fcnkit.core.sizes import Size
from fcnkit.core.spec import RESAMPLING_FILTERS
from fcnkit.data.labels.class_file import read_class_file
from fcnkit.data.shapes import draw_shapes
from fcnkit.export import camera, export
from fcnkit.runtime.engines.cpu.openvino.library import openvino
from fcnkit.runtime.engines.gpu.device import Gpu
from fcnkit.runtime.graph.edit import IMAGE, Writer, assemble, empty_model, sides, tensor_info
from fcnkit.runtime.graph.resizing import write_resize_and_pad
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.tiny_model import noise
from tests.helpers import (
    CHECKOUT,
    CLASSES,
    change_constant,
    edited,
    fcnkit,
    on_onnx_runtime,
    skip_without,
)
from tests.test_models import tensorrt_10_violations

SIZE = Size(270, 481)
FRAME = resize_image(noise((20, 36), 0), SIZE)
SIZES = st.builds(Size, st.integers(1, 100), st.integers(1, 100))
TRAINED = {"trained_side": 130, "source_sides": (120, 130)}
# Each source, the changes to its spec, and the options of its export.
FORMS = {
    "shrunk": ("tiny", TRAINED, {}),
    "as it is": ("tiny", {}, {}),
    "enlarged": ("tiny", {"source_sides": (600, 600), "scale": "frame"}, {}),
    "tiled": ("tiny", {"tile": 160, "margin": 32}, {}),
    "shrunk and tiled": ("tiny", {"tile": 160, "margin": 32}, {"max_side": 400}),
    "fp16": ("tiny", {}, {"max_side": 120, "precision": "fp16"}),
    "Pillow's filter": ("tiny", {"resample": "bicubic"}, {"max_side": 120}),
    "fixed size": ("tiny", {"fixed_size": (64, 96), "resample": "linear"}, {}),
    "learned head": ("learned-1.onnx", {}, {"max_side": 120}),
    "tuned INT8": (
        "int8-1.onnx",
        TRAINED | {"max_side": 96, "engine": "cpu"},
        {},
    ),
}


@pytest.fixture(scope="module", params=FORMS)
def form(request, tiny, tmp_path_factory):
    name, spec, options = FORMS[request.param]
    source = tiny if name == "tiny" else CHECKOUT / "tests/formats" / name
    source = edited(source, tmp_path_factory.mktemp("camera") / "model.onnx", **spec)
    return export(source, input_size=SIZE, **options).path


def expect_segmenters_mask(mask, path, engine="cpu"):
    expected = Segmenter(path, engine)(FRAME).mask
    assert (mask.shape, mask.dtype) == ((1, *SIZE), np.uint8)
    assert np.mean(mask == expected) >= 0.995 > np.mean(np.roll(mask, 3) == expected)


def test_plain_onnx_runtime(form):
    graph = onnx.load(form)
    onnx.checker.check_model(graph, full_check=True)
    assert [*map(sides, [*graph.graph.input, *graph.graph.output])] == [[1, *SIZE, 3], [1, *SIZE]]
    expect_segmenters_mask(on_onnx_runtime(graph)(FRAME[None])[0], form)


def test_plain_openvino(form):
    skip_without("openvino")
    model = openvino().Core().compile_model(form, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    expect_segmenters_mask(model(FRAME[None])[0], form, "openvino")


def test_tensorrt_builds_it(form):
    if ModelFile.load(form).spec.target == "cpu":
        pytest.skip("this form of INT8 is not for TensorRT")
    expect_tensorrt_to_build(form)


def expect_tensorrt_to_build(path):
    assert tensorrt_10_violations(onnx.load(path)) == []
    trt = pytest.importorskip("tensorrt_rtx")
    logger = trt.Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(path.read_bytes())
    assert builder.build_serialized_network(network, builder.create_builder_config())


def test_our_engines_get_the_network_back_with_its_head(form):
    found, source = ModelFile.load(form), ModelFile.load(form.with_name("model.onnx"))
    assert found.head
    assert found.spec.precision == "fp16" or found.onnx.graph.node == source.onnx.graph.node
    assert fcnkit("verify", form, "--engine", "cpu", "--json").json["passed"]
    assert fcnkit("inspect", form, "--json").json["input"]["shape"] == [1, *SIZE, 3]


def test_a_gpu_engine_gives_the_same_mask(form, simulated_cuda):
    model = ModelFile.load(form)
    if model.spec.target == "cpu":
        pytest.skip("this form of INT8 is not for a GPU")
    expect_segmenters_mask(Segmenter(SimulatedEngine(model, Gpu(0)))(FRAME).mask[None], form)


@given(SIZES, SIZES, st.sampled_from([None, *RESAMPLING_FILTERS]))
@settings(max_examples=30)
def test_the_graph_resizes_as_the_host_does(old, new, resample):
    spec, writer = ModelSpec(CLASSES, fixed_size=new, resample=resample), Writer("front")
    output = write_resize_and_pad(writer, IMAGE, old, spec)
    graph = assemble(
        empty_model(),
        writer.nodes,
        writer.constants,
        inputs=[tensor_info(IMAGE, onnx.TensorProto.UINT8, [1, *old, 3])],
        outputs=[tensor_info(output, onnx.TensorProto.FLOAT, None)],
    )
    image = noise(old, 0)
    error = on_onnx_runtime(graph)(image[None])[0] - resize_and_pad(image, new, spec, bgr=False)
    assert np.abs(error).max() <= (1 if resample in PILLOW_FILTERS else 0)


def test_from_a_module_whose_head_is_not_known(tmp_path):
    torch.manual_seed(0)
    module = torch.nn.Conv2d(3, len(CLASSES), 5, padding=2)
    done = export(module, ModelSpec(CLASSES), tmp_path / "m.onnx", input_size=SIZE, max_side=120)
    expect_segmenters_mask(on_onnx_runtime(onnx.load(done.path))(FRAME[None])[0], done.path)


@pytest.mark.parametrize("target", ["cpu", "trt"])
def test_quantised_as_it_is_exported(target, tmp_path):
    source = edited(CHECKOUT / "tests/formats/pruned-1.onnx", tmp_path / "m.onnx")
    draw_shapes(tmp_path / "data", {"train": 8}, Size(64, 96))
    photos = tmp_path / "data/JPEGImages"
    options = {"precision": "int8", "target": target, "calibrate": photos, "max_side": 96}
    path = export(source, input_size=SIZE, **options).path
    frame = resize_image(read_image(min(photos.iterdir())), SIZE)
    (mask,) = on_onnx_runtime(onnx.load(path))(frame[None])
    assert np.mean(mask == Segmenter(path, "cpu")(frame).mask) >= 0.995
    assert len(np.unique(mask)) > 1
    if target == "trt":
        expect_tensorrt_to_build(path)


@pytest.mark.heavy
def test_from_a_checkpoint(checkpoint, tmp_path):
    path = tmp_path / "m.onnx"
    shown = fcnkit("export", checkpoint, "--input-size", SIZE, "--max-side", 120, "-o", path).out
    assert "runs at 67x120" in shown
    expect_segmenters_mask(on_onnx_runtime(onnx.load(path))(FRAME[None])[0], path)
    assert fcnkit("verify", path, "--engine", "cpu", "--reference", checkpoint).status == 0


@pytest.mark.parametrize(
    ("options", "scale", "runs_at"),
    [
        (["--input-size", "100x200"], "frame", "60x120"),
        (["--input-size", "100x130"], None, "100x130"),
        (["--input-size", "100x200", "--scale", "pixel"], "pixel", "100x200"),
        (["--input-size", "100x400", "--max-side", 200], None, "50x200"),
    ],
)
def test_a_longer_frame_is_taken_as_the_same_view(tiny, tmp_path, options, scale, runs_at):
    shown = fcnkit("export", edited(tiny, tmp_path / "m.onnx", **TRAINED), *options).out
    path = tmp_path / f"m.{options[1]}.onnx"
    assert shown.count("taken as --scale frame") == (scale == "frame")
    assert f"runs at {runs_at};" in shown
    assert ModelFile.load(path).spec.scale == scale


def test_bench_times_a_model_as_it_runs(tiny, tmp_path):
    source = edited(tiny, tmp_path / "m.onnx", engine="cpu", **TRAINED)

    def timed(*arguments):
        rows = fcnkit("bench", *arguments, "--seconds", 0, "--json").json["results"]
        return [(row["engine"], row["size"], row["run_size"]) for row in rows]

    assert timed(export(source, input_size="100x200").path) == [("cpu", "100x200", "60x120")]
    assert timed(source, "--size", "40x400") == [("cpu", "40x400", "40x400")]
    assert timed(source, "--max-side", 48, "--batch", 2) == [("cpu", "320x480", "32x48")]


def test_a_stored_max_side_is_the_one_given_at_run_time(tiny, tmp_path):
    source = edited(tiny, tmp_path / "m.onnx", **TRAINED)
    stored = Segmenter(export(source, max_side=100), "cpu")
    assert np.array_equal(stored(FRAME).mask, Segmenter(source, "cpu", max_side=100)(FRAME).mask)


def test_a_max_side_that_is_stored_as_a_ratio_is_announced(tiny, tmp_path):
    source = edited(tiny, tmp_path / "m.onnx", scale="pixel", **TRAINED)
    assert "runs at 50% of its size" in fcnkit("export", source, "--max-side", 60).out


def test_the_class_list(tiny, tmp_path):
    names = ("sky", "road 2", "rüstung", "a\nb")
    colours = [(0, 0, 0), (1, 2, 3), (9, 9, 9), (7, 0, 0)]
    export(edited(tiny, tmp_path / "m.onnx", classes=names, palette=colours), input_size="64x64")
    path = tmp_path / "m.64x64.classes.txt"
    assert path.read_bytes().decode() == "0 0 0 sky\n1 2 3 road 2\n9 9 9 rüstung\n7 0 0 a b\n"
    assert read_class_file(path).names == (*names[:3], "a b")


@pytest.mark.parametrize("part", ["constant", "spec", "record"])
def test_a_changed_file_is_refused(tiny, tmp_path, part):
    """Segmenter does not run the ends, so it would hide the change."""
    path = export(tiny, output=tmp_path / "m.onnx", input_size=SIZE, max_side=120).path
    graph = onnx.load(path)
    records = {entry.key: entry for entry in graph.metadata_props}
    if part == "constant":
        change_constant(graph.graph, "camera/constant1", np.flip)
    elif part == "spec":
        records["fcnkit"].value = records["fcnkit"].value.replace('side": 120', 'side": 121')
    else:
        records["fcnkit.camera"].value = "[]"
    onnx.save(graph, path)
    with pytest.raises(ModelError, match="has been changed"):
        Segmenter(path)


def test_ends_that_disagree_with_segmenter_are_not_written(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("fcnkit.runtime.graph.resizing._ROUNDING", 40)
    with pytest.raises(CheckFailedError, match="agrees with Segmenter on"):
        export(tiny, output=tmp_path / "m.onnx", input_size=SIZE, max_side=120)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("spec", "options", "cause"),
    [
        ({}, ["--input-size", "big"], "HEIGHTxWIDTH"),
        ({}, ["--input-size", "64x64", "--raw"], "only a mask"),
        ({}, ["--input-size", "4000x4000"], f"{camera.MAX_RUN_PIXELS:,} pixels at most"),
        ({}, ["--max-side", 8], "32 or more"),
        ({"fixed_size": (64, 96)}, ["--max-side", 64], "only at 64x96"),
        (
            {"tile": 160, "margin": 32, "fixed_batch": True},
            ["--input-size", SIZE],
            "only one image",
        ),
    ],
)
def test_refusals(tiny, tmp_path, spec, options, cause):
    source = edited(tiny, tmp_path / "m.onnx", **spec)
    assert cause in fcnkit("export", source, *options, status=2).err
    assert list(tmp_path.iterdir()) == [source]
