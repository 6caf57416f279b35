"""Model files: damaged, foreign, from the future, and from the past."""

import contextlib
import json
import os

import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fcnkit import FcnkitError, InputError, ModelError, Segmenter
from fcnkit.core.files import atomic_write
from fcnkit.models import load_model
from fcnkit.workflows.tiny_model import noise
from tests.helpers import CHECKOUT, fcnkit


def with_spec(source, target, **changes):
    model = onnx.load(source)
    entry = next(each for each in model.metadata_props if each.key == "fcnkit")
    entry.value = json.dumps(json.loads(entry.value) | changes)
    onnx.save(model, target)
    return target


@pytest.mark.parametrize(
    "path", sorted(CHECKOUT.glob("tests/formats/*.onnx")), ids=lambda p: p.name
)
def test_files_of_every_released_format_still_pass(path):
    assert fcnkit("verify", path, "--json").json["passed"]
    assert "argmax" in fcnkit("inspect", path, "--json").json["head"]


def test_checkpoints_of_every_released_format_still_open(tmp_path):
    """The fixture is a format 1 checkpoint with each tensor reduced to its shape."""
    stored = json.loads((CHECKOUT / "tests/formats/checkpoint-1.json").read_text())
    tensors = {name: torch.ones(shape) for name, shape in stored["state_dict"].items()}
    torch.save(stored | {"state_dict": tensors}, tmp_path / "old.pt")
    assert all((each == 1).all() for each in load_model(tmp_path / "old.pt").state_dict().values())


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("tests/formats/*.pt")), ids=lambda p: p.name)
def test_a_stored_checkpoint_still_gives_the_masks_that_it_gave(path, tmp_path):
    """Each is a network pruned to a few channels, beside the file that it exported to."""
    assert fcnkit("verify", path.with_suffix(".onnx"), "--reference", path, "--json").json["passed"]


def test_unknown_keys_are_ignored_and_a_newer_format_refused(tiny, tmp_path):
    assert Segmenter(with_spec(tiny, tmp_path / "m.onnx", novelty=1), "cpu").spec.classes[0] == "a"
    with pytest.raises(ModelError, match=r"format 3.*upgrade"):
        Segmenter(with_spec(tiny, tmp_path / "m.onnx", format=3))


@given(
    key=st.sampled_from(
        [
            "format",
            "classes",
            "palette",
            "mean",
            "std",
            "max_side",
            "raw",
            "precision",
            "head_input",
            "margin",
            "fixed_size",
            "extra",
            "value_range",
            "trained_side",
            "scale",
            "source_sides",
        ]
    ),
    value=st.recursive(
        st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=6
    ),
)
def test_any_spec_gives_a_mask_or_a_clear_error(tiny, tmp_path_factory, key, value):
    path = with_spec(tiny, tmp_path_factory.getbasetemp() / "spec.onnx", **{key: value})
    try:
        result = Segmenter(path, "cpu")(noise((40, 50), 0))
    except FcnkitError:
        return
    assert result.colorize().shape == (40, 50, 3)


def test_a_checkpoints_code_never_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format": 1, "spec": Trap()}, tmp_path / "trap.pt")
    assert "holds code" in fcnkit("export", tmp_path / "trap.pt", status=2).err
    assert not (tmp_path / "ran").exists()


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def fill_the_disk():
        with atomic_write(tmp_path / "model") as file:
            file.write(b"half")
            raise OSError(28, "No space left on device")

    (tmp_path / "model").write_text("old")
    with pytest.raises(InputError, match="No space"):
        fill_the_disk()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@settings(max_examples=300)
@given(place=st.integers(0, 4200), value=st.integers(0, 255), in_metadata=st.booleans())
def test_a_damaged_model_gives_a_whole_mask_or_a_clear_error(
    tiny, tmp_path_factory, place, value, in_metadata
):
    content, path = bytearray(tiny.read_bytes()), tmp_path_factory.getbasetemp() / "damaged.onnx"
    content[content.index(b'{"format"') + place % 600 if in_metadata else place] = value
    path.write_bytes(content)
    with contextlib.suppress(FcnkitError):
        assert Segmenter(path, "cpu", threads=1)(noise((40, 56), 0)).overlay().shape == (40, 56, 3)
