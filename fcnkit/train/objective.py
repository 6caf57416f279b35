"""What training minimises: cross-entropy, and a term that weighs every class alike."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.models import FCN
from fcnkit.runtime.voc import VOID
from fcnkit.train.teaching.mimic import Mimic

SCORES_A_CROP = 1 << 18  # at most; full-size scores would cost a fifth of a step on a CPU


class Objective(nn.Module):
    """The loss on a lattice of pixels at a random offset, so that all count in the long run."""

    def __init__(self, model: FCN, mimic: Mimic | None, *, overlap: bool) -> None:
        super().__init__()
        self.model, self.mimic, self._overlap = model, mimic, overlap
        self.class_weights: Tensor | None = None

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
        scores = self._upsampled(coarse, rows, columns)
        with torch.autocast(inputs.device.type, enabled=False):
            scores, labels = scores.float().flatten(0, 2), labels[:, rows, columns].flatten()
            logs, known = scores.log_softmax(1), labels != VOID
            weights = self.class_weights
            loss = functional.nll_loss(
                logs, labels.long(), weights, ignore_index=VOID, reduction="sum"
            )
            loss = loss / known.sum().clamp(min=1)  # 0, not NaN, for a batch that is all void
            if self._overlap:
                loss = loss + _dice_loss(logs.exp()[known], labels[known].long())
        if self.mimic:
            loss = loss + self.mimic(features, coarse, hints)
        return loss, labels, scores.detach().max(dim=1).indices.to(torch.uint8)

    def _upsampled(self, coarse: Tensor, rows: slice, columns: slice) -> Tensor:
        """The full-size scores at those rows and columns, with the classes last."""
        upsample = self.model.upsample
        if not isinstance(upsample, nn.Upsample):
            return upsample(coarse)[:, :, rows, columns].permute(0, 2, 3, 1)
        down, across = (
            functional.interpolate(
                torch.eye(side, device=coarse.device)[None], None, upsample.scale_factor, "linear"
            )[0]
            for side in coarse.shape[2:]
        )
        wide = torch.einsum("nchw,wx->nhxc", coarse, across[:, columns])
        return torch.einsum("nhxc,hy->nyxc", wide, down[:, rows])


def _dice_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Over the classes that the batch holds."""
    true = labels.bincount(minlength=probabilities.shape[1])
    right = probabilities.gather(1, labels[:, None])[:, 0]
    both = torch.zeros_like(true, dtype=right.dtype).index_add(0, labels, right)
    dice = 2 * both / (probabilities.sum(dim=0) + true).clamp(min=1)
    return ((1 - dice) * (true > 0)).sum() / (true > 0).sum().clamp(min=1)
