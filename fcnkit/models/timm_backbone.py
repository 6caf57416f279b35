"""Any of timm's networks as a backbone, by the name `timm/NAME`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fcnkit.core.errors import FcnkitError, InputError, SetupError, require
from fcnkit.core.spec import Normalisation
from fcnkit.models.backbones import Backbone, Features
from fcnkit.models.hub import downloading
from fcnkit.models.tensor_file import read_tensors

PREFIX = "timm/"
_STRIDES = (8, 16, 32)
_TRIAL = (2, 3, 96, 160)


class TimmBackbone(Backbone):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name.removeprefix(PREFIX)
        try:
            self.net = self._create(pretrained=False)
            with torch.no_grad():
                shapes = [each.shape[1:] for each in self.net.eval()(torch.zeros(_TRIAL))]
        except FcnkitError:
            raise
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            raise self._unfit(str(error).partition("\n")[0][:200]) from error
        self.net.train()
        places = {tuple(shape[1:]): place for place, shape in enumerate(shapes)}
        sizes = {stride: (_TRIAL[2] // stride, _TRIAL[3] // stride) for stride in _STRIDES}
        if not places.keys() >= set(sizes.values()):
            raise self._unfit(f"for 96x160 it gives {[tuple(shape) for shape in shapes]}")
        self._places = {stride: places[size] for stride, size in sizes.items()}
        self.channels = {stride: shapes[place][0] for stride, place in self._places.items()}
        settings = self.net.pretrained_cfg
        self.normalisation = Normalisation(settings["mean"], settings["std"], "rgb")

    def load_pretrained(self, file: Path | None) -> None:
        name = f"{PREFIX}{self._name}"
        remedy = (
            "give timm's model.safetensors for it with --weights, or start from scratch with "
            "--no-pretrained"
        )
        if not file:
            self.net = downloading(name, lambda: self._create(pretrained=True), remedy)
            return
        overlay = {"state_dict": read_tensors(file)}
        try:
            self.net = self._create(pretrained=True, pretrained_cfg_overlay=overlay)
        except Exception as error:  # the file may hold any tensors
            raise SetupError(
                f"cannot load the weights of {name} from {file} ({type(error).__name__}); {remedy}"
            ) from error

    def up_to(self, stride: int) -> nn.ModuleList:
        """The layers that come no later than timm's last features of that stride."""
        ends = [each["module"] for each in self.net.feature_info if each["reduction"] <= stride]
        layers = [(name.replace(".", "_"), layer) for name, layer in self.net.named_modules()]
        names = [name for name, _ in layers]
        last = ends[-1].replace(".", "_") if ends else None
        if last not in names:
            return nn.ModuleList()
        before = [layer for _, layer in layers[: names.index(last)] if not list(layer.children())]
        return nn.ModuleList([*before, layers[names.index(last)][1]])

    def forward(self, image: Tensor) -> Features:
        found = self.net(image)
        return {stride: found[place] for stride, place in self._places.items()}

    def _create(self, **options: Any) -> Any:
        timm = require("timm", extra="timm", purpose=f"The backbone {PREFIX}{self._name}")
        # Only a name in timm's own list: it also takes "hf-hub:" and "local-dir:" sources.
        if ":" in self._name or not timm.is_model(self._name):
            raise InputError(f"timm has no network {self._name!r}; `timm.list_models()` lists them")
        return timm.create_model(self._name, features_only=True, **options)

    def _unfit(self, cause: str) -> InputError:
        return InputError(
            f"{PREFIX}{self._name} gives no NCHW features at strides 8, 16 and 32 for any multiple "
            f"of 32 ({cause}); choose a convolutional network, such as timm/resnet18"
        )
