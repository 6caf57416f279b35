"""What training minimises: cross-entropy, and Dice, which weighs every class alike."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.core.voc import VOID
from fcnkit.models import Network, TrainableNetwork
from fcnkit.models.backbones import Features

SCORES_A_CROP = 1 << 18  # at most; full-size scores would cost a fifth of a step on a CPU
# Extra weight helps rare classes: IoU is highest with a threshold under one half.
RARITY_POWER = 0.3
MAX_CLASS_WEIGHT = 2.0


class Teacher(nn.Module):
    """One extra loss, from a batch's `teacher_targets`. This one adds nothing."""

    def forward(self, targets: Tensor, features: Features, scores: Tensor) -> Tensor:
        """`features` and `scores` are the student's, as `backbone_and_scores` gives them."""
        return torch.zeros(())


class Objective(nn.Module):
    """The loss on a lattice of pixels at a random offset, so that all count in the long run."""

    def __init__(self, model: Network, teacher: Teacher, *, dice: bool) -> None:
        super().__init__()
        self.model, self.teacher, self._dice = model, teacher, dice
        self._class_weights: Tensor | None = None
        self._extra_loss = teacher.forward

    def stop_distilling(self) -> None:
        """The teacher stays a submodule, so that a resumed run finds the same tensors."""
        self.teacher.requires_grad_(False)
        self._extra_loss = Teacher().forward

    def weight_rare_classes(self, rarity: np.ndarray) -> None:
        weights = np.minimum((rarity / rarity.min()) ** RARITY_POWER, MAX_CLASS_WEIGHT)
        self._class_weights = torch.tensor(weights).to(next(self.parameters()))

    def forward(
        self,
        inputs: Tensor,
        labels: Tensor,
        teacher_targets: Tensor,
        cached: Features | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and the lattice's labels and best classes. `cached` spares the backbone."""
        if cached and isinstance(self.model, TrainableNetwork):
            features, coarse = cached, self.model.head(inputs, cached)
        else:
            features, coarse = self.model.backbone_and_scores(inputs)
        step = 1
        while coarse.shape[1] * labels[0].numel() > SCORES_A_CROP * step**2 and step < 8:
            step *= 2
        top, left = torch.randint(step, (2,)).tolist()
        rows, columns = slice(top, None, step), slice(left, None, step)
        scores = self.model.upsampled_at(coarse, inputs, rows, columns)
        with torch.autocast(inputs.device.type, enabled=False):
            scores, labels = scores.float().flatten(0, 2), labels[:, rows, columns].flatten()
            logs, known = scores.log_softmax(1), labels != VOID
            loss = functional.nll_loss(
                logs, labels.long(), self._class_weights, ignore_index=VOID, reduction="sum"
            )
            loss = loss / known.sum().clamp(min=1)  # 0, not NaN, for a batch that is all void
            if self._dice:
                loss = loss + _dice_loss(logs.exp()[known], labels[known].long())
        loss = loss + self._extra_loss(teacher_targets, features, coarse)
        return loss, labels, scores.detach().max(dim=1).indices.to(torch.uint8)


def _dice_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Over the classes that the batch holds."""
    true = labels.bincount(minlength=probabilities.shape[1])
    right = probabilities.gather(1, labels[:, None])[:, 0]
    both = torch.zeros_like(true, dtype=right.dtype).index_add(0, labels, right)
    dice = 2 * both / (probabilities.sum(dim=0) + true).clamp(min=1)
    return ((1 - dice) * (true > 0)).sum() / (true > 0).sum().clamp(min=1)
