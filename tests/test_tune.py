import math
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from fcnkit import Segmenter
from fcnkit.core.errors import CheckFailedError, SetupError
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions
from fcnkit.data.shapes import draw_shapes
from fcnkit.data.unlabelled import Unlabelled
from fcnkit.export.convert import Converter
from fcnkit.importers.options import NOTHING_STATED
from fcnkit.measure.drop import Drop
from fcnkit.models import Architecture, Checkpoint
from fcnkit.models.hybrid import Hybrid
from fcnkit.runtime.engines.choose import ENGINES
from fcnkit.train.batches import Batches
from fcnkit.train.distributed import World
from fcnkit.train.examples import TrainingSet
from fcnkit.train.recipe import Recipe
from fcnkit.workflows.tune import candidates, retraining, search, trials, validation
from fcnkit.workflows.tune.budgets import AccuracyBudget
from fcnkit.workflows.tune.run import Target, Tuner, _for_frames
from tests.helpers import edited, fcnkit, lively_checkpoint


@pytest.fixture
def no_training(monkeypatch):
    for stage in ("refitted", "student"):
        monkeypatch.setattr(retraining.Retraining, stage, lambda *_: None)


@pytest.fixture
def scripted_clock(monkeypatch):
    """A millisecond for each 32x32 pixels that go through the network, and half that in INT8."""

    def milliseconds(self, rivals, rounds):
        return {
            name: math.prod(segment._fitter.run_size(self.frame_size).padded())
            / (2048 if segment.spec.precision == "int8" else 1024)
            for name, segment in rivals.items()
        }

    monkeypatch.setattr(trials.Evaluator, "milliseconds", milliseconds)
    monkeypatch.setattr(validation, "MAX_IMAGES", 8)


@pytest.fixture
def source(demo_checkpoint, tmp_path):
    return shutil.copy(demo_checkpoint, tmp_path), demo_checkpoint.parent / "shapes"


def overlaps(*ious_by_image):
    return np.array(
        [
            [[100 * iou for iou in ious], [100] * len(ious), [100] * len(ious)]
            for ious in ious_by_image
        ],
        int,
    )


def test_the_drop_and_its_interval():
    before = overlaps(*[(0.9, 0.5)] * 40)
    drop = Drop.between(before, overlaps(*[(0.9, 0.5), (0.9, 0.3)] * 20))
    assert (drop.miou, drop.worst_class, drop.worst_class_drop) == pytest.approx((0.05, 1, 0.1))
    assert drop.interval == pytest.approx((0.0345, 0.0655), abs=0.003)  # 1.96 standard errors
    assert Drop.between(before, before).interval == (0, 0)


def test_a_budget_holds_each_class_too():
    before, budget = overlaps((0.5, 0.5, 0.04)), AccuracyBudget(max_drop=1, max_class_drop=5)
    verdicts = [
        budget.tolerates(Drop.between(before, overlaps(after)))
        for after in ((0.5, 0.48, 0.04), (0.47, 0.47, 0.04), (0.6, 0.4, 0.04), (0.54, 0.5, 0))
    ]
    assert verdicts == [True, False, False, False]


def test_a_released_pruned_checkpoint_opens(tmp_path):
    checkpoint = lively_checkpoint(Architecture(pruned=True))
    block, inputs = checkpoint.model.backbone.layer2[1], torch.randn(2, 3, 64, 64)
    block.conv1 = torch.nn.Conv2d(128, 96, 3, padding=1, bias=False)
    block.conv2 = torch.nn.Conv2d(96, 128, 3, padding=1, bias=False)
    block.bn1 = torch.nn.BatchNorm2d(96).eval()
    checkpoint.save(tmp_path / "pruned.pt")
    loaded = Checkpoint.load(tmp_path / "pruned.pt").model
    assert torch.equal(loaded(inputs), checkpoint.model(inputs))


