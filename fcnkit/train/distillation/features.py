"""The frozen model's view of each picture, computed once and kept on disk."""

import hashlib
import io
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from fcnkit.core.errors import SetupError, require
from fcnkit.core.files import SCRATCH, cache_folder, write_bytes
from fcnkit.core.images.arrays import Pixels, resize_image
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.models.reference import standardise
from fcnkit.models.weights import weights_hash
from fcnkit.train.step import fastest_arithmetic

DEFAULT_TEACHER = "facebook/dinov2-small"
PATCHES = 700  # about so many for a picture of any size; attention costs their square
_IMAGENET = ModelSpec(["a", "b"])  # for its normalisation

Features = Callable[[Pixels], Tensor]  # an image to [channel, row, column]


class FeatureCache:
    """Keyed by the teacher's weights and the picture's pixels, so a renamed file is found again."""

    def __init__(self, teacher: str, device: torch.device) -> None:
        self._model, self._device = _load(teacher).to(device).eval(), device
        self._folder = cache_folder() / "teachers" / f"{weights_hash(self._model)[:16]}-{PATCHES}"
        self.computed = 0

    def entry(self, image: Pixels) -> Path:
        """The file that holds the image's features, made now if need be."""
        digest = hashlib.sha256(image.tobytes())
        path = self._folder / f"{digest.hexdigest()[:32]}-{Size(*image.shape[:2])}.npz"
        with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile):  # absent or damaged
            read_features(path)
            return path
        features = self._compute(image)
        steps = features.abs().amax(dim=(1, 2), keepdim=True).clamp(min=1e-12) / 127
        file = io.BytesIO()
        np.savez(
            file, values=(features / steps).round().to(torch.int8).numpy(), steps=steps.numpy()
        )
        write_bytes(path, file.getvalue(), SCRATCH)
        self.computed += 1
        return path

    def __call__(self, image: Pixels) -> Tensor:
        return read_features(self.entry(image))

    @torch.no_grad()
    def _compute(self, image: Pixels) -> Tensor:
        patch, (height, width) = self._model.config.patch_size, image.shape[:2]
        scale = min(math.sqrt(PATCHES / (height * width)), 2 / patch)  # small ones grow twofold
        rows, columns = (max(round(side * scale), 1) for side in (height, width))
        resized = torch.tensor(resize_image(image, Size(rows * patch, columns * patch)))
        inputs = standardise(resized.to(self._device).permute(2, 0, 1)[None], _IMAGENET)
        with fastest_arithmetic(self._model):
            tokens = self._model(pixel_values=inputs).last_hidden_state[0, -rows * columns :]
        return tokens.float().T.reshape(-1, rows, columns).cpu()


def read_features(path: Path) -> Tensor:
    with np.load(path) as stored:
        return torch.from_numpy(stored["values"] * stored["steps"])


def _load(teacher: str) -> Any:
    library = require("transformers", extra="teacher", purpose="--unlabelled")
    library.logging.disable_progress_bar()
    try:
        kind = library.AutoConfig.from_pretrained(teacher, trust_remote_code=False).model_type
        if not kind.startswith("dinov2"):
            raise ValueError(f"it is a {kind}")
        return library.AutoModel.from_pretrained(
            teacher, trust_remote_code=False, use_safetensors=True
        ).float()
    except Exception as error:  # the hub passes on its HTTP client's own errors
        cause = str(error).strip().splitlines()[0][:200]
        raise SetupError(
            f"cannot load the teacher {teacher} ({cause}); --teacher takes a DINOv2 model's name "
            "on huggingface.co, or a folder with its config.json and model.safetensors"
        ) from error
