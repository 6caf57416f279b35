import copy
import itertools
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from fcnkit import Segmenter
from fcnkit.core.sizes import Size
from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions
from fcnkit.data.shapes import draw_shapes
from fcnkit.data.unlabelled import Unlabelled
from fcnkit.export.convert import Converter
from fcnkit.export.int8.quantise import Int8Plan
from fcnkit.importers.module import ModuleSource
from fcnkit.measure.accuracy import Scores
from fcnkit.measure.drop import Drop
from fcnkit.models import Architecture, Checkpoint
from fcnkit.models.engine import TorchEngine
from fcnkit.train.batches import Batches
from fcnkit.train.distillation import recovery
from fcnkit.train.distillation.teachers import UnprunedTeacher
from fcnkit.train.distributed import World
from fcnkit.train.examples import TrainingSet
from fcnkit.train.prune import prune
from fcnkit.train.recipe import Recipe
from fcnkit.workflows.tune import search, trials, validation
from fcnkit.workflows.tune.trials import Budget
from tests.helpers import fcnkit, heavy, lively_checkpoint, training_split


@pytest.fixture
def small_crops(monkeypatch):
    monkeypatch.setattr(recovery, "BATCH_SIZE", 4)
    monkeypatch.setattr(recovery, "LARGEST_CROP", Size(64, 96))
    monkeypatch.setattr(search, "PRUNING_BATCHES", 8)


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
    before, budget = overlaps((0.5, 0.5, 0.04)), Budget(max_drop=1, max_class_drop=5)
    verdicts = [
        budget.allows(Drop.between(before, overlaps(after)))
        for after in ((0.5, 0.48, 0.04), (0.47, 0.47, 0.04), (0.6, 0.4, 0.04), (0.54, 0.5, 0))
    ]
    assert verdicts == [True, False, False, False]


@pytest.mark.parametrize("backbone", ["resnet18", "mobilenetv3", heavy("vgg16")])
def test_a_pruned_network_is_smaller_and_its_checkpoint_opens(backbone, tmp_path):
    checkpoint, inputs = (
        lively_checkpoint(Architecture(backbone=backbone)),
        torch.randn(2, 3, 64, 64),
    )
    before = sum(each.numel() for each in checkpoint.model.parameters())
    prune(checkpoint.model, 0.75, [inputs])
    checkpoint.save(tmp_path / "pruned.pt")
    loaded = Checkpoint.load(tmp_path / "pruned.pt").model
    assert (
        sum(each.numel() for each in loaded.parameters())
        < (0.9 if "mobile" in backbone else 0.8) * before
    )
    assert torch.equal(loaded(inputs), checkpoint.model(inputs))


def test_pruning_a_redundant_channel_changes_nothing():
    model, inputs = lively_checkpoint(Architecture()).model, torch.randn(8, 3, 128, 128)
    for block in (each for each in model.modules() if hasattr(each, "conv2")):
        for tensor in (block.conv1.weight, *block.bn1.state_dict().values()):
            if tensor.ndim:
                tensor.data[1::2] = tensor.data[::2]
    expected = model(inputs)
    prune(model, 0.5, [inputs])
    assert (model(inputs) - expected).abs().max() < 0.02 * expected.abs().max()


def test_distilling_brings_the_student_nearer(source, small_crops, monkeypatch):
    teacher, split = Checkpoint.load(source[0]), training_split(source[1])
    torch.manual_seed(0)
    crops = recovery.BlendedCrops(TrainingSet(split), teacher.spec, torch.device("cpu"))
    student, (unseen, _) = copy.deepcopy(teacher.model), next(crops)
    prune(student, 0.25, [next(crops)[0] for _ in range(4)])
    mismatch = UnprunedTeacher(teacher.model)
    before = mismatch(unseen, None, *student.backbone_and_scores(unseen))
    monkeypatch.setattr(recovery, "monotonic", itertools.count().__next__)  # a step is a second
    recovery.distil(student, teacher.model, crops, seconds=60)
    assert mismatch(unseen, None, *student.backbone_and_scores(unseen)) < 0.8 * before


def test_distilling_learns_from_the_masks_what_the_teacher_misses(source, small_crops, monkeypatch):
    teacher, split = Checkpoint.load(source[0]), training_split(source[1])
    torch.manual_seed(0)
    crops = recovery.BlendedCrops(TrainingSet(split), teacher.spec, torch.device("cpu"))
    teacher.model.score[-1].bias.data[1] -= 4
    student = copy.deepcopy(teacher.model)
    monkeypatch.setattr(recovery, "monotonic", itertools.count().__next__)
    recovery.distil(student, teacher.model, crops, seconds=30)
    before, after = (
        Scores.over(
            Segmenter(TorchEngine(each, teacher.spec)), split.part(slice(24))
        ).confusion.iou[1]
        for each in (teacher.model, student)
    )
    assert after > before + 0.02


