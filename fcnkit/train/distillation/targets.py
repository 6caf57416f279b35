"""What the teacher makes of each image, computed once and kept on disk.

It looks twice: at the image as it would run it, and at an enlarged copy. That is the same network
at a finer stride, which is more accurate and several times slower.
"""

import hashlib
import io
import itertools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fcnkit.core.files import SCRATCH, cache_folder, write_bytes
from fcnkit.core.images.arrays import Pixels, pad, resize_image, resize_mask
from fcnkit.core.sizes import GRID, Size
from fcnkit.core.voc import VOID
from fcnkit.models import Checkpoint
from fcnkit.models.reference import standardise
from fcnkit.models.weights import weights_hash
from fcnkit.train.crops import TARGET_STRIDE
from fcnkit.train.step import fastest_arithmetic

ZOOM = 2.0
PIECE = 512  # a longer image is looked at in pieces; attention costs the square of the tokens
CONFIDENT = 0.6  # below this probability, a model-labelled pixel is void


class TargetCache:
    """Keyed by the teacher's weights and the image's pixels, so a renamed file is found again."""

    def __init__(self, teacher: Checkpoint, device: torch.device, zoom: float = ZOOM) -> None:
        self._model, self._spec = teacher.model.eval(), teacher.spec
        self._model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._device, self._zooms = device, sorted({1, zoom})
        self._folder = cache_folder() / "teachers" / f"{weights_hash(self._model)[:16]}-{zoom:g}"
        self.computed = 0

    def entry(self, image: Pixels) -> Path:
        """The file that holds the image's targets, made now if need be."""
        size = self._spec.scaling.run_size(Size(*image.shape[:2]))
        image = resize_image(image, size)
        path = self._folder / f"{hashlib.sha256(image.tobytes()).hexdigest()[:32]}-{size}.npz"
        with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile):  # absent or damaged
            read_planes(path), read_labels(path, size)
            return path
        labels, unsure, planes = self._look(image)
        steps = planes.abs().amax(dim=(1, 2), keepdim=True).clamp(min=1e-12) / 127
        file, values = io.BytesIO(), (planes / steps).round().to(torch.int8)
        np.savez(
            file, labels=labels, unsure=np.packbits(unsure), values=values.numpy(),
            steps=steps.numpy(),
        )  # fmt: skip
        write_bytes(path, file.getvalue(), SCRATCH)
        self.computed += 1
        return path

    def _look(self, image: Pixels) -> tuple[Pixels, np.ndarray, Tensor]:
        height, width = image.shape[:2]
        padded = torch.tensor(pad(image[None], self._spec.padding)).permute(0, 3, 1, 2)
        bands = [
            [self._look_at(padded[..., rows, columns]) for columns in _pieces(padded.shape[3])]
            for rows in _pieces(padded.shape[2])
        ]
        labels, unsure, planes = (
            torch.cat([torch.cat([each[part] for each in band], -1) for band in bands], -2)
            for part in range(3)
        )
        cells = [slice(max(round(side / TARGET_STRIDE), 1)) for side in (height, width)]
        inside = slice(height), slice(width)
        return labels[inside].numpy(), unsure[inside].numpy(), planes[:, cells[0], cells[1]]

    @torch.no_grad()
    def _look_at(self, piece: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs, size = standardise(piece.to(self._device), self._spec), piece.shape[2:]
        views = []
        for zoom in self._zooms:
            zoomed = _resized(inputs, [round(side * zoom / GRID) * GRID for side in size])
            with fastest_arithmetic(self._model):
                features, scores = self._model.backbone_and_scores(zoomed)
            views.append(scores.float())
        scores = torch.stack([_resized(each, views[-1].shape[2:]) for each in views]).mean(dim=0)
        probability, labels = _resized(scores, size)[0].softmax(dim=0).max(dim=0)
        last_tokens = features[32].float().chunk(2, dim=1)[1]
        cells = size[0] // TARGET_STRIDE, size[1] // TARGET_STRIDE
        planes = [functional.adaptive_avg_pool2d(scores, cells), _resized(last_tokens, cells)]
        return labels.byte().cpu(), (probability < CONFIDENT).cpu(), torch.cat(planes, 1)[0].cpu()


def read_planes(path: Path, count: int | None = None) -> Tensor:
    """[plane, row, column]: each class's scores, then the features; the first `count` of them."""
    with np.load(path) as stored:
        return torch.from_numpy(stored["values"][:count] * stored["steps"][:count])


def read_labels(path: Path, size: Size, *, only_sure: bool = True) -> Pixels:
    with np.load(path) as stored:
        labels = stored["labels"]
        if only_sure:
            unsure = np.unpackbits(stored["unsure"], count=labels.size).view(bool)
            labels = np.where(unsure.reshape(labels.shape), np.uint8(VOID), labels)
    return resize_mask(labels, size)


def _pieces(side: int) -> list[slice]:
    ends = np.linspace(0, side // GRID, -(-side // PIECE) + 1).round().astype(int) * GRID
    return list(itertools.starmap(slice, itertools.pairwise(ends.tolist())))


def _resized(planes: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(planes, size, mode="bilinear")