@pytest.mark.usefixtures("no_training", "scripted_clock")
def test_max_drop_gives_the_fastest_model_that_keeps_its_word(source, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "MAX_IMAGES", 500)
    report = fcnkit("tune", *source, "--max-drop", 10, "--engine", "cpu", "--json").json
    model, weights, plot = (tmp_path / f"fcn8s.tuned.{end}" for end in ("onnx", "pt", "png"))
    chosen, tried = report["chosen"], report["trials"]
    assert chosen["settings"]["precision"] == "int8"
    assert chosen["milliseconds"] == min(each["milliseconds"] for each in tried if each["fits"])
    assert chosen["milliseconds"] > min(each["milliseconds"] for each in tried)
    assert fcnkit("eval", model, source[1], "--json").json["miou"] == pytest.approx(chosen["miou"])
    assert tried[0]["miou"] - chosen["miou"] <= 0.1
    assert fcnkit("verify", model, "--reference", weights, "--json").json["passed"]
    assert Image.open(plot).width > 500


@pytest.mark.usefixtures("scripted_clock")
def test_max_ms_gives_the_best_model_for_those_frames_from_an_onnx(demo_checkpoint, tmp_path):
    model = edited(demo_checkpoint.with_suffix(".onnx"), tmp_path / "a.onnx", scale=None)
    arguments = [model, demo_checkpoint.parent / "shapes"]
    arguments += ["-o", tmp_path / "m.onnx", "--input-size", "540x960", "--max-ms", 8, "--json"]
    done = fcnkit("tune", *arguments)
    chosen, tried = done.json["chosen"], done.json["trials"]
    assert "taken as --scale frame" in done.err
    assert chosen["miou"] == max(each["miou"] for each in tried if each["milliseconds"] <= 7.6)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.onnx", "m.onnx", "m.png"]
    with Segmenter(tmp_path / "m.onnx") as segment:
        stored = segment.spec.engine, segment.spec.precision, segment.spec.max_side
        assert stored == tuple(map(chosen["settings"].get, ("engine", "precision", "max_side")))
        assert segment(np.zeros((540, 960, 3), np.uint8)).mask.shape == (540, 960)


def test_small_frames_are_scored_as_small_as_they_are_timed():
    spec = ModelSpec(["a", "b"], source_sides=(500, 500), trained_side=500)
    for frame in (Size(240, 320), Size(375, 500)):
        sized = _for_frames(spec, (500, 500), Target(frame_size=frame))
        assert sized.scaling.run_size(Size(375, 500)) == frame


@pytest.mark.usefixtures("no_training", "scripted_clock")
def test_when_nothing_fits_it_says_how_near_it_came(source, tmp_path):
    done = fcnkit("tune", *source, "--max-ms", 0.5, "--engine", "cpu", status=1)
    assert "int8, max side 64, at 2 ms" in done.err
    assert list(tmp_path.glob("*.tuned.*")) == []
    both = fcnkit("tune", *source, "--max-ms", 5, "--max-drop", 1, status=2)
    assert "one kind of budget" in both.err


@pytest.mark.usefixtures("no_training", "scripted_clock")
def test_a_model_that_fails_the_gate_is_not_chosen(source, monkeypatch):
    def check(model, *_):
        if model.spec.precision == "int8":
            raise CheckFailedError("it differs")

    monkeypatch.setattr(candidates, "check", check)
    monkeypatch.setattr(candidates, "INT8_STEPS", 1)
    done = fcnkit("tune", *source, "--max-ms", 13, "--engine", "cpu", "--json")
    assert "left out: it differs" in done.err
    assert done.json["chosen"]["settings"]["precision"] == "fp32"


@pytest.mark.usefixtures("scripted_clock")
def test_it_trains_again_at_the_size_that_the_budget_allows(source, tmp_path, monkeypatch):
    monkeypatch.setattr("fcnkit.train.recipe.MAX_EPOCHS", 1)
    monkeypatch.setattr("fcnkit.workflows.tune.run.MIN_IMAGES", 10**6)

    def offline(*_):
        raise SetupError("cannot download its weights")

    monkeypatch.setattr(retraining.Retraining, "student", offline)
    done = fcnkit("tune", *source, "--max-ms", 7, "--engine", "cpu", "--json")
    assert "left out, as cannot download" in done.err
    report = done.json
    trained = [each for each in report["trials"] if "trained at" in each["settings"]["network"]]
    assert any(each["fits"] for each in trained)
    assert fcnkit("verify", report["files"][0], "--reference", report["files"][1]).out


