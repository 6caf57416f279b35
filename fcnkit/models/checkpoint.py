"""The `.pt` file: `{format, architecture, spec, state_dict}`, tensors and plain data only."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.files import PathLike, log_kept, set_aside
from fcnkit.core.sizes import GRID
from fcnkit.core.spec import ModelSpec, check_format
from fcnkit.models.catalogue import family_of
from fcnkit.models.foreign import build_network
from fcnkit.models.network import Architecture, Network, TrainableNetwork
from fcnkit.models.tensor_file import read_tensors, write_tensors
from fcnkit.models.weights import load_weights

CHECKPOINT_FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    model: Network
    spec: ModelSpec
    notes: Sequence[str] = ()  # for another program's file: what it was taken for

    @property
    def trainable(self) -> TrainableNetwork:
        assert isinstance(self.model, TrainableNetwork), "only fcnkit's own networks are trained"
        return self.model

    @classmethod
    def load(cls, path: PathLike) -> "Checkpoint":
        stored = read_tensors(Path(path))
        if not is_ours(stored):
            raise ModelError(f"{path} is another program's file; `fcnkit export {path}` reads it")
        return cls.from_stored(stored, path)

    @classmethod
    def from_stored(cls, stored: dict[str, Any], path: PathLike) -> "Checkpoint":
        check_format(stored, CHECKPOINT_FORMAT, path)
        spec = ModelSpec.from_dict(stored.get("spec"), path)
        try:
            architecture = Architecture(**stored["architecture"])
            family_of(architecture)
        except (KeyError, TypeError, InputError) as error:
            raise ModelError(
                f"{path} describes a network that this release lacks ({error}); upgrade fcnkit"
            ) from error
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random state
            model = build_network(architecture, len(spec.classes))
            if architecture.pruned:
                _narrow(model, stored.get("state_dict"), path)
        load_weights(model, stored.get("state_dict"), path, "copy or train it again")
        return cls(model.eval(), spec)

    def save(self, path: PathLike) -> None:
        tensors, architecture = self.model.state_dict(), asdict(self.model.architecture).items()
        stored = {
            "format": CHECKPOINT_FORMAT,
            "architecture": {name: value for name, value in architecture if value is not None},
            "spec": self.spec.to_dict(),
            "state_dict": {name: tensor.cpu().contiguous() for name, tensor in tensors.items()},
        }
        write_tensors(stored, path)

    def save_keeping_the_old(self, path: Path, *companions: Path) -> Path | None:
        """No trained model is like another, so the old one is set aside, with its `companions`.

        Returns the old model's new name, if there was one.
        """
        kept = set_aside(path, *companions)
        try:
            self.save(path)
        except BaseException:
            for old, new in kept.items():
                new.replace(old)
            raise
        earlier = kept.pop(path, None)
        log_kept(kept)
        return earlier


def is_ours(stored: Any) -> bool:
    keys = stored.keys() if isinstance(stored, dict) else set()
    return "format" in keys and bool(keys & {"architecture", "spec"})


def _narrow(model: Network, tensors: Any, path: PathLike) -> None:
    """Give each layer the width of its stored weight."""
    try:
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Conv2d):
                outputs, inputs = tensors[f"{name}.weight"].shape[:2]
                settings = {
                    key: getattr(layer, key)
                    for key in ("kernel_size", "stride", "padding", "dilation", "groups")
                }
                outputs = layer.out_channels if layer in model.score_layers else outputs
                narrow = nn.Conv2d(
                    inputs * layer.groups, outputs, **settings, bias=layer.bias is not None
                )
                model.set_submodule(name, narrow)
            elif isinstance(layer, nn.BatchNorm2d):
                model.set_submodule(name, nn.BatchNorm2d(len(tensors[f"{name}.weight"])))
        with torch.no_grad():
            features, _ = model.eval().backbone_and_scores(torch.zeros(1, 3, GRID, GRID))
        if isinstance(model, TrainableNetwork):
            model.backbone.channels = {stride: each.shape[1] for stride, each in features.items()}
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ModelError(
            f"{path} holds layers that do not join up ({error}); tune again"
        ) from error


def load_model(path: PathLike) -> Network:
    """A checkpoint's network in eval mode: normalised NCHW in, logits out."""
    return Checkpoint.load(path).model
