"""What masks mean, what is refused, and what `check` says."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

from fcnkit import InputError, ModelSpec
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOC_COLOURS
from fcnkit.data.dataset import read_dataset, read_for_scoring
from fcnkit.data.labels.class_file import parse_classes
from fcnkit.data.options import DataOptions
from fcnkit.data.shapes import CLASSES, draw_shapes
from fcnkit.data.warnings import suggested_max_side
from fcnkit.runtime.segmentation import palette_image
from fcnkit.workflows.tiny_model import noise
from tests.helpers import fcnkit, training_split

LABELS = np.tile(np.uint8([0, 1, 2, 3, 255, 0]), (70, 15))


def first_mask(folder):
    return folder / "SegmentationClass/train000.png"


def change_masks(folder, change, keep_names=False):
    """Returns the first mask as it was."""
    before = np.asarray(Image.open(first_mask(folder)))
    if not keep_names:
        (folder / "class_names.txt").unlink()
    for path in sorted((folder / "SegmentationClass").iterdir()):
        change(np.asarray(Image.open(path))).save(path)
    return before


def revalued(values):
    return lambda labels: Image.fromarray(np.uint16(values)[labels])


def flat_set(folder, images, mask=None):
    for name, image in images.items():
        labels = np.tri(*image.shape[:2], dtype=np.uint8) if mask is None else mask
        for part, pixels in (("images", image), ("masks", labels)):
            (folder / part).mkdir(exist_ok=True, parents=True)
            Image.fromarray(pixels).save(folder / part / f"{name}.png", compress_level=1)
    return DataOptions(folder)


def test_voc_colours_are_the_published_ones():
    assert [VOC_COLOURS[label] for label in (1, 15, 20, 255)] == [
        (128, 0, 0), (192, 128, 128), (0, 64, 128), (224, 224, 192),
    ]  # fmt: skip


@pytest.mark.parametrize("mode", ["P", "RGB", "RGBA"])
def test_vocs_void_colour_is_void(shapes, mode):
    palette_image(LABELS, VOC_COLOURS[:4]).convert(mode).save(first_mask(shapes))
    assert np.array_equal(training_split(shapes)[0][1], LABELS)


def test_ignore_index_becomes_void(shapes):
    Image.fromarray(np.minimum(LABELS, 9)).save(first_mask(shapes))
    assert np.array_equal(training_split(shapes, ignore_index=9)[0][1], LABELS)


def turn(path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.open(path).save(path, exif=exif)


SPOILERS = {
    r"colour \(1, 2, 3\).*--classes": lambda mask: Image.new("RGB", (90, 70), (1, 2, 3)).save(mask),
    "class id 7.*--ignore-index 7": lambda mask: Image.new("L", (90, 70), 7).save(mask),
    "class id 300": lambda mask: Image.new("I;16", (90, 70), 300).save(mask),
    "its image's size: export": lambda mask: Image.new("L", (70, 90)).save(mask),
    "--resize-masks": lambda mask: Image.new("L", (45, 35)).save(mask),
    "JPEG.*--snap-masks": lambda mask: Image.new("L", (90, 70)).save(mask, "JPEG"),
    "one palette": lambda mask: palette_image(LABELS, VOC_COLOURS[:4][::-1]).save(mask),
    "orientation 3.*--exif": lambda mask: turn(mask.parent.parent / "JPEGImages/train000.jpg", 3),
    "no mask of that name": lambda mask: mask.unlink(),
    "no image of that name": lambda mask: (mask.parent.parent / "JPEGImages/train000.jpg").unlink(),
    "several ways": lambda mask: shutil.copy(mask, mask.with_suffix(".bmp")),
    "whole copy": lambda mask: mask.write_bytes(mask.read_bytes()[:-80]),
}


@pytest.mark.parametrize("cause", SPOILERS)
def test_a_bad_pair_stops_with_its_cause_and_name(shapes, cause):
    SPOILERS[cause](first_mask(shapes))
    with pytest.raises(InputError, match=cause) as refusal:
        training_split(shapes)
    assert "train000" in str(refusal.value)


def test_check_reports_everything_at_once(shapes, tmp_path):
    masks, photos = shapes / "SegmentationClass", shapes / "JPEGImages"
    Image.new("L", (90, 70), 7).save(masks / "train000.png")
    Image.new("L", (70, 90)).save(masks / "train001.png")
    Image.open(photos / "train002.jpg").resize((45, 35)).resize((90, 70)).save(
        photos / "val000.jpg"
    )
    Image.new("L", (90, 70)).save(masks / "train003.png")
    for path in masks.glob("val*"):
        Image.fromarray(np.asarray(Image.open(path)) % 3).save(path)
    done = fcnkit(
        "check", shapes, "-o", tmp_path / "sheet.png", "--stride", 32, "--json", status=1
    ).json
    assert len(done["faults"]) == 2
    for phrase in (
        "val has no pixel of triangle",
        "train003",
        "stride of 32",
        "1 images are in both",
    ):
        assert phrase in "".join(done["notes"])
    discs = sum(np.count_nonzero(np.asarray(Image.open(path)) == 1) for path in masks.glob("val*"))
    assert done["classes"]["disc"]["val"] == {"images": 3, "pixels": discs}
    assert Image.open(done["sheet"]).width > 1000
    assert "lists all 2" in fcnkit("train", shapes, "-o", tmp_path / "m.pt", status=2).err


def test_the_options_that_settle_a_fault(shapes):
    image, truth = training_split(shapes)[0]
    turn(shapes / "JPEGImages/train000.jpg", 3)
    assert np.array_equal(training_split(shapes, exif="upright")[0][1], truth)
    assert np.array_equal(training_split(shapes, exif="stored")[0][1], truth[::-1, ::-1])
    Image.fromarray(image).save(shapes / "JPEGImages/train000.jpg")
    Image.fromarray(truth.repeat(2, 0).repeat(2, 1)).save(first_mask(shapes))
    assert np.array_equal(training_split(shapes, resize_masks=True)[0][1], truth)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_smoothed_masks_are_refused_until_snapped(shapes, mode):
    def smoothed(labels):
        white = Image.fromarray((labels > 0) * np.uint8(255)).convert(mode)
        return white.filter(ImageFilter.GaussianBlur(0.7))

    before = change_masks(shapes, smoothed)
    with pytest.raises(InputError, match=r"smoothed.*--snap-masks"):
        training_split(shapes)
    assert np.mean(training_split(shapes, snap_masks=True)[0][1] == (before > 0)) > 0.995


def test_255_beside_other_sparse_values_needs_a_word(shapes):
    before = change_masks(shapes, revalued([0, 85, 170, 255]))
    with pytest.raises(InputError, match="--ignore-index -1"):
        training_split(shapes)
    for options in ({"ignore_index": -1}, {"classes": "a,b,c,d"}):
        split = training_split(shapes, **options)
        assert np.array_equal(split[0][1], before)
        later = read_dataset(
            DataOptions(shapes), ["train"], split.spec
        )  # as `eval`, with no option
        assert np.array_equal(later.splits["train"][0][1], before)


def test_masks_of_0_and_1_beside_masks_of_0_and_255_are_refused(shapes):
    change_masks(shapes, revalued([0, 1, 1, 1]))
    Image.fromarray(np.asarray(Image.open(first_mask(shapes))) * 255).save(first_mask(shapes))
    with pytest.raises(InputError, match="another way to write class 1"):
        training_split(shapes)


@pytest.mark.parametrize(("trained", "scored"), [(1, 255), (255, 1)])
def test_a_two_class_model_reads_either_convention(shapes, trained, scored):
    before = change_masks(shapes, revalued([0, *[trained] * 3]))
    spec = training_split(shapes).spec
    change_masks(shapes, lambda labels: revalued([0, scored])(np.sign(labels)), keep_names=True)
    split = read_dataset(DataOptions(shapes), ["train"], spec).splits["train"]
    assert np.array_equal(split[0][1], before > 0)


def test_sparse_ids_are_renumbered_and_a_small_gap_is_kept(shapes):
    change_masks(shapes, revalued([0, 1, 3, 3]))
    spec = training_split(shapes).spec
    assert (spec.classes, spec.label_ids) == (("background", "class1", "class2", "class3"), None)
    change_masks(shapes, revalued([0, 10, 0, 7000]), keep_names=True)
    spec = training_split(shapes).spec
    assert (spec.classes, spec.label_ids) == (("background", "class10", "class7000"), (0, 10, 7000))


def test_eval_matches_classes_by_name_and_refuses_unknown_ones(shapes):
    truth, model = (
        training_split(shapes)[0][1],
        ModelSpec(["Box", "sky", "_background_", *CLASSES[1::2]]),
    )
    split = read_dataset(DataOptions(shapes), ["train"], model).splits["train"]
    assert np.array_equal(split[0][1], np.uint8([2, 3, 0, 4])[truth])
    with pytest.raises(InputError, match="'triangle', which the model lacks"):
        read_dataset(DataOptions(shapes), ["train"], ModelSpec([*CLASSES[:3], "star"]))


def test_the_classes_option(shapes, tmp_path):
    assert parse_classes("4").count == 4
    assert parse_classes("sky, sea").names == ("sky", "sea")
    assert parse_classes(str(shapes / "class_names.txt")).names == CLASSES
    for bad, rule in (
        ("256", "2 to 255"),
        ("a,a", "twice"),
        ("a,,b", "empty"),
        ("x.txt", "a file"),
    ):
        with pytest.raises(InputError, match=rule):
            parse_classes(bad)
    (tmp_path / "labels.txt").write_text("__ignore__\n_background_\ncat\n")
    assert parse_classes(str(tmp_path / "labels.txt")).names == ("_background_", "cat")
    (tmp_path / "labels.txt").write_text("# classes\nbackground\ncat\n")
    with pytest.raises(InputError, match="shift the ids"):
        parse_classes(str(tmp_path / "labels.txt"))


def scene(seed, shift=0):
    blobs = Image.fromarray(noise((5, 12), seed)).resize((192, 64), Image.Resampling.BICUBIC)
    return np.asarray(blobs)[:, shift : shift + 64]


def names_in(split):
    return {pair.name for pair in split.pairs}


def test_frames_and_copies_stay_on_one_side_of_a_made_split(tmp_path):
    images = {
        f"clip{clip}_{frame}": scene(clip, 4 * frame) for clip in range(5) for frame in range(12)
    }
    images |= {f"copy of {clip}": scene(clip)[:, ::-1] for clip in range(5)}
    splits = read_dataset(flat_set(tmp_path, images), ["train", "val"]).splits
    sources = [{name.split("_")[0][-1] for name in names_in(split)} for split in splits.values()]
    assert ([len(each) for each in sources], len(splits["val"])) == ([4, 1], 13)


def test_one_long_scene_is_cut_in_time(tmp_path):
    data = flat_set(tmp_path, {f"frame{frame}": scene(0, 3 * frame) for frame in range(40)})
    splits = read_dataset(data, ["train", "val"]).splits
    assert names_in(splits["val"]) == {f"frame{frame}" for frame in range(32, 40)}
    assert "frame31" not in names_in(splits["train"])
    later = read_dataset(data, ["train", "val"], splits["train"].spec).splits  # as `tune` does
    assert later["train"].pairs == splits["train"].pairs


def test_eval_finds_the_made_split_again_though_the_data_has_moved_and_grown(tmp_path):
    trained = read_dataset(
        flat_set(tmp_path / "a", {f"p{n}": scene(n) for n in range(15)}), ["train", "val"]
    )
    grown = flat_set(tmp_path / "b", {f"p{n}": scene(n) for n in range(40)})
    later = read_dataset(grown, ["val"], trained.spec)
    assert names_in(later.splits["val"]) == names_in(trained.splits["val"])
    assert len(read_dataset(grown, ["all"], trained.spec).splits["all"]) == 40


@pytest.mark.parametrize(
    ("low", "high", "expected"), [(0, 3500, (0, 4095)), (29000, 31000, (28500, 31500))]
)
def test_the_range_of_16_bit_images_is_decided_once(tmp_path, low, high, expected):
    levels = np.linspace(low, high, 4096).reshape(64, 64).astype(np.uint16)
    images = {
        "dim": np.minimum(levels, (low + high) // 2),
        **{f"p{n}": np.rot90(levels, n) for n in range(4)},
    }
    split = read_dataset(flat_set(tmp_path, images), ["train", "all"]).splits["all"]
    assert split.spec.value_range == pytest.approx(expected, rel=0.002)
    assert split[0][0].max() < 140


def test_large_photos_are_shrunk_only_if_their_regions_allow(tmp_path):
    draw_shapes(tmp_path / "wide", {"train": 1, "val": 1}, Size(1200, 1600))
    assert suggested_max_side(training_split(tmp_path / "wide")) == 512
    crack = np.zeros((1200, 1600), np.uint8)
    crack[600:606, 100:400] = 1
    flat_set(tmp_path / "thin", {"a": crack}, crack)
    assert suggested_max_side(training_split(tmp_path / "thin")) is None


def test_other_data_with_no_split_is_scored_whole(tmp_path):
    trained = read_dataset(
        flat_set(tmp_path / "a", {f"p{n}": scene(n) for n in range(10)}), ["train", "val"]
    )
    other = flat_set(tmp_path / "b", {f"p{n}": scene(50 + n) for n in range(10)})
    assert len(read_for_scoring(other, "val", trained.spec).splits["all"]) == 10


def test_ambiguous_values_are_never_settled_by_a_guess(shapes):
    change_masks(shapes, revalued([0, 1, 2, 2]))
    with pytest.raises(InputError, match="value 0 or 1"):
        training_split(shapes, classes="cat,dog,bird", ignore_index=0)
    model = training_split(shapes).spec
    change_masks(shapes, revalued([0, 7, 15]), keep_names=True)
    with pytest.raises(InputError, match="class id 15"):
        read_dataset(DataOptions(shapes), ["val"], model)
    change_masks(shapes, lambda labels: revalued([0, 255])(np.sign(labels)), keep_names=True)
    with Image.open(first_mask(shapes)) as mask:
        mask.putpixel((0, 0), 1)
        mask.save(first_mask(shapes))
    with pytest.raises(InputError, match="another way to write class 1"):
        training_split(shapes)


@pytest.mark.parametrize(
    "text",
    [
        "value;name\n0;a\n1;b, c",
        'id,name,seen\n0,a,yes\n,,\n1,"b, c",',
        "Pixel Value, Class\n0, a,\n1, b, c",
    ],
)
def test_a_class_table_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "classes.csv").write_text(text)
    assert parse_classes(str(tmp_path / "classes.csv")).names == ("a", "b, c")
