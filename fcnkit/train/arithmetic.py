"""The fastest way to do a training step's arithmetic on each kind of processor."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from fcnkit.train.winograd import winograd_convolutions


def fastest_dtype(device: torch.device) -> torch.dtype:
    """A 16-bit type only where the processor has instructions for it; emulated, it is slower."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if features.get("avx512_bf16") else torch.float32


def fastest_arithmetic(*models: nn.Module) -> AbstractContextManager[Any]:
    device = next(models[0].parameters()).device
    dtype = fastest_dtype(device)
    if dtype == torch.float32 and device.type == "cpu":
        return winograd_convolutions(nn.ModuleList(models))
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
