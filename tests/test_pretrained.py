"""Folders that transformers and smp saved, from the command line."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks.their_models import (
    SMP,
    TRANSFORMERS,
    TheirPipeline,
    logits,
    prepared,
    train_and_save,
    untrained,
)
from fcnkit import Segmenter
from fcnkit.core.sizes import Size
from fcnkit.export import ImportOptions
from fcnkit.importers.source import open_source
from tests.helpers import coloured_blobs, fcnkit
from tests.saved_models import CLASSES, SIDE, TINY, change_json, save_untrained
from tests.test_import import picture

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for name in ("Segformer", "Unet"):
        save_untrained(name, folder / name)
    return folder


@pytest.fixture
def _saved(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def opened(folder, **options):
    return open_source(Path(folder), ImportOptions(**options))


def trained_and_exported(name, side):
    samples = coloured_blobs(Path("data"))
    train_and_save(*untrained(name, CLASSES, side, **TINY[name]), samples, Path(name), steps=30)
    assert f"stretched to {Size(side, side).spelled_out()}" in fcnkit("export", name).out
    theirs, segment = TheirPipeline(Path(name)), Segmenter(f"{name}.onnx", "cpu")
    expected = np.array([theirs(image) for image, _ in samples[:4]])
    agreement = np.mean([segment(image).mask for image, _ in samples[:4]] == expected)
    assert len(np.unique(expected)) == len(CLASSES)
    assert agreement >= 0.99

    image = picture((side, side))  # which is not resized, so the tensor is the same
    with torch.no_grad():
        scores = logits(theirs.network, prepared(theirs.processor, image))
    best = torch.nn.functional.interpolate(scores, side, mode="bilinear")[0].topk(2, dim=0)
    is_clear = (best.values[0] - best.values[1] > 1e-4).numpy()
    assert np.array_equal(segment(image).mask[is_clear], best.indices[0].numpy()[is_clear])
    return expected


def test_every_command_takes_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = trained_and_exported("Segformer", SIDE)
    assert fcnkit("verify", "Segformer.onnx", "--reference", "Segformer", "--json").json["passed"]
    scores = [
        fcnkit("eval", model, "data", "--json").json for model in ("Segformer", "Segformer.onnx")
    ]
    assert list(scores[0]["iou"]) == CLASSES
    assert scores[0]["miou"] == pytest.approx(scores[1]["miou"], abs=0.01)
    fcnkit("predict", "Segformer", "data/images/0.png", "-o", "out")
    assert np.mean(np.asarray(Image.open("out/0.png")) == expected[0]) > 0.98
    assert fcnkit("inspect", "Segformer", "--json").json["fixed_size"] == [SIDE, SIDE]


@pytest.mark.heavy
@pytest.mark.parametrize("name", SMP + TRANSFORMERS)
def test_from_a_folder_to_int8_and_tensorrt(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained_and_exported(name, 96)
    int8 = ["export", f"{name}.onnx", "--precision", "int8", "--calibrate", "data/images"]
    fcnkit(*int8)
    fcnkit("verify", f"{name}.int8-cpu.onnx", "--reference", name, "--images", "data/images")
    pytest.importorskip("tensorrt_rtx")
    fcnkit("build", f"{name}.onnx", "--engine", "trt", "--precision", "fp16")
    fcnkit(*int8, "--target", "trt")
    fcnkit("build", f"{name}.int8-trt.onnx", "--engine", "trt")


@pytest.mark.heavy
@pytest.mark.usefixtures("_saved")
def test_bench_times_a_folder_at_its_size():
    (row,) = fcnkit("bench", "Unet", "--seconds", 0, "--json").json["results"]
    assert (row["engine"], row["size"]) == ("pytorch", f"{SIDE}x{SIDE}")


@pytest.mark.usefixtures("_saved")
def test_names_and_the_licence_come_from_the_folder():
    assert opened("Segformer").spec.classes == tuple(CLASSES)
    assert not any("licence" in note for note in opened("Segformer").notes)
    Path("Segformer/README.md").write_text("---\ntags: [a]\nlicense: other\n---\nlicense: no\n")
    change_json(Path("Segformer/config.json"), id2label={0: "door", 1: "wall ", 2: "door"})
    change_json(Path("Segformer/preprocessor_config.json"), do_reduce_labels=True)
    source = opened("Segformer")
    assert "licence (from its model card): other" in source.notes
    assert (source.spec.classes, source.spec.label_ids) == (("door", "wall", "door 2"), (1, 2, 3))
    assert opened("Unet", classes="a,b,c").spec.classes == ("a", "b", "c")


@pytest.mark.usefixtures("_saved")
@pytest.mark.parametrize("form", ["shards", "pickle"])
def test_weights_in_other_files(form):
    expected = opened("Segformer").weights_hash()
    weights = Path("Segformer/model.safetensors")
    if form == "shards":
        network = TheirPipeline(Path("Segformer")).network
        network.save_pretrained("shards", max_shard_size="50kB")
        shutil.copytree("shards", "Segformer", dirs_exist_ok=True)
    else:
        torch.save(load_file(weights), "Segformer/pytorch_model.bin")
    weights.unlink()
    assert opened("Segformer").weights_hash() == expected


def without(name):
    return lambda folder: [path.unlink() for path in folder.glob(name)]


def configured(**changes):
    return lambda folder: change_json(folder / "config.json", **changes)


def holding(name, text):
    return lambda folder: (folder / name).write_text(text)


def less_one_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors[min(name for name in tensors if name.endswith("weight"))]
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")


@pytest.mark.usefixtures("_saved")
@pytest.mark.parametrize(
    ("name", "damage", "rule"),
    [
        *(
            (name, *fault)
            for name in ("Segformer", "Unet")
            for fault in [
                (without("model.safetensors"), "holds no weights"),
                (without("config.json"), "has no config.json"),
                (holding("config.json", "{"), "config.json"),
                (holding("config.json", "[]"), "no JSON object"),
                (holding("model.safetensors", "version https://git-lfs"), "git lfs pull"),
                (holding("model.safetensors", "cut"), "model.safetensors"),
                (less_one_tensor, "it lacks"),
                (without("*_config*.json"), "--mean imagenet"),
            ]
        ),
        ("Segformer", configured(auto_map={"AutoModel": "mine.Net"}), "needs code from outside"),
        ("Segformer", configured(architectures=["SegformerModel"]), "'SegformerModel', which is"),
        ("Segformer", configured(model_type="bert", architectures=None), "'bert', which is not"),
        ("Segformer", configured(decoder_hidden_size=8), "another shape"),
        ("Segformer", configured(hidden_sizes="wide"), "cannot build"),
        ("Segformer", configured(backbone="some/one"), "from elsewhere"),
        ("Segformer", configured(id2label={1: "a", 2: "b", 3: "c"}), "from 0"),
        ("Unet", configured(_model_class="Mine"), "must be one of"),
        ("Unet", configured(encoder_name="tu-hf-hub:some/one"), "from elsewhere"),
        ("Unet", configured(checkpoint_path="other.pt"), "does not pass that on"),
        ("Unet", configured(in_channels=4), "three channels"),
        ("Unet", configured(activation="sigmoid"), "each pixel one class"),
        ("Unet", configured(classes=4), "does not fit"),
    ],
)
def test_an_unusable_folder_gets_one_error(name, damage, rule):
    Path(name, "mine.py").write_text("open('ran', 'w')")
    damage(Path(name))
    error = fcnkit("export", name, status=2).err
    assert rule in error
    assert len(error.strip().splitlines()) == 1
    assert sorted(path.name for path in Path().iterdir()) == ["Segformer", "Unet"]


@pytest.mark.usefixtures("_saved")
def test_a_builder_may_load_its_own_weights(monkeypatch):
    """transformers renames SegFormer's tensors, so those in the file cannot be loaded directly."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(
        "from transformers import SegformerForSemanticSegmentation as Network\n"
        "loaded = lambda: Network.from_pretrained('Segformer')\n"
        "empty = lambda: Network(loaded().config)\n"
    )
    expected = opened("Segformer").weights_hash()
    for source in ("Segformer", "Segformer/model.safetensors", "mine.py"):
        assert opened(source, builder="mine.py:loaded", mean="imagenet").weights_hash() == expected
    empty = ["--from", "mine.py:empty", "--mean", "imagenet"]
    assert "at random" in fcnkit("export", *empty, status=2).err
    assert "runs only if you name it" in fcnkit("export", "mine.py", status=2).err
