"""The `.pt` file: `{format, architecture, spec, state_dict}`, tensors and plain data only."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.files import PathLike, set_aside
from fcnkit.core.sizes import GRID
from fcnkit.core.spec import ModelSpec, check_format
from fcnkit.importers.options import Statement
from fcnkit.models.fcn import FCN, Architecture, Network
from fcnkit.models.foreign import build_network
from fcnkit.models.importers import recognise
from fcnkit.models.weights import fill, read_tensors, write_tensors

CHECKPOINT_FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    model: Network
    spec: ModelSpec
    notes: Sequence[str] = ()  # for another program's file: what it was taken for

    @property
    def fcn(self) -> FCN:
        assert isinstance(self.model, FCN), "only fcnkit's own networks are trained"
        return self.model

    @classmethod
    def load(cls, path: PathLike, statement: Statement | None = None) -> "Checkpoint":
        """One of fcnkit's own, or one of the layouts that `importers` knows."""
        stored, statement = read_tensors(Path(path)), statement or Statement()
        if not (
            isinstance(stored, dict)
            and "format" in stored
            and stored.keys() & {"architecture", "spec"}
        ):
            return cls._import(stored, Path(path), statement)
        statement.refuse_for(path)
        check_format(stored, CHECKPOINT_FORMAT, path)
        spec = ModelSpec.from_dict(stored.get("spec"), path)
        try:
            architecture = Architecture(**stored["architecture"])
        except (KeyError, TypeError, InputError) as error:
            raise ModelError(
                f"{path} describes a network that this release lacks ({error}); upgrade fcnkit"
            ) from error
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random state
            model = build_network(architecture, len(spec.classes))
            if architecture.pruned:
                _narrow(model, stored.get("state_dict"), path)
        fill(model, stored.get("state_dict"), path, "copy or train it again")
        return cls(model.eval(), spec)

    @classmethod
    def _import(cls, stored: Any, path: Path, statement: Statement) -> "Checkpoint":
        found = recognise(stored, path, statement.arch)
        spec, notes = statement.spec(max(found.class_count, 2), found.normalisation)
        with torch.random.fork_rng(devices=[]):
            model = build_network(found.architecture, found.class_count)
        remedy = f"it looks like {found.title}; if it is another network, build that with --from"
        fill(model, found.tensors, path, remedy, found.theirs)
        if found.class_count == 1:
            model = _with_background(model)
            notes.append("output: one channel, which is class 1 above 0 (a probability of 0.5)")
        return cls(model.eval(), spec, [f"network: {found.title}", *notes])

    def save(self, path: PathLike) -> None:
        tensors = self.model.state_dict()
        stored = {
            "format": CHECKPOINT_FORMAT,
            "architecture": asdict(self.model.architecture),
            "spec": self.spec.to_dict(),
            "state_dict": {name: tensor.cpu().contiguous() for name, tensor in tensors.items()},
        }
        write_tensors(stored, path)

    def save_keeping_the_old(self, path: Path) -> Path | None:
        """Save, and return the new name of the file that was there, if one was."""
        backup = set_aside(path)
        try:
            self.save(path)
        except BaseException:
            if backup:
                backup.replace(path)
            raise
        return backup


def _with_background(model: Network) -> Network:
    """A network of one logit, as one of two classes whose first always scores 0."""
    with torch.random.fork_rng(devices=[]):
        wider = build_network(model.architecture, 2)
    narrow = model.state_dict()
    for name, tensor in wider.state_dict().items():
        tensor.zero_()[tuple(slice(-side, None) for side in narrow[name].shape)] = narrow[name]
    return wider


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
        if isinstance(model, FCN):
            model.backbone.channels = {stride: each.shape[1] for stride, each in features.items()}
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ModelError(
            f"{path} holds layers that do not join up ({error}); tune again"
        ) from error


def load_model(path: PathLike) -> Network:
    """A checkpoint's network in eval mode: normalised NCHW in, logits out."""
    return Checkpoint.load(path).model
