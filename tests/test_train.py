import copy
import json
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from sklearn import metrics
from torchvision.ops import Conv2dNormActivation

from fcnkit.core.confusion import Confusion
from fcnkit.core.sizes import Size
from fcnkit.measure.accuracy import Scores
from fcnkit.models import Architecture, Checkpoint, load_model
from fcnkit.models.weights import weights_hash
from fcnkit.train import objective, resume
from fcnkit.train.batches import Batches
from fcnkit.train.crops import Crops, Visit
from fcnkit.train.distributed import World
from fcnkit.train.examples import TrainingSet
from fcnkit.train.loop import Trainer
from fcnkit.train.recipe import Recipe
from fcnkit.train.step import fastest_arithmetic
from tests.helpers import (
    CHECKOUT,
    fcnkit,
    heavy,
    lively_checkpoint,
    real_data,
    skip_with_a_gpu,
    training_split,
)

QUICK = ["--epochs", 1, "--crop", "64x64", "--batch-size", 4]
ALONE = World(torch.device("cpu"))


@pytest.fixture
def any_answer_will_do(monkeypatch):
    """A few steps may leave a model that predicts one class."""
    monkeypatch.setattr("fcnkit.train.run._Run._collapse", lambda *_: None)


def test_metrics_agree_with_scikit_learn():
    random, scores = np.random.default_rng(0), Scores("abcde", Confusion(5))
    truths = [random.choice(np.uint8([0, 0, 1, 2, 255]), (n, 9)) for n in (5, 30)]
    guesses = [random.choice(np.uint8([0, 1, 4]), truth.shape) for truth in truths]
    for place, pair in enumerate(zip(truths, guesses, strict=True)):
        scores.add(place, *pair)
    ours, truth, guess = scores.accuracy, np.concatenate(truths), np.concatenate(guesses)
    pair = truth[truth != 255], guess[truth != 255]
    assert ours.miou == pytest.approx(metrics.jaccard_score(*pair, average="macro"))
    assert ours.pixel_accuracy == pytest.approx(metrics.accuracy_score(*pair))
    for found, names, theirs in (
        (ours.iou, "abce", metrics.jaccard_score),
        (ours.precision, "abe", metrics.precision_score),
        (ours.recall, "abc", metrics.recall_score),
    ):
        expected = theirs(*pair, labels=[*map("abcde".index, names)], average=None)
        assert found == pytest.approx(dict(zip(names, expected, strict=True)))


def test_image_and_mask_stay_together_through_every_augmentation(shapes):
    for path in (shapes / "SegmentationClass").iterdir():
        white = Image.fromarray((np.asarray(Image.open(path)) > 0) * np.uint8(255))
        white.save(shapes / f"JPEGImages/{path.stem}.jpg", "PNG")
    split = training_split(shapes)
    batches = Batches(
        TrainingSet(split), split.spec, Recipe(crop=Size(64, 64), batch_size=4), ALONE
    )
    for epoch in range(4):
        assert [len(batch.crops) for batch in batches.epoch(epoch)] == [3, 3]
        for crops, labels, _ in batches.epoch(epoch):
            assert ((crops[..., 0] > 110) == (labels > 0))[labels != 255].float().mean() > 0.97


def test_a_small_image_is_padded_with_void(shapes):
    split = training_split(shapes)
    crops, labels, _ = Crops(TrainingSet(split), split.spec, Recipe(augment=False))[Visit(0, 0)]
    assert crops.shape == (1, 96, 96, 3)
    assert (labels != 255).sum() == 70 * 90


def test_crops_seek_out_a_rare_class(tmp_path):
    labels = np.zeros((1000, 1000), np.uint8)
    labels[700:704, 200:230] = 1
    for name in ("a.png", "a_mask.png"):
        Image.fromarray(labels).save(tmp_path / name)
    split = training_split(tmp_path)
    crops = Crops(TrainingSet(split), split.spec, Recipe(crop=Size(64, 64)))
    found = torch.cat([crops[Visit(0, seed)].labels for seed in range(8)])
    assert (found == 1).any(dim=(1, 2)).float().mean() > 0.3


@pytest.mark.parametrize("shape", [(8, 128, 18, 15), (4, 128, 7, 9), (1, 128, 2, 2)])
@pytest.mark.parametrize("kernel", [3, 1], ids=["winograd", "folded batch norm"])
def test_a_faster_form_gives_the_layers_outputs_and_gradients(shape, kernel, monkeypatch):
    monkeypatch.setattr("fcnkit.train.step.fastest_dtype", lambda _: torch.float32)
    layer, inputs = torch.nn.Conv2d(128, 40, 3, padding=1), torch.randn(shape, requires_grad=True)
    if kernel == 1:
        layer = Conv2dNormActivation(128, 40, 1, activation_layer=torch.nn.SiLU)
        layer(3 * inputs + 1)
        for parameter in layer.eval()[1].parameters():
            parameter.data.normal_()

    def results():
        outputs = layer(inputs)
        return outputs, *torch.autograd.grad(outputs.sin().sum(), [inputs, *layer.parameters()])

    with fastest_arithmetic(layer):
        assert "forward" in vars(layer)
        found = results()
    for ours, direct in zip(found, results(), strict=True):
        assert (ours - direct).abs().max() < 1e-4 * direct.abs().max()
    assert "forward" not in vars(layer)


