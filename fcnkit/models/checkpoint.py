"""The `.pt` file: `{format, architecture, spec, state_dict}`, tensors and plain data only."""

import io
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from fcnkit.models.fcn import FCN, Architecture
from fcnkit.models.weights import fill, read_tensors
from fcnkit.runtime.errors import InputError, ModelError
from fcnkit.runtime.files import PathLike, write_bytes
from fcnkit.runtime.spec import ModelSpec, check_format

CHECKPOINT_FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    model: FCN
    spec: ModelSpec

    @classmethod
    def load(cls, path: PathLike) -> "Checkpoint":
        stored = read_tensors(Path(path))
        check_format(stored, CHECKPOINT_FORMAT, path)
        spec = ModelSpec.from_dict(stored.get("spec"), path)
        try:
            architecture = Architecture(**stored["architecture"])
        except (KeyError, TypeError, InputError) as error:
            raise ModelError(
                f"{path} describes a network that this release lacks ({error}); upgrade fcnkit"
            ) from error
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random state
            model = FCN(architecture, len(spec.classes))
        fill(model, stored.get("state_dict"), path, "copy or train it again")
        return cls(model.eval(), spec)

    def save(self, path: PathLike) -> None:
        tensors = self.model.state_dict()
        stored = {
            "format": CHECKPOINT_FORMAT,
            "architecture": asdict(self.model.architecture),
            "spec": self.spec.to_dict(),
            "state_dict": {name: tensor.cpu().contiguous() for name, tensor in tensors.items()},
        }
        buffer = io.BytesIO()  # torch.save would report a full disk as an obscure RuntimeError
        torch.save(stored, buffer)
        write_bytes(path, buffer.getvalue())


def load_model(path: PathLike) -> FCN:
    """A checkpoint's network in eval mode: normalised NCHW in, logits out."""
    return Checkpoint.load(path).model
