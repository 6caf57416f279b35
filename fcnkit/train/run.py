"""One training run, from a data folder to a checkpoint."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fcnkit.data.dataset import DataOptions, Dataset, Split
from fcnkit.measure.accuracy import Accuracy, score
from fcnkit.models import FCN, Architecture, Checkpoint
from fcnkit.models.engine import TorchEngine, best_device
from fcnkit.models.weights import load_imagenet_weights
from fcnkit.runtime.errors import InputError
from fcnkit.runtime.files import check_output
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.runtime.spec import ModelSpec
from fcnkit.train.loop import fit
from fcnkit.train.recipe import Recipe, fastest_dtype

VALIDATIONS = 4  # in a run; on a CPU each costs about half an epoch

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Trained:
    path: Path
    accuracy: Accuracy | None  # of the last weights on `val`, if the data has that split
    earlier_model: Path | None  # where the file that had this name went


def train(
    data: Path,
    output: Path,
    architecture: Architecture,
    recipe: Recipe,
    data_options: DataOptions,
    *,
    weights: Path | None = None,
    max_side: int | None = None,
) -> Trained:
    """`weights` is a file of ImageNet weights, to use instead of the hub's."""
    check_output(output, (".pt", ".pth"), *([weights] if weights else []))
    if weights and not recipe.pretrained:
        raise InputError("--weights and --no-pretrained contradict each other; drop one")
    training, validation, spec = _read_data(data, data_options)

    torch.manual_seed(recipe.seed)
    checkpoint = Checkpoint(FCN(architecture, len(spec.classes)), replace(spec, max_side=max_side))
    if recipe.pretrained:
        load_imagenet_weights(checkpoint.model.backbone, weights)
    device = best_device()
    number_type = str(fastest_dtype(device)).removeprefix("torch.")
    log.info("training %s on %s in %s", architecture, device, number_type)

    accuracy, interval = None, -(-recipe.epochs // VALIDATIONS)
    for epoch in fit(checkpoint, training, recipe, device):
        line = (
            f"epoch {epoch.number}/{recipe.epochs}: loss {epoch.loss:.3f}, "
            f"pixel accuracy {epoch.pixel_accuracy:.1%}, mIoU {epoch.miou:.1%}"
        )
        if epoch.number == recipe.epochs:  # first, so that nothing in `val` can cost the run
            earlier_model = checkpoint.save_keeping_the_old(output)
        if validation and (recipe.epochs - epoch.number) % interval == 0:
            accuracy = _validate(checkpoint, validation)
            line += f"; val: pixel accuracy {accuracy.pixel_accuracy:.1%}, mIoU {accuracy.miou:.1%}"
        log.info("%s", line)
    return Trained(output, accuracy, earlier_model)


def _read_data(data: Path, options: DataOptions) -> tuple[Split, Split | None, ModelSpec]:
    dataset = Dataset(data, options)
    training = dataset.split("train")
    validation = dataset.split("val") if "val" in dataset.layout.splits else None
    spec = dataset.spec([training, validation] if validation else [training])
    training, classes = training.labelled_as(spec), spec.classes
    validation = validation.labelled_as(spec) if validation else None
    if spec.label_ids:
        log.info(
            "the mask values %s become the class ids 0 to %d", spec.label_ids, len(classes) - 1
        )
    log.info(
        "%s: %d training images, %s; %d classes: %s",
        dataset.layout.root,
        len(training),
        f"{len(validation)} validation images" if validation else "no val split to validate on",
        len(classes),
        ", ".join(classes),
    )
    return training, validation, spec


def _validate(checkpoint: Checkpoint, split: Split) -> Accuracy:
    segment = Segmenter(TorchEngine(checkpoint.model, checkpoint.spec))
    return score(lambda image: segment(image).mask, split, checkpoint.spec.classes)
