import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from sklearn.metrics import accuracy_score, jaccard_score

from fcnkit import ModelSpec
from fcnkit.data.dataset import Dataset
from fcnkit.data.options import DataOptions
from fcnkit.measure.accuracy import score
from fcnkit.models import Checkpoint, load_model
from fcnkit.models.weights import weights_hash
from fcnkit.runtime.sizes import Size
from fcnkit.train.crops import Crops
from fcnkit.train.recipe import Recipe
from tests.helpers import fcnkit

QUICK = ["--epochs", 1, "--crop", "64x64", "--batch-size", 4]


def crops_of(shapes, **recipe):
    split = Dataset(shapes, DataOptions()).split("train")
    return Crops(split, ModelSpec(["a", "b", "c", "d"]), Recipe(**recipe))


def test_metrics_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    truths = [random.choice(np.uint8([0, 0, 1, 2, 255]), (n, 9)) for n in (5, 30)]
    guesses = [random.choice(np.uint8([0, 1, 4]), truth.shape) for truth in truths]
    ours = score(lambda guess: guess, zip(guesses, truths, strict=True), "abcde")
    truth, guess = np.concatenate(truths), np.concatenate(guesses)
    pair = truth[truth != 255], guess[truth != 255]
    assert ours.miou == pytest.approx(jaccard_score(*pair, average="macro"))
    assert ours.pixel_accuracy == pytest.approx(accuracy_score(*pair))
    assert ours.iou == pytest.approx(
        dict(zip("abce", jaccard_score(*pair, average=None), strict=True))
    )


def test_image_and_mask_are_cropped_together(shapes):
    mask = np.asarray(Image.open(shapes / "SegmentationClass/train000.png"))
    Image.fromarray((mask > 0) * np.uint8(255)).save(shapes / "JPEGImages/train000.jpg", "PNG")
    crops = crops_of(shapes, crop=Size(64, 64))
    torch.manual_seed(0)
    for _ in range(10):
        image, labels = crops[0]
        known = labels != 255
        assert ((image[0] > 110) == (labels > 0))[known].float().mean() > 0.97


def test_a_small_image_is_padded_with_void(shapes):
    image, labels = crops_of(shapes, crop=Size(96, 128), augment=False)[0]
    assert image.shape == (3, 96, 128)
    assert (labels != 255).sum() == 70 * 90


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
    stored = torch.load(path, weights_only=True)
    assert set(stored) == {"format", "architecture", "spec", "state_dict"}
    assert stored["spec"]["classes"] == ("background", "disc", "box", "triangle")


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
