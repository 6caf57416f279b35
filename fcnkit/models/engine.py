"""The PyTorch engine, so that a checkpoint runs wherever an exported model does."""

import torch
from torch import nn

from fcnkit.core.errors import InputError
from fcnkit.core.images.arrays import Pixels, own_rgb
from fcnkit.core.spec import ModelSpec
from fcnkit.models.reference import best_classes, full_size_scores
from fcnkit.runtime.engines.base import SCORE_STEP, Engine, FinishedRun, Run, check_finite


class TorchEngine(Engine):
    """Runs a module in eval mode, in fp32, on the device that holds it."""

    name = "pytorch"

    def __init__(self, module: nn.Module, spec: ModelSpec) -> None:
        self._module, self.spec = module, spec
        device = next(module.parameters()).device
        place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        self.description = f"PyTorch {torch.__version__} on {place}"

    def _start(self, images: Pixels, bgr: bool, overlap: bool) -> Run:
        rgb = own_rgb(images, bgr)
        scores = full_size_scores(self._module, self.spec, rgb)
        check_finite(scores.sum(dim=(2, 3)).cpu().numpy())
        sample = scores[..., ::SCORE_STEP, ::SCORE_STEP]
        kept = sample.contiguous().cpu().numpy() if self.keeps_scores else None
        return FinishedRun(best_classes(scores), rgb, scores=kept)


def best_device(index: int = 0) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if not 0 <= index < torch.cuda.device_count():
        raise InputError(
            f"the device is {index}; this machine's GPUs are 0 to {torch.cuda.device_count() - 1}"
        )
    return torch.device("cuda", index)
