"""Other people's checkpoints, modules and graphs."""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn.functional import interpolate

from fcnkit import CheckFailedError, InputError, ModelError, ModelSpec, Segmenter
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOC_CLASSES
from fcnkit.data.shapes import draw_shapes
from fcnkit.export import ImportOptions, export
from fcnkit.importers.known_checkpoints import open_checkpoint
from fcnkit.importers.source import open_source
from fcnkit.measure.verification import CASES
from fcnkit.models import Checkpoint
from fcnkit.models.reference import numpy_scores
from fcnkit.runtime.model_file import ModelFile
from fcnkit.workflows.tiny_model import noise
from tests import their_networks as theirs
from tests.helpers import CHECKOUT, enlivened, fcnkit, heavy, imagenet_backbone, run

SIZES = [(64, 64), (96, 160), (75, 50)]


def picture(size):
    return np.asarray(
        Image.fromarray(noise((7, 7), 0)).resize(size[::-1], Image.Resampling.BICUBIC)
    )


def imagenet(pixels):
    return (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )


def caffe(pixels):
    return pixels.flip(-1) - torch.tensor([104.007, 116.669, 122.679])


@torch.no_grad()
def their_output(network, image, prepare=imagenet):
    size = Size(*image.shape[:2])
    black, white = prepare(torch.zeros(3)), prepare(torch.full([3], 255.0))
    colour = 255 * black / (black - white)  # which `prepare` takes to zero
    padded = (colour.flip(0) if prepare is caffe else colour).round().repeat(*size.padded(), 1)
    padded[: size.height, : size.width] = torch.tensor(image)
    output = network(prepare(padded).permute(2, 0, 1)[None])
    return (output["out"] if isinstance(output, dict) else output)[
        ..., : image.shape[0], : image.shape[1]
    ]


def assert_their_masks(model, network, prepare=imagenet, sizes=SIZES):
    segment, seen = Segmenter(model, "cpu"), set()
    for size in sizes:
        expected = their_output(network, picture(size), prepare).argmax(1)[0].numpy()
        assert np.mean(segment(picture(size)).mask == expected) > 0.999
        seen.update(expected.flat)
    assert len(seen) > 1, "one class proves nothing"


def made(build):
    torch.manual_seed(0)
    return enlivened(build())


def prefixed(prefix):
    return lambda tensors: {prefix + key: value for key, value in tensors.items()}


def from_jetson(tensors):
    arguments = argparse.Namespace(arch="fcn_resnet18", data=Path("voc"), lr=np.float32(0.1))
    return {
        "model": tensors,
        "arch": "fcn_resnet18",
        "args": arguments,
        "optimizer": {"state": {0: {"m": torch.ones(1)}}},
    }


def from_pytorch_fcn(arch):
    return lambda tensors: {
        "model_state_dict": tensors,
        "arch": arch,
        "best_mean_iu": np.float64(0.6),
        "history": np.ones(3),
    }


LAYOUTS = [
    pytest.param(
        partial(theirs.tutorial, last="Transposed_conv"), prefixed("module."), "a.pt", id="d2l"
    ),
    pytest.param(theirs.jetson, from_jetson, "best.pth.tar", id="jetson-18"),
    heavy(
        theirs.torchvision_fcn,
        lambda each: {"model": prefixed("_orig_mod.")(each)},
        "a.pth",
        id="fcn_resnet50",
    ),
    heavy(partial(theirs.jetson, 34), dict, "a.safetensors", id="jetson-34"),
    heavy(partial(theirs.torchvision_fcn, 101), dict, "a.pth", id="fcn_resnet101"),
    heavy(partial(theirs.Paper, 32), dict, "a.pth", id="paper-32s"),
    heavy(partial(theirs.Paper, 16), dict, "a.pth", id="paper-16s"),
    heavy(partial(theirs.Paper, 8), from_pytorch_fcn("FCN8s"), "a.pth.tar", id="paper-8s"),
    heavy(
        partial(theirs.Paper, 8, True),
        from_pytorch_fcn("FCN8sAtOnce"),
        "a.pth.tar",
        id="paper-at-once",
    ),
]


