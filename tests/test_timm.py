import pytest
import timm
import torch
from safetensors.torch import save_file

from fcnkit import InputError
from fcnkit.models import Architecture, Checkpoint
from fcnkit.models.catalogue import new_network
from tests.helpers import enlivened, fcnkit


def test_a_timm_backbone_trains_from_its_own_weights_and_normalisation(shapes, tmp_path):
    theirs = enlivened(timm.create_model("test_efficientnet_gn"))
    save_file(theirs.state_dict(), tmp_path / "w.safetensors")
    options = ["--backbone", "timm/test_efficientnet_gn", "--weights", tmp_path / "w.safetensors"]
    fcnkit("train", shapes, *options, "--epochs", 2, "-o", tmp_path / "m.pt", status=None)
    trained = Checkpoint.load(tmp_path / "m.pt")
    assert trained.spec.mean == trained.spec.std == (0.5, 0.5, 0.5)
    ours = trained.model.backbone.net
    assert torch.equal(ours.conv_stem.weight, theirs.conv_stem.weight)  # frozen
    last, its = (list(each.blocks.parameters())[-1] for each in (ours, theirs))
    assert 0 < (last - its).abs().max() < 0.01


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("test_vit", "strides 8, 16 and 32"),
        ("nothing", "no network"),
        ("local-dir:x", "no network"),
    ],
)
def test_a_timm_name_that_cannot_serve_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        new_network(Architecture(backbone=f"timm/{name}"), 2)