@pytest.mark.parametrize("upsample", ["bilinear", "learned"])
def test_the_lattices_loss_averages_to_the_full_size_loss(upsample, monkeypatch):
    model = lively_checkpoint(Architecture(upsample=upsample)).model
    inputs, labels = torch.randn(2, 3, 64, 96), torch.randint(5, (2, 64, 96), dtype=torch.uint8)
    monkeypatch.setattr(objective, "SCORES_A_CROP", 5 * 32 * 48)
    offsets = iter(torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]))
    monkeypatch.setattr(torch, "randint", lambda *_: next(offsets))
    losses = [
        objective.Objective(model, objective.Teacher(), dice=False)(inputs, labels, None)[0]
        for _ in range(4)
    ]
    assert torch.isclose(
        sum(losses) / 4, torch.nn.functional.cross_entropy(model(inputs), labels.long())
    )


@pytest.mark.usefixtures("any_answer_will_do")
def test_a_seed_repeats_and_the_earlier_model_is_kept(shapes, tmp_path):
    path = tmp_path / "m.pt"
    for seed in (1, 1, 2):
        done = fcnkit("train", shapes, "-o", path, "--no-pretrained", "--seed", seed, *QUICK)
    assert all(word in done.err for word in ("loss", "pixel accuracy", "mIoU", "val"))
    first, second, third = (
        weights_hash(load_model(tmp_path / name)) for name in ("m.old1.pt", "m.old2.pt", "m.pt")
    )
    if not torch.cuda.is_available():  # where some gradients are summed in no fixed order
        assert first == second
    assert second != third
    assert all(
        (tmp_path / f"m{old}.{end}").exists() for old in ("", ".old2") for end in ("html", "jsonl")
    )
    stored = torch.load(path, weights_only=True)
    assert set(stored) == {"format", "architecture", "spec", "state_dict"}
    assert stored["spec"]["classes"] == ("background", "disc", "box", "triangle")


@pytest.mark.usefixtures("any_answer_will_do")
@pytest.mark.parametrize(("name", "save"), [("w.pth", torch.save), ("w.safetensors", save_file)])
def test_the_classic_recipe_from_a_weights_file(shapes, tmp_path, name, save):
    classifier, path = torchvision.models.resnet18(), tmp_path / "m.pt"
    save(classifier.state_dict(), tmp_path / name)
    classic = "--model fcn32s --upsample learned --optimizer sgd --lr 1e-9 --weight-decay 0.001"
    arguments = ["train", shapes, "-o", path, "--weights", tmp_path / name, *QUICK]
    fcnkit(*arguments, *classic.split(), "--no-augment", "--max-side", 64)
    trained = Checkpoint.load(path)
    assert (str(trained.model.architecture), trained.spec.max_side) == (
        "fcn32s-resnet18-learned",
        64,
    )
    assert torch.allclose(trained.model.backbone.conv1.weight, classifier.conv1.weight, atol=1e-6)
    assert "does not fit" in fcnkit(*arguments, "--backbone", "vgg16", status=2).err


def test_a_diverging_run_saves_nothing(shapes, tmp_path):
    arguments = ["--no-pretrained", "--optimizer", "sgd", "--lr", "1e30", *QUICK, "--epochs", 3]
    assert (
        "lower --lr" in fcnkit("train", shapes, "-o", tmp_path / "m.pt", *arguments, status=1).err
    )
    assert not (tmp_path / "m.pt").exists()


def test_a_long_run_interpolates_its_backbone_and_resumes_in_head_fine_tuning(shapes, monkeypatch):
    skip_with_a_gpu()
    monkeypatch.setattr("fcnkit.train.recipe.SAFE_PASSES", 0)
    monkeypatch.setattr("fcnkit.train.recipe.SAFE_STEPS", 0.5)
    (shapes / "class_names.txt").unlink()
    split, recipe = training_split(shapes, classes="5"), Recipe(epochs=2, crop=Size(64, 64))
    whole, resumed = (
        Trainer(lively_checkpoint(Architecture()), TrainingSet(split), recipe, ALONE)
        for _ in range(2)
    )
    weights = [whole.result.backbone.layer4[0].conv1.weight.clone()]
    for number in range(1, whole.epochs + 1):
        whole.run_epoch(number)
        weights.append(whole.result.backbone.layer4[0].conv1.weight.clone())
        if number == 3:
            resumed.restore(copy.deepcopy(whole.state()))
        elif number > 3:
            resumed.run_epoch(number)
    assert (weights[2] - weights[0]).abs().max() > 1e-5
    assert torch.allclose(weights[5], (weights[0] + weights[2]) / 2, rtol=0, atol=1e-7)
    assert weights_hash(resumed.result) == weights_hash(whole.result)