@pytest.mark.parametrize(("build", "wrap", "name"), LAYOUTS)
def test_a_known_layout_gives_its_networks_masks(build, wrap, name, tmp_path):
    network, path = made(build), tmp_path / name
    (save_file if name.endswith("safetensors") else torch.save)(wrap(network.state_dict()), path)
    shown = fcnkit("export", path).out
    assert all(word in shown for word in ("network: ", "classes (numbered", "convention"))
    model = tmp_path / f"{name.split('.')[0]}.onnx"
    assert_their_masks(model, network, caffe if isinstance(network, theirs.Paper) else imagenet)
    assert isinstance(network, theirs.Paper) or ModelFile.load(model).head


@pytest.mark.parametrize(
    "layout",
    [
        "fcn_resnet50",
        "paper-at-once",
        *map(heavy, ["jetson-34", "fcn_resnet101", "paper-32s", "paper-16s", "paper-8s"]),
    ],
)
def test_the_large_layouts_load_as_their_networks(layout, tmp_path):
    """Exporting them takes minutes, so it is among the heavy tests."""
    (build, wrap, name), image = (
        next(each for each in LAYOUTS if each.id == layout).values,
        picture((32, 64)),
    )
    network = build().eval()
    (save_file if "safe" in name else torch.save)(wrap(network.state_dict()), tmp_path / name)
    loaded = open_checkpoint(tmp_path / name)
    expected = their_output(network, image, caffe if "paper" in layout else imagenet).numpy()
    found = numpy_scores(loaded.model, loaded.spec, image[None])
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize(
    "name",
    [
        "lraspp_mobilenet_v3_large",
        "deeplabv3_mobilenet_v3_large",
        heavy("deeplabv3_resnet50"),
        heavy("deeplabv3_resnet101"),
    ],
)
def test_torchvision_builds_its_other_networks(name, tmp_path):
    build = partial(getattr(theirs.segmentation, name), num_classes=21, **theirs.NO_WEIGHTS)
    network, image = made(partial(build, aux_loss="deeplab" in name)), picture((32, 64))
    torch.save({"model": prefixed("module.")(network.state_dict())}, tmp_path / "a.pth")
    source, expected = (
        open_source(tmp_path / "a.pth", ImportOptions()),
        their_output(network, image),
    )
    assert np.abs(source.scores(image[None]) - expected.numpy()).max() < 1e-3 * expected.abs().max()
    assert source.spec.classes == VOC_CLASSES