def test_a_released_checkpoint_that_is_trained_again_takes_its_own_images(source, monkeypatch):
    """It has no record of their sizes, and a network trained at 64 must not refuse them."""
    earlier = Checkpoint.load(source[0])
    replace(earlier, spec=replace(earlier.spec, scale=None, source_sides=None)).save(source[0])
    monkeypatch.setattr(retraining.Retraining, "_trained", lambda _, start, *__, **___: start)
    tuner = Tuner(Path(source[0]), DataOptions(source[1]), Target(engine="cpu"))
    spec = tuner.retraining.refitted(lambda cost: 64, math.inf).spec
    assert spec.scaling.longest_side >= earlier.spec.trained_side > spec.trained_side


@pytest.mark.usefixtures("scripted_clock")
def test_a_file_that_takes_any_size_still_does_when_tuned(demo_checkpoint, tmp_path):
    sides = {"scale": None, "source_sides": None, "trained_side": None, "max_side": 96}
    model = edited(demo_checkpoint.with_suffix(".onnx"), tmp_path / "a.onnx", **sides)
    fcnkit("tune", model, demo_checkpoint.parent / "shapes", "--minutes", 0, "--engine", "cpu")
    with Segmenter(tmp_path / "a.tuned.onnx", "cpu") as segment:
        assert segment(np.zeros((540, 960, 3), np.uint8)).mask.shape == (540, 960)


def test_each_engine_gets_its_own_int8_form_with_nothing_of_an_earlier_tuning(
    demo_checkpoint, tmp_path, monkeypatch
):
    def int8_forms(self, images, target):
        yield (
            0,
            replace(
                plain := self.in_float(), spec=replace(plain.spec, precision="int8", target=target)
            ),
        )

    monkeypatch.setattr(Converter, "int8_forms", int8_forms)
    monkeypatch.setattr(candidates, "check", lambda *_: None)
    tuned = {"engine": "openvino", "run_precision": "bf16"}
    path = edited(demo_checkpoint.with_suffix(".onnx"), tmp_path / "a.onnx", **tuned)
    samples = SimpleNamespace(calibration=[], held_out=[])
    candidate = candidates.Candidate("a", candidates.open_original(path, NOTHING_STATED), samples)
    forms = next(candidate.forms([ENGINES["trt"], ENGINES["cpu"]]))
    targets = [(each.settings.engine, each.model.spec.target) for each in forms]
    assert [each for each in targets if each[1]] == [("trt", "trt"), ("cpu", "cpu")]
    assert {each.model.spec.run_precision for each in forms} == {None}


