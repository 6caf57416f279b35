"""DINOv2 (Oquab et al., 2023) as a backbone: one token for each 32x32 pixels.

Its own patches are 14x14. Shrinking the image by 14/32 is linear, so here it is a 2x2 average
followed by a 16x16 kernel that has the rest of the shrinking folded in. No operation needs a size
other than a tensor's own, so the exported graph has no arithmetic on shapes.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.models.backbones import Backbone, Features

HUB_WEIGHTS = "facebook/dinov2-small"
DEPTH = 12
_HEAD_WIDTH = 64  # in every published size
_KERNEL = 16


class Dimensions(NamedTuple):
    """By default the small model's. Only a teacher has others, apart from the depth."""

    depth: int = DEPTH
    width: int = 384
    hidden: int = 1536
    positions: int = 37  # along each side of the stored grid
    registers: int = 0

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Dimensions":
        """From tensors with Hugging Face's names."""
        hidden, width = tensors["encoder.layer.0.mlp.fc1.weight"].shape
        return cls(
            sum(name.endswith("layer_scale1.lambda1") for name in tensors), width, hidden,
            round((tensors["embeddings.position_embeddings"].shape[1] - 1) ** 0.5),
            len(tensors.get("embeddings.register_tokens", [[]])[0]),
        )  # fmt: skip


class Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.heads = max(width // _HEAD_WIDTH, 1)
        self.norm1, self.norm2 = (nn.LayerNorm(width, eps=1e-6) for _ in range(2))
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        query, key, value = (
            layer(normed).unflatten(2, (self.heads, -1))
            for layer in (self.query, self.key, self.value)
        )
        tokens = tokens + self.mix(_attend(query, key, value).transpose(1, 2).flatten(2))
        return tokens + self.fc2(_gelu(self.fc1(self.norm2(tokens))))


class DinoV2(Backbone):
    """Its features are the tokens halfway up, which still tell textures apart, and the last."""

    def __init__(self, dimensions: Dimensions) -> None:
        super().__init__()
        depth, width, hidden, positions, registers = dimensions
        self.channels = {32: 2 * width}
        self.patches = nn.Conv2d(3, width, _KERNEL, stride=_KERNEL)
        self.positions = nn.Parameter(0.02 * torch.randn(1, width, positions, positions))
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.registers = nn.Parameter(torch.zeros(1, registers, width)) if registers else None
        self.blocks = nn.ModuleList(Block(width, hidden) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)

    def up_to(self, stride: int) -> nn.ModuleList:
        """All of it: every layer works at one stride."""
        return nn.ModuleList([self])

    def forward(self, image: Tensor) -> Features:
        patches = self.patches(functional.avg_pool2d(image, 2))
        positions = functional.interpolate(self.positions, patches.shape[2:], mode="bilinear")
        # Zero padding, plus the class token, puts that token first with no need of a batch size.
        tokens = (patches + positions).flatten(2).transpose(1, 2) - self.class_token
        tokens = functional.pad(tokens, (0, 0, 1, 0)) + self.class_token
        places = slice(1, None)
        if self.registers is not None:
            places = slice(1, tokens.shape[1])
            tokens = torch.cat([tokens, self.registers.expand(len(tokens), -1, -1)], dim=1)
        taps, half = [], len(self.blocks) // 2
        for blocks in (self.blocks[:half], self.blocks[half:]):
            for block in blocks:
                tokens = block(tokens)
            taps.append(self.norm(tokens)[:, places].transpose(1, 2).reshape(patches.shape))
        return {32: torch.cat(taps, dim=1)}

    def renamed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """From Hugging Face's names, with each constant factor folded into its linear layer."""
        if not holds_dinov2(tensors):
            return tensors
        positions = tensors["embeddings.position_embeddings"]
        kernel = tensors["embeddings.patch_embeddings.projection.weight"]
        shrink = functional.interpolate(
            torch.eye(_KERNEL)[None, None],
            (kernel.shape[2], _KERNEL),
            None,
            "bicubic",
            antialias=True,
        )[0, 0]
        ours = {
            "positions": positions[:, 1:].mT.unflatten(2, self.positions.shape[2:]),
            "class_token": tensors["embeddings.cls_token"] + positions[:, :1],
            "patches.weight": shrink.T @ kernel @ shrink,
            "patches.bias": tensors["embeddings.patch_embeddings.projection.bias"],
            "norm.weight": tensors["layernorm.weight"],
            "norm.bias": tensors["layernorm.bias"],
        }
        if "embeddings.register_tokens" in tensors:
            ours["registers"] = tensors["embeddings.register_tokens"]
        for block in range(len(self.blocks)):
            theirs, one = f"encoder.layer.{block}", torch.ones(1)
            layers = {
                "norm1": ("norm1", one),
                "norm2": ("norm2", one),
                "query": ("attention.attention.query", one * _HEAD_WIDTH**-0.5),
                "key": ("attention.attention.key", one),
                "value": ("attention.attention.value", one),
                "mix": ("attention.output.dense", tensors[f"{theirs}.layer_scale1.lambda1"]),
                "fc1": ("mlp.fc1", one),
                "fc2": ("mlp.fc2", tensors[f"{theirs}.layer_scale2.lambda1"]),
            }
            for name, (its, factor) in layers.items():
                for part in ("weight", "bias"):
                    tensor = tensors[f"{theirs}.{its}.{part}"]
                    ours[f"blocks.{block}.{name}.{part}"] = (tensor.t() * factor).t()
        return ours


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """[N, token, head, channel] in, [N, head, token, channel] out. The query is scaled already."""
    query, value = query.transpose(1, 2), value.transpose(1, 2)
    if torch.onnx.is_in_onnx_export():  # the exporter's own form has arithmetic on shapes
        return (query @ key.permute(0, 2, 3, 1)).softmax(dim=-1) @ value
    return functional.scaled_dot_product_attention(query, key.transpose(1, 2), value, scale=1)


def _gelu(values: Tensor) -> Tensor:
    if torch.onnx.is_in_onnx_export():  # ONNX Runtime does not fuse the exporter's own form
        return values * (torch.erf(values / 2**0.5) + 1) * 0.5
    return functional.gelu(values)


def holds_dinov2(tensors: object) -> bool:
    return isinstance(tensors, Mapping) and "encoder.layer.0.layer_scale1.lambda1" in tensors