def test_a_tutorial_checkpoint_in_half_works_wherever_ours_do(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("fcnkit.train.run._Run._collapse", lambda *_: None)
    network, path = made(partial(theirs.tutorial, 21)).half(), tmp_path / "d2l.safetensors"
    save_file(network.state_dict(), path)
    assert fcnkit("inspect", path, "--json").json["classes"] == list(VOC_CLASSES)
    Image.fromarray(picture(SIZES[1])).save(tmp_path / "a.png")
    fcnkit("predict", path, tmp_path / "a.png", "-o", tmp_path / "masks")
    expected = their_output(network.float(), picture(SIZES[1])).argmax(1)[0]
    assert np.mean(np.asarray(Image.open(tmp_path / "masks/a.png")) == expected.numpy()) > 0.999
    fcnkit("train", shapes, "--init", path, "--epochs", 1, "-o", tmp_path / "m.pt")
    assert Checkpoint.load(tmp_path / "m.pt").model.upsample.bias.shape == (4,)


def test_verify_holds_an_export_to_the_normalisation_that_is_known(tmp_path, monkeypatch):
    monkeypatch.setattr("fcnkit.measure.verification.LARGE", CASES[-1])
    monkeypatch.chdir(tmp_path)
    torch.save(made(theirs.tutorial).state_dict(), "a.pt")
    wrong = ["--mean", "0.5", "--std", "0.5"]
    fcnkit("export", "a.pt", *wrong, "--classes", "a,b,c,d,e")
    verify = partial(fcnkit, "verify", "a.onnx", "--reference", "a.pt")
    faults = " ".join(verify("--json", status=1).json["faults"])
    assert all(each in faults for each in ("spec's mean", "spec's std", "choice is clear"))
    assert "classes (the export's, so not checked)" in verify(*wrong).out
    assert "spec's classes" in verify(*wrong, "--classes", "b,a,c,d,e", status=1).out


def test_every_tensor_is_accounted_for_and_nothing_is_guessed(tmp_path):
    def refusal(tensors, *options):
        torch.save(tensors, tmp_path / "a.pt")
        return fcnkit("export", tmp_path / "a.pt", *options, status=2).err

    tensors = theirs.tutorial().state_dict()
    assert "left-over extra.weight" in refusal(tensors | {"extra.weight": torch.ones(1)})
    assert "lacks 5.0.bn1.bias" in refusal(
        {key: val for key, val in tensors.items() if key != "5.0.bn1.bias"}
    )
    assert "drop the option" in refusal(tensors, "--arch", "fcn8s")
    assert "gives 2 classes, and the model has 5" in refusal(tensors, "--classes", "a,b")
    assert "several sets" in refusal({"teacher": tensors, "student": tensors})
    paper = dict.fromkeys(["conv1_2.weight", "fc6.weight", "upscore8.weight"], torch.ones(2))
    assert "--arch fcn8s-at-once" in refusal(paper)
    unknown = refusal(theirs.Small().state_dict())
    assert ("layers.0.weight" in unknown, "--from" in unknown) == (True, True)
    assert "torch.save(model.state_dict()" in refusal(theirs.tutorial())
    assert "--mean imagenet" in refusal(
        theirs.Small().state_dict(), "--from", f"{theirs.__file__}:Small"
    )
    assert "no attribute 'big'" in refusal(
        tensors, "--from", f"{theirs.__file__}:big", "--mean", "imagenet"
    )


def test_a_stated_normalisation():
    def taken(**options):
        mean, std, channels = ImportOptions(**options).normalisation()
        return [round(255 * mean[0], 1), round(255 * std[0], 1), channels]

    assert taken(mean="imagenet") == [123.7, 58.4, "rgb"]
    assert taken(mean="imagenet", bgr=True) == [103.5, 57.4, "bgr"]
    assert taken(mean="104, 117, 123", std="1", bgr=True) == [104, 1, "bgr"]
    assert taken(mean="0", std="1") == taken(mean="0", std="255") == [0, 255, "rgb"]
    for options, rule in (
        ({"mean": "0.5"}, "--std"),
        ({"mean": "0.5", "std": "58"}, "mixes"),
        ({"mean": "1,2"}, "three"),
    ):
        with pytest.raises(InputError, match=rule):
            taken(**options)


@pytest.mark.parametrize("name", ["unet", *map(heavy, ["HomeMade", "deeplab", "lraspp"])])
def test_from_weights_to_int8_and_tensorrt(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_shapes(tmp_path / "photos", {"train": 16}, Size(96, 128))
    network = made(getattr(theirs, name))
    is_known = name in ("deeplab", "lraspp")
    if is_known:
        torch.manual_seed(0)
        network = getattr(theirs, name)().eval()
        network.backbone.load_state_dict(imagenet_backbone("mobilenetv3").features.state_dict())
        for layer in network.classifier.modules():
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), "w.pt")
    built = [] if is_known else ["--from", f"{theirs.__file__}:{name}", "--mean", "imagenet"]
    fcnkit("export", "w.pt", *built)
    assert_their_masks("w.onnx", network)
    assert fcnkit("verify", "w.onnx", "--reference", "w.pt", *built, "--json").json["passed"]
    int8 = ["--precision", "int8", "--calibrate", "photos"]
    fcnkit("export", "w.pt", *built, *int8)
    fcnkit("verify", "w.int8-cpu.onnx")
    pytest.importorskip("tensorrt_rtx")
    fcnkit("build", "w.onnx", "--engine", "trt", "--precision", "fp16")


