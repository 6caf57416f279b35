import shutil

import numpy as np
import pytest
from PIL import Image

from fcnkit import InputError, ModelSpec
from fcnkit.data.dataset import Dataset
from fcnkit.data.legend import parse_classes
from fcnkit.data.options import DataOptions
from fcnkit.data.shapes import CLASSES
from fcnkit.models import Checkpoint
from fcnkit.runtime.segmentation import palette_image
from fcnkit.runtime.voc import VOC_CLASSES, VOC_COLOURS
from tests.helpers import fcnkit, real_data

LABELS = np.tile(np.uint8([0, 1, 2, 3, 255, 0]), (70, 15))
FORMS = {
    "palette": palette_image(LABELS, VOC_COLOURS[:4]),
    "grey": Image.fromarray(LABELS),
    "16-bit": Image.fromarray(LABELS.astype(np.uint16)),
    "rgb": palette_image(LABELS, VOC_COLOURS[:4]).convert("RGB"),
    "rgba": palette_image(LABELS, VOC_COLOURS[:4]).convert("RGBA"),
}


def first_mask(folder):
    return folder / "SegmentationClass/train000.png"


def training_split(folder, **options):
    return Dataset(folder, DataOptions(**options)).split("train")


def test_voc_colours_are_the_published_ones():
    assert [VOC_COLOURS[label] for label in (1, 15, 20, 255)] == [
        (128, 0, 0), (192, 128, 128), (0, 64, 128), (224, 224, 192),
    ]  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_every_mask_form_gives_the_same_labels(shapes, form):
    FORMS[form].save(first_mask(shapes))
    assert np.array_equal(training_split(shapes)[0][1], LABELS)


def test_ignore_index_becomes_void(shapes):
    Image.fromarray(np.minimum(LABELS, 9)).save(first_mask(shapes))
    assert np.array_equal(training_split(shapes, ignore_index=9)[0][1], LABELS)


def test_lists_as_people_save_them(shapes):
    (shapes / "ImageSets/Segmentation/train.txt").write_bytes(
        b"\xef\xbb\xbftrain001 \r\n\r\n  train000\t\r\n"
    )
    (shapes / "class_names.txt").write_bytes("\ufeffsol \r\n\r\ncafé\r\n a b\r\nd".encode())
    (shapes / "JPEGImages/train001.jpg").rename(shapes / "JPEGImages/train001.JPG")
    (shapes / "JPEGImages/._train001.jpg").write_text("junk")
    dataset = Dataset(shapes, DataOptions())
    assert [pair.image.name for pair in dataset.split("train").pairs] == [
        "train001.JPG",
        "train000.jpg",
    ]
    assert dataset.stated_classes == ("sol", "café", "a b", "d")


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.open(path).save(path, exif=exif)


SPOILERS = {
    r"colour \(1, 2, 3\)": lambda mask: Image.new("RGB", (90, 70), (1, 2, 3)).save(mask),
    "class id 7": lambda mask: Image.new("L", (90, 70), 7).save(mask),
    "class id 300": lambda mask: Image.new("I;16", (90, 70), 300).save(mask),
    "its image's size": lambda mask: Image.new("L", (70, 90)).save(mask),
    "JPEG": lambda mask: Image.new("L", (90, 70)).save(mask, "JPEG"),
    "one palette": lambda mask: palette_image(LABELS, VOC_COLOURS[:4][::-1]).save(mask),
    "EXIF orientation 3": lambda mask: turned(mask.parent.parent / "JPEGImages/train000.jpg"),
    "no picture of that name": lambda mask: mask.unlink(),
    "share a name": lambda mask: shutil.copy(mask, mask.with_suffix(".bmp")),
    "whole copy": lambda mask: mask.write_bytes(mask.read_bytes()[:-80]),
}


@pytest.mark.parametrize("cause", SPOILERS)
def test_a_doubtful_mask_stops_with_its_cause_and_name(shapes, cause):
    SPOILERS[cause](first_mask(shapes))
    with pytest.raises(InputError, match=cause) as refusal:
        Dataset(shapes, DataOptions()).split_for("train", ModelSpec(CLASSES))
    assert "train000" in str(refusal.value)


def revalued(shapes, values):
    """The data set with no class file and other mask values, and its first mask as it was."""
    before = np.asarray(Image.open(first_mask(shapes)))
    (shapes / "class_names.txt").unlink()
    for path in (shapes / "SegmentationClass").iterdir():
        Image.fromarray(np.uint16(values)[np.asarray(Image.open(path))]).save(path)
    return before


@pytest.mark.parametrize("values", [[0, 255, 255, 255], [0, 85, 170, 255]])
def test_objects_marked_255_are_not_silently_ignored(shapes, values):
    revalued(shapes, values)
    assert "--ignore-index -1" in fcnkit("train", shapes, "-o", shapes / "m.pt", status=2).err
    dataset = Dataset(shapes, DataOptions(ignore_index=-1))
    spec = dataset.spec([dataset.split("train")])
    assert spec.label_ids == tuple(sorted(set(values)))
    later = Dataset(shapes, DataOptions()).split_for("val", spec)  # as `eval`, with no option
    assert later[0][1].max() == len(spec.classes) - 1


def test_sparse_ids_are_renumbered_and_the_map_is_stored(shapes):
    before, model = revalued(shapes, [0, 10, 300, 7000]), shapes / "m.pt"
    fcnkit("train", shapes, "-o", model, "--no-pretrained", "--epochs", 1, "--crop", "64x64")
    spec = Checkpoint.load(model).spec
    assert spec.classes == ("background", "class10", "class300", "class7000")
    assert np.array_equal(Dataset(shapes, DataOptions()).split_for("train", spec)[0][1], before)


def test_unnamed_classes_are_numbered_and_a_small_gap_is_kept(shapes):
    revalued(shapes, [0, 1, 3, 3])
    dataset = Dataset(shapes, DataOptions())
    spec = dataset.spec([dataset.split("train")])
    assert (spec.classes, spec.label_ids) == (("background", "class1", "class2", "class3"), None)


def test_the_classes_option(shapes):
    assert parse_classes("4") == 4
    assert parse_classes("sky, sea") == ("sky", "sea")
    assert parse_classes(str(shapes / "class_names.txt"))[1] == "disc"
    for bad, rule in (
        ("256", "2 to 255"),
        ("a,a", "twice"),
        ("a,,b", "empty"),
        ("x.txt", "a file"),
    ):
        with pytest.raises(InputError, match=rule):
            parse_classes(bad)


def test_real_voc():
    dataset = Dataset(real_data("voc-subset"), DataOptions())
    split = dataset.split("val")
    assert (len(split), sorted(split.values)) == (161, list(range(21)))
    assert dataset.spec([split]).classes == VOC_CLASSES


def test_an_extra_first_line_never_shifts_the_names(tmp_path):
    (tmp_path / "labels.txt").write_text("__ignore__\n_background_\ncat\n")
    assert parse_classes(str(tmp_path / "labels.txt")) == ("_background_", "cat")
    (tmp_path / "labels.txt").write_text("# classes\nbackground\ncat\n")
    with pytest.raises(InputError, match="shift the ids"):
        parse_classes(str(tmp_path / "labels.txt"))