def test_tune_writes_a_model_that_keeps_its_word(source, small_crops, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "PRUNING_STAGES", 1)
    void_crops = []

    def distil_briefly(student, teacher, crops, _):
        recovery.distil(student, teacher, crops, 2)
        void_crops.extend(bool((mask == 255).all()) for _ in range(25) for mask in next(crops)[1])

    monkeypatch.setattr(search, "distil", distil_briefly)
    monkeypatch.setattr(recovery, "FAINT_BLEND", 1)  # so that only unlabelled crops are void
    # Latency decides nothing here: each trial that fits replaces the last.
    monkeypatch.setattr(search, "WORTHWHILE", np.inf)
    draw_shapes(tmp_path / "more", {"frame": 30}, Size(128, 192), seed=7)
    options = ["--max-drop", 10, "--engine", "cpu", "--unlabelled", tmp_path / "more/JPEGImages"]
    done = fcnkit("tune", *source, *options, "--json")
    assert "unlabelled images" in done.err
    assert any(void_crops)
    report = done.json
    model, weights, plot = (tmp_path / f"fcn8s.tuned.{end}" for end in ("onnx", "pt", "png"))
    chosen = report["chosen"]
    assert (chosen["settings"]["precision"], chosen["settings"]["pruned"]) == ("int8", 0.25)
    assert fcnkit("eval", model, source[1], "--json").json["miou"] == pytest.approx(chosen["miou"])
    assert report["trials"][0]["miou"] - chosen["miou"] <= 0.1
    assert fcnkit("verify", model, "--reference", weights, "--json").json["passed"]
    assert Image.open(plot).width > 500


def test_tune_picks_the_fastest_model_that_fits(source, monkeypatch):
    """The clock is scripted, so that the fastest fit is neither the last nor the smallest tried."""
    evaluate, milliseconds = trials.Evaluator.evaluate, iter([10, 9, 4, 6, 1])

    def timed(self, engine, settings):
        trial = evaluate(self, engine, settings)
        time = next(milliseconds, 8)
        self.trials[-1] = replace(trial, milliseconds=time, fits=time != 1)
        return self.trials[-1]

    monkeypatch.setattr(trials.Evaluator, "evaluate", timed)
    monkeypatch.setattr(search, "PRUNING_STAGES", 0)
    report = fcnkit("tune", *source, "--engine", "cpu", "--json").json
    assert [each["milliseconds"] for each in report["trials"][:5]] == [10, 9, 4, 6, 1]
    assert report["chosen"] == report["trials"][2]
    spec = Segmenter(report["files"][0], "cpu").spec
    assert (spec.precision, spec.max_side) == ("int8", report["chosen"]["settings"]["max_side"])


def test_with_nothing_faster_it_writes_the_plain_export(source, tmp_path):
    assert "plain export" in fcnkit("tune", *source, "--minutes", 0).out
    assert fcnkit("inspect", tmp_path / "fcn8s.tuned.onnx", "--json").json["precision"] == "fp32"
    first = [(tmp_path / f"fcn8s.tuned.{end}").read_bytes() for end in ("onnx", "pt", "png")]
    fcnkit("tune", *source, "--minutes", 0)
    kept = [(tmp_path / f"fcn8s.tuned.old1.{end}").read_bytes() for end in ("onnx", "pt", "png")]
    assert kept == first
    assert "also an input" in fcnkit("tune", *source, "-o", tmp_path / "fcn8s.onnx", status=2).err


def test_running_out_of_memory_keeps_the_best_so_far(source, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(search.Search, "_explore", fail)
    assert "stopped early (CUDA out of memory)" in fcnkit("tune", *source).err
    assert (tmp_path / "fcn8s.tuned.onnx").exists()


def test_small_images_are_distilled_in_small_crops_and_unlabelled_ones_in_their_share(
    shapes, tmp_path
):
    dataset = read_dataset(DataOptions(shapes), ["train", "val"])
    draw_shapes(tmp_path / "more", {"frame": 60}, Size(70, 90), seed=7)
    paths = sorted((tmp_path / "more/JPEGImages").iterdir())
    examples = TrainingSet(dataset.splits["train"], Unlabelled(paths, [Size(70, 90)] * 60))
    inputs, _ = next(recovery.BlendedCrops(examples, dataset.spec, torch.device("cpu")))
    assert inputs.shape[2:] == (96, 96)
    batches = Batches(examples, dataset.spec, Recipe(batch_size=1), World(torch.device("cpu")))
    void = [bool((batch.labels == 255).all()) for batch in batches.epoch(1)]
    assert np.mean(void) == pytest.approx(2 / 3, abs=0.02)


def test_the_most_sensitive_layer_is_found(source):
    checkpoint, split = Checkpoint.load(source[0]), training_split(source[1])
    block = checkpoint.model.backbone.layer2[1]
    block.bn1.bias.data[0], block.conv2.weight.data[:, 0] = 1e5, 0  # ruins the range between them
    converter = Converter(ModuleSource(checkpoint.model, checkpoint.spec))
    ranked = converter.by_sensitivity([pair.image for pair in split.pairs[:8]], "cpu")
    assert set(ranked[:2]) == set(list(Int8Plan(converter._plain, "cpu").layers)[8:10])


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