def doubled(scores, image):
    return interpolate(scores, image.shape[2:], mode="bilinear")


# Channels, how the module finishes, and its users' way from that to probabilities.
OUTPUTS = {
    "dict": (3, lambda s, i: {"aux": -doubled(s, i), "out": doubled(s, i)}, lambda s: s.softmax(1)),
    "tuple": (3, lambda s, i: (doubled(s, i), s.mean((2, 3))), lambda s: s.softmax(1)),
    "log-probabilities": (3, lambda s, i: doubled(s, i).log_softmax(1), lambda s: s.softmax(1)),
    "probabilities": (3, lambda s, i: doubled(s, i).softmax(1), lambda s: s.softmax(1)),
    "small": (3, lambda s, i: s, lambda s: s.softmax(1)),
    "sigmoid": (1, lambda s, i: doubled(s, i).sigmoid(), lambda s: torch.cat([-s, s], 1).sigmoid()),
    "averaged": (
        1,
        lambda s, i: (doubled(s, i).sigmoid() + 1 - doubled(-s, i).sigmoid()) / 2,
        lambda s: torch.cat([-s, s], 1).sigmoid(),
    ),
    "one small logit": (1, lambda s, i: s[:, 0], lambda s: torch.cat([-s, s], 1).sigmoid()),
}


def save_onnx(network, path, size=(64, 96), dynamic=True, opset=13):
    axes = {"logits": {0: "n", 2: "h", 3: "w"}} if dynamic else None
    names = {
        "input_names": ["logits"],
        "dynamic_axes": axes,
    }  # a name that clashes with one of ours
    torch.onnx.export(
        network, (torch.zeros(1, 3, *size),), path, opset_version=opset, dynamo=False, **names
    )
    return path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", ["module", "graph"])
@pytest.mark.parametrize("form", OUTPUTS)
def test_every_form_of_output(form, source, tmp_path):
    channels, finish, probabilities = OUTPUTS[form]
    network = made(partial(theirs.Small, channels, finish))
    if source == "module":
        done = export(
            network,
            ModelSpec(["a", "b", "c"][: max(channels, 2)]),
            tmp_path / "m.onnx",
            extra="confidence",
        )
    else:
        if form == "dict":  # a graph keeps only the order
            network.finish = lambda *both: tuple(finish(*both).values())[::-1]
        done = export(
            save_onnx(network, tmp_path / "t.onnx"),
            extra="confidence",
            options=ImportOptions(mean="imagenet"),
        )
    network.finish, result = doubled, Segmenter(done, "cpu")(picture(SIZES[2]))
    best = probabilities(their_output(network, picture(SIZES[2])))[0].max(0)
    assert np.mean(result.mask == best.indices.numpy()) > 0.999
    assert np.allclose(result.confidence, best.values, atol=1e-4)
    assert form in ("sigmoid", "averaged") or ModelFile.load(done).head


@pytest.mark.parametrize(
    "finish",
    [
        lambda s, i: interpolate(s, (96, 128), mode="bilinear"),
        lambda s, i: doubled(s.reshape(-1, 3, 56, 56), i),
        lambda s, i: doubled(s if s.shape[2] > 20 else -s, i),
    ],
)
def test_a_module_that_works_at_one_size_only_is_explained(finish, tmp_path):
    with pytest.raises((CheckFailedError, ModelError), match=r"only at th|no size fixed"):
        export(theirs.Small(3, finish), ModelSpec(["a", "b", "c"]), tmp_path / "m.onnx")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore")
