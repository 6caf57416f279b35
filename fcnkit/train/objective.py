"""What training minimises: cross-entropy, and a term that weighs every class alike."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.core.voc import VOID
from fcnkit.models import Network

SCORES_A_CROP = 1 << 18  # at most; full-size scores would cost a fifth of a step on a CPU
# Leaning to rare classes helps them: IoU is highest with a threshold under one half.
RARITY_POWER, MAX_CLASS_WEIGHT = 0.3, 2.0
TEMPERATURE = 2.0


class Objective(nn.Module):
    """The loss on a lattice of pixels at a random offset, so that all count in the long run.

    `mimic` adds a loss of its own, from the features, the coarse scores and the hints.
    """

    def __init__(self, model: Network, mimic: nn.Module | None, *, overlap: bool) -> None:
        super().__init__()
        self.model, self.mimic, self._overlap = model, mimic, overlap
        self._class_weights: Tensor | None = None
        self._mimicking = True

    def stop_mimicking(self) -> None:
        """The mimic stays a part, so that a resumed run finds the same ones."""
        self._mimicking = False
        if self.mimic:
            self.mimic.requires_grad_(False)

    def lean_to_rare_classes(self, rarity: np.ndarray) -> None:
        weights = np.minimum((rarity / rarity.min()) ** RARITY_POWER, MAX_CLASS_WEIGHT)
        self._class_weights = torch.tensor(weights).to(next(self.parameters()))

    def forward(
        self, inputs: Tensor, labels: Tensor, hints: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and the lattice's labels and best classes."""
        features, coarse = self.model.backbone_and_scores(inputs)
        step = 1
        while coarse.shape[1] * labels[0].numel() > SCORES_A_CROP * step**2 and step < 8:
            step *= 2
        top, left = torch.randint(step, (2,)).tolist()
        rows, columns = slice(top, None, step), slice(left, None, step)
        scores = self._upsampled(coarse, inputs, rows, columns)
        with torch.autocast(inputs.device.type, enabled=False):
            scores, labels = scores.float().flatten(0, 2), labels[:, rows, columns].flatten()
            logs, known = scores.log_softmax(1), labels != VOID
            loss = functional.nll_loss(
                logs, labels.long(), self._class_weights, ignore_index=VOID, reduction="sum"
            )
            loss = loss / known.sum().clamp(min=1)  # 0, not NaN, for a batch that is all void
            if self._overlap:
                loss = loss + _dice_loss(logs.exp()[known], labels[known].long())
        if self.mimic and self._mimicking:
            loss = loss + self.mimic(features, coarse, hints)
        return loss, labels, scores.detach().max(dim=1).indices.to(torch.uint8)

    def _upsampled(self, coarse: Tensor, inputs: Tensor, rows: slice, columns: slice) -> Tensor:
        """The full-size scores at those rows and columns, with the classes last."""
        upsample = getattr(self.model, "upsample", None)
        if not isinstance(upsample, nn.Upsample):
            return self.model.upsampled(coarse, inputs)[:, :, rows, columns].permute(0, 2, 3, 1)
        down, across = (
            functional.interpolate(
                torch.eye(side, device=coarse.device)[None], None, upsample.scale_factor, "linear"
            )[0]
            for side in coarse.shape[2:]
        )
        wide = torch.einsum("nchw,wx->nhxc", coarse, across[:, columns])
        return torch.einsum("nhxc,hy->nyxc", wide, down[:, rows])


def divergence(scores: Tensor, wanted: Tensor) -> Tensor:
    """From a teacher's soft labels, at each place of two NCHW tensors of scores."""
    given, soft = ((each.float() / TEMPERATURE).log_softmax(1) for each in (scores, wanted))
    return TEMPERATURE**2 * functional.kl_div(given, soft, reduction="none", log_target=True).sum(1)


def _dice_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Over the classes that the batch holds."""
    true = labels.bincount(minlength=probabilities.shape[1])
    right = probabilities.gather(1, labels[:, None])[:, 0]
    both = torch.zeros_like(true, dtype=right.dtype).index_add(0, labels, right)
    dice = 2 * both / (probabilities.sum(dim=0) + true).clamp(min=1)
    return ((1 - dice) * (true > 0)).sum() / (true > 0).sum().clamp(min=1)
