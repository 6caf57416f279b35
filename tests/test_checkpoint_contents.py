"""What real training scripts save beside their weights."""

import argparse
import collections
import io
import pickle
import pickletools
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fcnkit import InputError, ModelError
from fcnkit.core.voc import VOC_CLASSES
from fcnkit.importers.known_checkpoints import open_checkpoint
from fcnkit.importers.metadata import read_metadata
from fcnkit.importers.options import ImportOptions
from fcnkit.importers.source import open_source
from fcnkit.models.tensor_file import read_tensors
from fcnkit.models.weights import weights_hash
from tests import their_networks as theirs

NETWORK = theirs.Small()
WEIGHTS = NETWORK.state_dict()


class Settings(dict):
    """Like EasyDict, or Lightning's AttributeDict."""


def under(prefix, tensors=WEIGHTS):
    return {prefix + key: value for key, value in tensors.items()}


def hash_of_loaded(path):
    options = ImportOptions(builder=f"{theirs.__file__}:Small", mean="imagenet")
    return open_source(path, options).weights_hash()


CONTENTS = {
    "defaultdict": {"model": WEIGHTS, "history": collections.defaultdict(list, loss=[1.0])},
    "loss module": {"model": WEIGHTS, "loss": torch.nn.CrossEntropyLoss(torch.ones(3))},
    "loss's state": {"unet": WEIGHTS, "criterion": {"weight": torch.ones(3)}},
    "class weights": {"unet": WEIGHTS, "weights": np.ones(3)},
    "optimiser": {"model": WEIGHTS, "optimizer": torch.optim.Adam(NETWORK.parameters())},
    "own classes": {
        "model": WEIGHTS,
        "settings": Settings(size=Settings(a=1)),
        "recent": collections.deque([1, 2]),
        "counts": {np.int64(1): np.ones(2), Path("a"): range(3)},
    },
    "criterion.weight": {"state_dict": under("model.") | {"criterion.weight": torch.ones(3)}},
    "pos_weight": under("net.") | {"loss_fn.bce.pos_weight": torch.ones(1)},
    "n_averaged": under("module.") | {"n_averaged": torch.tensor(3)},
    "doubled prefix": {"state_dict": under("model.model.")},
    "tripled prefix": under("model.module.net."),
}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("name", CONTENTS)
def test_the_weights_are_found(name, is_zip, tmp_path):
    torch.save(CONTENTS[name], tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    assert hash_of_loaded(tmp_path / "a.pt") == weights_hash(NETWORK)


def test_python_2_strings(tmp_path):
    """It wrote every string as bytes: names, and the bytes of NumPy's values too."""
    file, content, copied = io.BytesIO(), b"", 0
    stored = {"model": WEIGHTS, "best": "\xe9\x80", "history": "\xff" * 300, "arch": "FCN8s"}
    torch.save(stored, file, _use_new_zipfile_serialization=False)
    original = file.getvalue()
    file.seek(0)
    for _ in range(5):
        for opcode, text, start in pickletools.genops(file):
            if opcode.name == "BINUNICODE":
                head = pickle.BINSTRING + struct.pack("<i", len(text))
                if len(text) < 256:
                    head = pickle.SHORT_BINSTRING + bytes([len(text)])
                content += original[copied:start] + head + text.encode("latin1")
                copied = file.tell()
    (tmp_path / "a.pt").write_bytes(content + original[copied:])
    assert hash_of_loaded(tmp_path / "a.pt") == weights_hash(NETWORK)
    assert read_tensors(tmp_path / "a.pt")["arch"] == "FCN8s"


@pytest.mark.parametrize("is_zip", [True, False])
def test_no_code_runs_beside_the_weights_and_a_whole_module_is_refused(is_zip, tmp_path):
    class Trap:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'ran')!r}, 'w').close()",)

    path, module = tmp_path / "a.pt", torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1))
    torch.save({"model": WEIGHTS, "hook": Trap()}, path, _use_new_zipfile_serialization=is_zip)
    assert hash_of_loaded(path) == weights_hash(NETWORK)
    assert not (tmp_path / "ran").exists()
    for stored in (module, {"model": module, "ema": WEIGHTS}):
        torch.save(stored, path, _use_new_zipfile_serialization=is_zip)
        with pytest.raises(ModelError, match="holds code"):
            open_checkpoint(path)


def test_a_tensor_that_could_change_the_masks_is_still_refused(tmp_path):
    torch.save(under("model.") | {"mean": torch.ones(3)}, tmp_path / "a.pt")
    with pytest.raises(ModelError, match="left-over mean"):
        hash_of_loaded(tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("extras", "is_other"),
    [
        ({}, False),
        ({"dataset": "voc_aug", "args": argparse.Namespace(data=Path("data/train"))}, False),
        ({"args": argparse.Namespace(dataset="coco")}, False),  # torchvision's, on VOC's classes
        ({"dataset": "cityscapes"}, True),
        ({"args": argparse.Namespace(dataset="sun")}, True),
        ({"hyper_parameters": Settings(dataset_name="warehouse_coco")}, True),
        ({"config": {"dataset": {"type": "PotsdamDataset"}}}, True),
        ({"args": argparse.Namespace(data_path=Path("/data/Cityscapes/fine"))}, True),
    ],
)
def test_another_data_set_is_noticed(extras, is_other, tmp_path):
    path = tmp_path / "a.pt"
    torch.save({"model": WEIGHTS, **extras}, path)
    assert bool(read_metadata(read_tensors(path), path, 21).other_dataset) == is_other


def test_what_a_known_layout_records_outranks_its_conventions(tmp_path):
    def spec(options=None, **extras):
        stored = under("model.model.", tensors) | {"criterion.weight": torch.ones(21)}
        torch.save({"state_dict": stored, **extras}, tmp_path / "a.pt")
        return open_checkpoint(tmp_path / "a.pt", options).spec

    tensors, own = theirs.jetson(classes=21).state_dict(), tuple("abcdefghijklmnopqrstu")
    assert spec(mean=[123.675, 116.28, 103.53]).classes == VOC_CLASSES
    assert "aeroplane" not in spec(dataset="cityscapes").classes
    assert spec(meta={"CLASSES": own}).classes == own
    with pytest.raises(InputError, match="records the mean"):
        spec(config={"mean": [0.5] * 3})
    assert spec(ImportOptions(mean="0.5", std="0.5"), mean=[0.5] * 3).mean == (0.5,) * 3
    save_file(tensors, tmp_path / "a.safetensors", {"dataset": "ade"})
    assert "aeroplane" not in open_checkpoint(tmp_path / "a.safetensors").spec.classes