def test_a_bgr_graph_with_weights_apart_needs_no_torch(tmp_path):
    network = made(theirs.Small)
    model = onnx.load(save_onnx(network, tmp_path / "t.onnx", opset=11))
    onnx.save(model, tmp_path / "t.onnx", save_as_external_data=True, size_threshold=100)
    script = f"import sys; sys.path[:0] = [{str(CHECKOUT)!r}]; sys.modules['torch'] = None\n"
    script += "import fcnkit.cli; fcnkit.cli.main()"
    program = partial(run, sys.executable, "-c", script, folder=tmp_path)
    assert "BGR" in program(
        "export",
        "t.onnx",
        "-o",
        "o.onnx",
        "--mean",
        "104.007,116.669,122.679",
        "--std",
        "1",
        "--bgr",
    )
    assert program("verify", "o.onnx", "--reference", "t.onnx").endswith("passed\n")
    assert_their_masks(tmp_path / "o.onnx", network, caffe)
    program("export", "o.onnx", "--with", "confidence")
    assert_their_masks(tmp_path / "o.confidence.onnx", network, caffe)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [(64, 96), (52, 100)])
def test_a_graph_of_fixed_size_stays_so_and_images_are_fitted_to_it(size, shapes, tmp_path):
    network = made(theirs.Small)
    path = save_onnx(network, tmp_path / "t.onnx", size, dynamic=False)
    for options in ([], ["--precision", "int8", "--calibrate", shapes, "-o", tmp_path / "8.onnx"]):
        assert "fixed at" in fcnkit("export", path, "--mean", "imagenet", *options).out
    model = tmp_path / "t.fcnkit.onnx"
    segment, image = Segmenter(model, "cpu"), picture(size)
    with torch.no_grad():
        expected = (
            network(imagenet(torch.tensor(image)).permute(2, 0, 1)[None]).argmax(1)[0].numpy()
        )
    assert np.mean(segment(image).mask == expected) > 0.999
    large = segment(picture((3 * size[0], 5 * size[1]))).mask
    assert np.mean(large[1::3, 2::5] == expected) > 0.95
    fcnkit("verify", model, "--reference", path, "--images", shapes)
    pytest.importorskip("tensorrt_rtx")
    assert f"--max-size {Size(*size).padded()}" in fcnkit("build", model, "--engine", "trt").out


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("finish", "rule"),
    [
        (lambda s, i: doubled(s, i).permute(0, 2, 3, 1), "classes first"),
        (lambda s, i: doubled(s, i)[..., 12:-12, 12:-12], "no border cropped"),
        (lambda s, i: (doubled(s, i).repeat(1, 2, 1, 1), doubled(s, i)), "any may be the scores"),
    ],
)
def test_scores_that_could_be_misread_are_refused(finish, rule, tmp_path):
    network = made(partial(theirs.Small, 3, finish))
    with pytest.raises(ModelError, match=rule):
        export(network, ModelSpec(["a", "b", "c"]), tmp_path / "m.onnx")
    with pytest.raises(ModelError, match=rule):
        export(
            save_onnx(network, tmp_path / "t.onnx", dynamic=False),
            options=ImportOptions(mean="imagenet"),
        )


@pytest.mark.filterwarnings("ignore")
def test_a_project_of_ones_own_with_its_own_export_beside_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets/blocks.py").write_text(Path(theirs.__file__).read_text())
    (tmp_path / "nets/net.py").write_text("from .blocks import Small\nbuild = lambda n: Small(n)")
    network = made(partial(theirs.Small, 1))
    torch.save({"state_dict": prefixed("model.")(network.state_dict())}, "w.ckpt")
    before = save_onnx(network, tmp_path / "w.onnx").read_bytes()
    built = ["--from", "nets/net.py:build"]
    fcnkit("export", "w.ckpt", *built, "--classes", "road,crack", "--mean", "imagenet")
    fcnkit("verify", "w.fcnkit.onnx", "--reference", "w.ckpt", *built)
    assert (tmp_path / "w.onnx").read_bytes() == before


def test_a_known_layout_with_one_logit_becomes_two_classes(tmp_path):
    network, image = made(partial(theirs.jetson, 18, 1)), picture(SIZES[0])
    torch.save(prefixed("model.module.")(network.state_dict()), tmp_path / "a.pt")
    loaded = open_checkpoint(tmp_path / "a.pt")
    background, foreground = numpy_scores(loaded.model, loaded.spec, image[None])[0]
    assert np.allclose(foreground - background, their_output(network, image)[0, 0], atol=1e-4)