def test_a_transformer_may_lose_blocks_and_teaches_a_small_student(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("fcnkit.train.recipe.MAX_EPOCHS", 1)
    splits = read_dataset(DataOptions(shapes), ["train", "val"]).splits
    network = Hybrid(Architecture(backbone="dinov2"), 4)
    original = Checkpoint(network, splits["train"].spec)
    draw_shapes(tmp_path / "more", {"frame": 3}, Size(70, 90), seed=7)
    others = Unlabelled(sorted((tmp_path / "more/JPEGImages").iterdir()), [Size(70, 90)] * 3)
    trainer = retraining.Retraining(
        original, splits["train"], others, splits["val"], torch.device("cpu")
    )
    monkeypatch.setattr(trainer, "_screened", lambda each, *_: 0.05 * (each.depth == 6))
    shallower = trainer.refitted(lambda cost: round(50 / cost**0.5), math.inf)
    shallower.save(tmp_path / "shallower.pt")
    assert len(Checkpoint.load(tmp_path / "shallower.pt").model.backbone.blocks) == 6
    assert 50 < shallower.spec.max_side < 90
    monkeypatch.setattr("fcnkit.models.fcn.FCN.load_pretrained", lambda *_, **__: None)
    student = trainer.student(lambda cost: 64, math.inf)
    assert (student.model.architecture.backbone, student.spec.max_side) == ("mobilenetv3", 64)


def test_with_nothing_faster_it_writes_the_plain_export(source, tmp_path):
    assert "plain export" in fcnkit("tune", *source, "--minutes", 0).out
    assert fcnkit("inspect", tmp_path / "fcn8s.tuned.onnx", "--json").json["precision"] == "fp32"
    first = [(tmp_path / f"fcn8s.tuned.{end}").read_bytes() for end in ("onnx", "pt", "png")]
    fcnkit("tune", *source, "--minutes", 0)
    kept = [(tmp_path / f"fcn8s.tuned.old1.{end}").read_bytes() for end in ("onnx", "pt", "png")]
    assert kept == first
    assert "also an input" in fcnkit("tune", *source, "-o", tmp_path / "fcn8s.onnx", status=2).err


@pytest.mark.parametrize("error", [RuntimeError("can't allocate memory"), KeyboardInterrupt()])
def test_no_memory_or_ctrl_c_keeps_the_best_so_far(error, source, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(search.Search, "explore", fail)
    done = fcnkit("tune", *source, "--engine", "cpu")
    assert f"stopped early ({str(error) or 'Ctrl-C'})" in done.err
    assert (tmp_path / "fcn8s.tuned.onnx").exists()


def test_unlabelled_images_have_their_share_of_an_epoch(shapes, tmp_path):
    dataset = read_dataset(DataOptions(shapes), ["train", "val"])
    draw_shapes(tmp_path / "more", {"frame": 60}, Size(70, 90), seed=7)
    paths = sorted((tmp_path / "more/JPEGImages").iterdir())
    examples = TrainingSet(dataset.splits["train"], Unlabelled(paths, [Size(70, 90)] * 60))
    batches = Batches(examples, dataset.spec, Recipe(batch_size=1), World(torch.device("cpu")))
    void = [bool((batch.labels == 255).all()) for batch in batches.epoch(1)]
    assert np.mean(void) == pytest.approx(2 / 3, abs=0.02)


def test_losing_a_stray_class_hides_no_loss():
    before, after = overlaps((0.9, 0.9, 0)), overlaps((0.8, 0.8, 0))
    before[:, 2, 2] = after[:, 1:, 2] = 0  # class 2 is in no truth, and only `before` predicts it
    assert Drop.between(before, after).miou == pytest.approx(0.1)


def test_the_validation_sample_has_no_copy_of_train_and_every_class(tmp_path, monkeypatch, caplog):
    def splits():
        return read_dataset(DataOptions(tmp_path), ["val", "train"]).splits.values()

    draw_shapes(tmp_path, {"train": 4, "val": 6}, Size(64, 96))
    shutil.copy(tmp_path / "JPEGImages/train000.jpg", tmp_path / "JPEGImages/val000.jpg")
    for number in range(6):  # class 3 is in val002 alone, and class 2 nowhere
        mask = Image.open(path := tmp_path / f"SegmentationClass/val00{number}.png")
        mask.paste(0, (0, 0, 96, 64))
        mask.paste(3 if number == 2 else 1, (0, 0, 20, 20))
        mask.save(path)
    monkeypatch.setattr(validation, "MAX_IMAGES", 3)
    monkeypatch.setattr(validation.log, "handlers", [caplog.handler])
    part = validation.validation_sample(*splits())
    assert [pair.image.stem[-1] for pair in part.pairs] == ["1", "2", "3", "5"]
    assert f"does not show {part.spec.classes[2]}," in caplog.text
    val, training = splits()
    assert len(validation.validation_sample(val.part(slice(1)), training)) == 1
    assert "most of val looks like train" in caplog.text
