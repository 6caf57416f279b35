"""`train --unlabelled`, with a tiny untrained DINOv2: colour tells the drawn classes apart."""

import copy
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional
from transformers import Dinov2Config, Dinov2Model

from fcnkit.core.errors import InputError, SetupError
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.data.dataset import read_dataset
from fcnkit.data.options import DataOptions
from fcnkit.data.shapes import draw_shapes
from fcnkit.data.unlabelled import gather_unlabelled
from fcnkit.models import FCN, Architecture, Checkpoint, Network, dinov2, load_model
from fcnkit.models.hybrid import Hybrid
from fcnkit.models.weights import weights_hash
from fcnkit.train import resume
from fcnkit.train.batches import Batches
from fcnkit.train.distillation import loss, pseudo_labels, targets
from fcnkit.train.distillation.pseudo_labels import STUDENT, Distillation
from fcnkit.train.distillation.teacher import teacher_for
from fcnkit.train.distributed import World
from fcnkit.train.examples import TrainingSet
from fcnkit.train.loop import Trainer
from fcnkit.train.recipe import Recipe
from fcnkit.train.start import Start
from tests.helpers import enlivened, fcnkit, skip_with_a_gpu, training_split, write_video


def tiny_dinov2(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1, "mlp_ratio": 1}
    model = Dinov2Model(Dinov2Config(**sizes, patch_size=14, image_size=56))
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("FCNKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("fcnkit.train.run._Run._collapse", lambda *_: None)
    monkeypatch.setattr("fcnkit.train.recipe.MAX_EPOCHS", 12)
    draw_shapes(tmp_path / "data", {"train": 8, "val": 3}, Size(64, 96))
    draw_shapes(tmp_path / "more", {"frame": 6}, Size(64, 96), seed=1)
    return tmp_path / "data", tmp_path / "more/JPEGImages"


def test_the_cache_resuming_and_a_planted_val_image(data, tmp_path, monkeypatch):
    skip_with_a_gpu()  # where some gradients are summed in no fixed order
    planted = Image.open(data[0] / "JPEGImages/val001.jpg").resize((144, 96))
    planted.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(data[1] / "other.jpg", quality=50)
    before = sorted(tmp_path.glob("[dm]*/**/*"))
    arguments = [
        "train",
        data[0],
        "--unlabelled",
        data[1],
        "--teacher",
        tiny_dinov2(tmp_path / "t"),
    ]
    arguments += ["--no-pretrained", "--epochs", 2, "-o"]
    log = fcnkit(*arguments, tmp_path / "whole.pt").err
    assert "6 unlabelled images; left out 1 that are in val" in log
    assert (
        log.index("training the teacher")
        < log.index("on enlarged images: mIoU")
        < log.index("looked at 17 images")
        < log.index("epoch 1")
    )
    assert "6 model-labelled" in (tmp_path / "whole.html").read_text()
    assert sorted(tmp_path.glob("[dm]*/**/*")) == before

    def stop(stored, path, kind, write=resume.write_tensors):
        write(stored, path, kind)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(resume, "write_tensors", stop)
        log = fcnkit(*arguments, tmp_path / "parts.pt", status=130).err
    assert "looked at 0 images" in log
    assert "training the teacher" not in log
    next((tmp_path / "cache").rglob("*.npz")).write_text("damaged")
    assert "looked at 1 images" in fcnkit(*arguments, tmp_path / "parts.pt", "--resume").err
    assert (
        len({weights_hash(load_model(tmp_path / f"{name}.pt")) for name in ("whole", "parts")}) == 1
    )


def blind_teacher(folder, classes):
    """Its score layers are all zero."""
    spec = ModelSpec(classes)
    Checkpoint(Hybrid(Architecture(backbone="dinov2", depth=1), len(classes)), spec).save(folder)
    return folder


def test_a_teacher_that_cannot_help_stops_the_run(data, tmp_path, checkpoint):
    classes = training_split(data[0]).spec.classes
    for teacher, status, words in (
        (blind_teacher(tmp_path / "blind.pt", classes), 1, "too weak to help"),
        (blind_teacher(tmp_path / "other.pt", classes[::-1]), 2, "in the same order"),
        (checkpoint, 2, "must be a dinov2 network"),
    ):
        options = ["--teacher", teacher, "--no-pretrained", "-o", tmp_path / "m.pt"]
        assert words in fcnkit("train", data[0], *options, status=status).err
    assert list(tmp_path.glob("m.*")) == []
    options = ["--teacher", tmp_path / "blind.pt", "-o", tmp_path / "blind.pt"]
    assert "also an input" in fcnkit("train", data[0], *options, status=2).err


def test_a_mended_mask_needs_a_new_teacher(data, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "run", lambda self: self.result)

    def teachers():
        split = training_split(data[0])
        torch.manual_seed(0)
        network = Hybrid(Architecture(backbone="dinov2", depth=1), 4)
        teacher_for(Checkpoint(network, split.spec), None, split, World(torch.device("cpu")))
        return len(list((tmp_path / "cache/teachers").iterdir()))

    assert [teachers(), teachers()] == [1, 1]
    path = data[0] / "SegmentationClass/train000.png"
    Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    assert teachers() == 2


def test_the_default_network_goes_on_from_its_own_teacher(data, tmp_path, monkeypatch):
    monkeypatch.setattr(dinov2, "DEPTH", 1)
    config = Dinov2Config(
        hidden_size=384, num_hidden_layers=1, num_attention_heads=6, image_size=518
    )
    Dinov2Model(config).save_pretrained(tmp_path / "weights")
    options = ["--weights", tmp_path / "weights", "--unlabelled", data[1], "--epochs", 1]
    log = fcnkit("train", data[0], *options, "--lr", 1e-9, "-o", tmp_path / "m.pt").err
    (cached,) = (tmp_path / "cache/teachers").glob("*.pt")
    student, teacher = load_model(tmp_path / "m.pt"), torch.load(cached)
    assert "-dinov2-bilinear for 1 epochs" in log
    assert teacher["skip.residual.weight"].abs().max() > 0.01
    assert torch.allclose(student.skip.residual.weight, teacher["skip.residual.weight"], atol=1e-5)
    fcnkit("train", data[0], *options, "-o", tmp_path / "moved.pt")
    before, after = student.backbone, load_model(tmp_path / "moved.pt").backbone
    assert torch.equal(before.patches.weight, after.patches.weight)
    assert not torch.allclose(before.blocks[-1].fc1.weight, after.blocks[-1].fc1.weight, atol=1e-6)


@pytest.mark.parametrize("size", [(64, 96), (70, 150), (200, 33)])
def test_an_image_that_is_looked_at_in_pieces_keeps_its_places(size, data, monkeypatch):
    class Brightness(Network):
        """Class 1 where the image is bright."""

        def backbone_and_scores(self, image):
            level = functional.avg_pool2d(image.mean(dim=1, keepdim=True), 8) * self.gain
            return {32: functional.avg_pool2d(image, 32).repeat(1, 2, 1, 1)}, torch.cat(
                [-level, level], 1
            )

    monkeypatch.setattr(targets, "PIECE", 64)
    network = Brightness(Architecture())
    network.gain = torch.nn.Parameter(torch.tensor(9.0))
    truth = np.zeros(size, np.uint8)
    truth[size[0] // 2 :, size[1] // 3 :] = 1
    cache = targets.TargetCache(Checkpoint(network, ModelSpec(["a", "b"])), torch.device("cpu"))
    entry = cache.entry(np.repeat(255 * truth[..., None], 3, axis=2))
    assert np.mean(targets.read_labels(entry, Size(*size)) == truth) > 0.95
    planes = targets.read_planes(entry)
    assert planes.shape == (5, round(size[0] / 16), round(size[1] / 16))
    assert planes[1, -1, -1] > 0 > planes[1, 0, 0]


def test_a_videos_still_frames_are_skipped(data, tmp_path):
    shutil.copy(data[0] / "JPEGImages/val000.jpg", data[1])
    frames = np.array([Image.open(path) for path in sorted(data[1].iterdir())]).repeat(3, axis=0)
    video = write_video(tmp_path / "v.mp4", frames, range(0, 300 * len(frames), 300))
    found = gather_unlabelled(video, read_dataset(DataOptions(data[0]), ["train", "val"]))
    assert (len(found.paths), sorted(found.left_out.values())) == (6, [3, 12])


def test_the_teachers_features_follow_each_crop(data):
    """With the masks' own one-hot planes as features, they must come out as the crops' labels."""
    dataset = read_dataset(DataOptions(data[0]), ["train", "val"])
    split = dataset.splits["train"]

    class Echo(TrainingSet):
        def teacher_targets(self, index):
            return torch.tensor(split[index][1] == np.arange(4)[:, None, None]).float()

    echo, recipe = Echo(split), Recipe(preset=STUDENT)
    batches = Batches(echo, split.spec, recipe, World(torch.device("cpu")))
    for epoch in range(3):
        ((_, labels, planes),) = batches.epoch(epoch)
        centres = labels[:, 8::16, 8::16]
        assert (planes[:, :-1].argmax(dim=1) == centres)[centres != 255].float().mean() > 0.96
        assert torch.equal(planes[:, -1] == 0, centres == 255)


def test_the_student_follows_the_teacher_then_fine_tunes_its_head_and_resumes(
    data, tmp_path, monkeypatch
):
    skip_with_a_gpu()
    monkeypatch.setattr("fcnkit.train.recipe.SAFE_PASSES", 0)
    monkeypatch.setattr("fcnkit.train.recipe.SAFE_STEPS", 1)
    dataset, world = (
        read_dataset(DataOptions(data[0]), ["train", "val"]),
        World(torch.device("cpu")),
    )
    start = Checkpoint(enlivened(FCN(Architecture(), 4)), dataset.spec)
    taught, _ = pseudo_labels.pseudo_label(
        dataset, Distillation(data[1], str(tiny_dinov2(tmp_path / "t"))), start, world
    )
    recipe = Recipe(epochs=4, preset=STUDENT)
    teacher = taught.loss_for(start.model)
    whole, resumed = (
        Trainer(copy.deepcopy(start), taught, recipe, world, copy.deepcopy(teacher))
        for _ in range(2)
    )
    losses = [whole.run_epoch(number).loss for number in range(1, 5)]
    resumed.restore(copy.deepcopy(whole.state()))
    head_only = [each.run_epoch(5).loss for each in (whole, resumed)]
    assert losses[-1] < losses[0] - loss.FEATURE_WEIGHT / 10  # more than the masks' whole loss
    assert head_only[0] < losses[-1] / 2  # distillation has stopped
    assert weights_hash(resumed.result) == weights_hash(whole.result)
    for stride, is_fixed in ((8, True), (16, False)):
        hashes = {
            weights_hash(each.backbone.up_to(stride)) for each in (start.trainable, whole.result)
        }
        assert (len(hashes) == 1) == is_fixed


def test_test_images_and_the_frames_around_a_held_out_one_are_left_out(data):
    draw_shapes(data[0], {"test": 1}, Size(64, 96), seed=2)
    shutil.copy(data[0] / "JPEGImages/test000.jpg", data[1] / "a.jpg")
    scene = np.array(Image.open(data[0] / "JPEGImages/val000.jpg"))
    for number, shift in enumerate((-6, 0, 6)):
        Image.fromarray(np.roll(scene, shift, axis=1)).save(data[1] / f"pan{number}.png")
    found = gather_unlabelled(data[1], read_dataset(DataOptions(data[0]), ["train", "val"]))
    assert [path.stem for path in found.paths] == [f"frame00{number}" for number in range(6)]


def test_large_frames_are_shrunk_to_the_labelled_images_size(data, tmp_path):
    draw_shapes(tmp_path / "large", {"frame": 1}, Size(270, 480), seed=3)
    dataset = read_dataset(DataOptions(data[0]), ["train", "val"])
    found = gather_unlabelled(tmp_path / "large/JPEGImages", dataset)
    image, mask = TrainingSet(dataset.splits["train"], found)[-1]
    assert image.shape[:2] == mask.shape == (54, 96)
    assert "1 shrunk" in str(found)

    fingerprints = set()  # by which --resume knows its teacher
    for name in ("one.pt", "other.pt"):
        teacher = Checkpoint.load(blind_teacher(tmp_path / name, dataset.spec.classes))
        cache = targets.TargetCache(teacher, torch.device("cpu"), zoom=1)
        taught = pseudo_labels.PseudoLabelled.by(
            cache, teacher.model, dataset.splits["train"], found
        )
        assert taught.teacher_targets(-1).shape[1:] == (round(54 / 16), 96 / 16)
        fingerprints.add(taught.fingerprint)
    assert len(fingerprints) == 2


def test_no_unlabelled_image_is_shrunk_where_a_pixel_keeps_its_size(data, tmp_path):
    dataset, folder = read_dataset(DataOptions(data[0]), ["train", "val"]), tmp_path / "large"
    draw_shapes(folder, {"near": 1}, Size(100, 180), seed=3)
    assert gather_unlabelled(folder / "JPEGImages", dataset, "pixel").sizes == [(100, 180)]
    draw_shapes(folder, {"scene": 1}, Size(270, 480), seed=4)
    with pytest.raises(InputError, match=r"scene000.* pieces about 96 pixels"):
        gather_unlabelled(folder / "JPEGImages", dataset, "pixel")


def test_a_long_unpadded_series_loses_all_frames_of_a_held_out_scene(data):
    scene = np.array(Image.open(data[0] / "JPEGImages/val000.jpg"))
    random = np.random.default_rng(0)
    for number in range(80, 121):
        shift = (-1) ** number * 6 * (number != 100)
        frame = np.roll(scene, shift, axis=1)
        Image.fromarray(frame).save(data[1] / f"shot{number}.png")
    others = [f"shot{number}" for number in range(1000, 1010)]  # by letters, these follow shot100
    for name in others:
        Image.fromarray(random.integers(0, 256, scene.shape, np.uint8)).save(
            data[1] / f"{name}.png"
        )
    found = gather_unlabelled(data[1], read_dataset(DataOptions(data[0]), ["train", "val"]))
    assert [path.stem for path in found.paths][6:] == others


def test_a_students_rate_follows_the_size_of_its_weights():
    def backbone_rate(model):
        groups = model.parameter_groups(pretrained=True, half_rate_stride=0)
        return Recipe().optimiser(groups, 10, 0)[0].param_groups[0]["initial_lr"]

    spec = ModelSpec(["a", "b"])
    try:
        plain, student = (
            Start().checkpoint(Architecture(), spec, None, pretrained=True, as_student=each).model
            for each in (False, True)
        )
    except SetupError as error:
        pytest.skip(str(error))
    assert backbone_rate(plain) == pytest.approx(1e-4)
    assert backbone_rate(student) == pytest.approx(5e-4, rel=0.1)
