"""What fcnkit reads from a saved processor or pipeline, against what that library does."""

import json

import numpy as np
import pytest
import torch
import transformers

from benchmarks.their_models import albumentations, prepared
from fcnkit import InputError, ModelSpec
from fcnkit.core.images.arrays import resize_image
from fcnkit.export import ImportOptions
from fcnkit.importers.pretrained.albumentations_file import read_albumentations
from fcnkit.importers.pretrained.folder import Folder
from fcnkit.importers.pretrained.image_processor import read_processor
from fcnkit.models.reference import standardise
from fcnkit.workflows.tiny_model import noise

pytestmark = pytest.mark.filterwarnings("ignore")

SIZE = {"height": 48, "width": 64}
# Each channel has its own level, and a little noise tells one filter from another.
IMAGE = noise((110, 150), 0) // 8 + np.uint8([10, 110, 220])


def read(processor, folder):
    processor.save_pretrained(folder)
    if isinstance(processor, albumentations.Compose):
        return read_albumentations(Folder(folder))
    return read_processor(Folder(folder), "segformer")


def read_settings(folder, model_type, **settings):
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return read_processor(Folder(folder), model_type)


def assert_same_input(found, processor):
    found.check(ImportOptions(), "the folder")
    spec = ModelSpec(["a", "b"], **found.normalisation._asdict())
    resized = torch.tensor(resize_image(IMAGE, found.size, found.resample))
    ours = standardise(resized.permute(2, 0, 1)[None], spec)
    levels = 255 * np.array(spec.std)[:, None, None] * (ours - prepared(processor, IMAGE)).numpy()
    assert np.abs(levels).max() < 2.1
    assert abs(levels.mean()) < 0.3


def pipeline(*steps):
    return albumentations.Compose(list(steps))


RESIZE = albumentations.Resize(48, 64)
BYTES = {"mean": (123.7, 116.3, 103.5), "std": (58.4, 57.1, 57.4), "max_pixel_value": 1}


@pytest.mark.parametrize(
    "processor",
    [
        transformers.SegformerImageProcessor(size=SIZE),
        transformers.SegformerImageProcessor(size=SIZE, do_normalize=False, resample=3),
        transformers.SegformerImageProcessor(size=SIZE, rescale_factor=1 / 127.5, image_mean=1),
        transformers.SegformerImageProcessor(
            size=SIZE, do_rescale=False, image_mean=BYTES["mean"], image_std=BYTES["std"]
        ),
        transformers.MobileViTImageProcessor(size=SIZE, crop_size=SIZE),
        transformers.MobileViTImageProcessor(
            size=SIZE, crop_size=SIZE, do_flip_channel_order=False
        ),
        transformers.DPTImageProcessor(size=SIZE),
        pipeline(RESIZE, albumentations.Normalize()),
        pipeline(
            pipeline(RESIZE), albumentations.Normalize(**BYTES), albumentations.ToTensorV2(p=0)
        ),
    ],
    ids=lambda processor: type(processor).__name__,
)
def test_the_network_gets_the_same_input(processor, tmp_path):
    assert_same_input(read(processor, tmp_path), processor)


def test_older_spellings(tmp_path):
    old = {"feature_extractor_type": "SegformerFeatureExtractor", "size": 64, "resample": 2}
    found = read_settings(tmp_path, "segformer", **old, reduce_labels=True)
    assert found.reduces_labels
    assert_same_input(found, transformers.SegformerImageProcessor(size={"height": 64, "width": 64}))
    old = {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 544, "crop_size": 512}
    for flips, channels in ((True, "bgr"), (False, "rgb")):
        found = read_settings(tmp_path, "mobilevit", **old, do_flip_channels=flips)
        assert found.normalisation == ((0, 0, 0), (1, 1, 1), channels)
    found.check(ImportOptions(), "the folder")
    size, (note,) = found.chosen_size(ImportOptions())
    assert size == (512, 512)
    assert "in place of the processor's centre crop" in note
    assert found.chosen_size(ImportOptions(resize="none"))[0] is None


@pytest.mark.parametrize(
    ("processor", "option"),
    [
        (transformers.MobileViTImageProcessor(size={"shortest_edge": 512}), "resize"),
        (transformers.DPTImageProcessor(keep_aspect_ratio=True), "resize"),
        (transformers.SegformerImageProcessor(resample=0), "resize"),
        (transformers.SegformerImageProcessor(do_rescale=False), "mean"),
        (pipeline(albumentations.LongestMaxSize(64), albumentations.Normalize()), "resize"),
        (pipeline(RESIZE), "mean"),
        (pipeline(RESIZE, albumentations.ToGray(p=1), albumentations.Normalize()), "mean"),
        (pipeline(albumentations.Normalize(normalization="image")), "mean"),
    ],
)
def test_a_step_that_is_not_reproduced_needs_an_option(processor, option, tmp_path):
    found = read(processor, tmp_path)
    with pytest.raises(InputError, match=f"does not reproduce that. Give --{option}"):
        found.check(ImportOptions(), "the folder")
    found.check(ImportOptions(**{option: {"resize": "64x64", "mean": "imagenet"}[option]}), "it")