def test_a_model_that_predicts_one_class_is_no_success(shapes, tmp_path):
    earlier = lively_checkpoint(Architecture())
    earlier.model.score[-1].bias.data[0] = 1000
    earlier.save(tmp_path / "stuck.pt")
    arguments = ["train", shapes, "-o", tmp_path / "m.pt", "--init", tmp_path / "stuck.pt", *QUICK]
    assert "predicts only background; 2 steps are too few" in fcnkit(*arguments, status=1).err


def test_fine_tuning_on_other_classes_keeps_those_that_share_a_name(
    demo_checkpoint, shapes, tmp_path
):
    (shapes / "class_names.txt").write_text("background\ntriangle\nnew\ndisc\nother\n")
    arguments = ["train", shapes, "-o", tmp_path / "m.pt", "--init", demo_checkpoint, *QUICK]
    fcnkit(*arguments, "--lr", 1e-9)
    old, new = (load_model(path) for path in (demo_checkpoint, tmp_path / "m.pt"))
    image = torch.randn(1, 3, 64, 64)
    assert torch.allclose(new(image)[:, [0, 1, 3]], old(image)[:, [0, 3, 1]], atol=1e-3)
    assert "drop --backbone" in fcnkit(*arguments, "--backbone", "vgg16", status=2).err


@pytest.mark.usefixtures("any_answer_will_do")
def test_a_broken_run_resumes_and_ends_where_an_unbroken_one_does(shapes, tmp_path, monkeypatch):
    skip_with_a_gpu()  # where some gradients are summed in no fixed order
    path, write = tmp_path / "m.pt", resume.write_tensors
    arguments = ["train", shapes, "--no-pretrained", *QUICK, "--epochs", 4, "-o"]
    fcnkit(*arguments, tmp_path / "whole.pt")
    for fault, epoch, status in ((KeyboardInterrupt(), 2, 130), (OSError(28, "No space"), 4, 2)):

        def fail(stored, target, kind, fault=fault, epoch=epoch):
            if len(stored["history"]) == epoch:
                raise fault
            write(stored, target, kind)

        monkeypatch.setattr(resume, "write_tensors", fail)
        fcnkit(*arguments, path, "--resume", status=status)
    monkeypatch.setattr(resume, "write_tensors", write)
    assert "add --resume" in fcnkit(*arguments, path, status=2).err
    assert "seed was 0" in fcnkit(*arguments, path, "--resume", "--seed", 1, status=2).err
    assert "resuming after epoch 3" in fcnkit(*arguments, path, "--resume").err
    assert weights_hash(load_model(path)) == weights_hash(load_model(tmp_path / "whole.pt"))
    assert sorted(each.name for each in tmp_path.glob("m.*")) == ["m.html", "m.jsonl", "m.pt"]
    log = [json.loads(line) for line in (tmp_path / "m.jsonl").read_text().splitlines()]
    assert [record["epoch"] for record in log] == [1, 2, 3, 4]
    assert "is finished" in fcnkit(*arguments, path, "--resume", status=2).err


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGKILL")
def test_two_processes_survive_a_kill_and_count_each_validation_image_once(
    demo_checkpoint, shapes, tmp_path
):
    """Three validation images do not divide by two."""
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command += ["--nproc-per-node=2", "-m", "fcnkit", "train", shapes, "--init", demo_checkpoint]
    command = [*map(str, [*command, *QUICK, "--epochs", 3]), "--resume"]
    settings = {
        "cwd": tmp_path,
        "text": True,
        "env": os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(CHECKOUT)},
    }
    with subprocess.Popen(command, stderr=subprocess.PIPE, **settings) as first:
        next(line for line in first.stderr if line.startswith("epoch 1/3"))
        for process in (*psutil.Process(first.pid).children(), first):
            process.send_signal(signal.SIGKILL)
    done = subprocess.run(command, capture_output=True, check=True, **settings)
    assert (done.stderr.count("resuming after epoch"), done.stdout.count("wrote")) == (1, 1)
    last = json.loads((tmp_path / "fcn8s.jsonl").read_text().splitlines()[-1])
    scores = fcnkit("eval", tmp_path / "fcn8s.pt", shapes, "--json").json
    assert last["val_pixel_accuracy"] == pytest.approx(scores["pixel_accuracy"], abs=2e-4)


@pytest.mark.usefixtures("any_answer_will_do")
@pytest.mark.parametrize("name", ["labelme-export", heavy("roboflow-export")])
def test_the_whole_chain_on_a_real_export(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = real_data(name)
    fcnkit("check", data)
    fcnkit("train", data, "--no-pretrained", *QUICK, "--max-side", 96)
    fcnkit("export", "fcn8s.pt")
    logged = json.loads((tmp_path / "fcn8s.jsonl").read_text())["val_miou"]
    assert fcnkit("eval", "fcn8s.onnx", data, "--json").json["miou"] == pytest.approx(
        logged, abs=1e-3
    )
    fcnkit("predict", "fcn8s.onnx", next(data.glob("[Jv]*/*.jpg")), "-o", "masks")
