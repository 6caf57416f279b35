"""DINOv2-S (Oquab et al., 2023) as a backbone: one token for each 32x32 pixels.

Its own patches are 14x14. Shrinking the image by 14/32 is linear, so here it is a 2x2 average
followed by a 16x16 kernel that has the rest of the shrinking folded in. No operation needs a size
other than a tensor's own, so the exported graph has no arithmetic on shapes.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.models.backbones import Backbone, Features

HUB_WEIGHTS = "facebook/dinov2-small"
WIDTH = 384
DEPTH = 12
HEADS = 6
_POSITIONS = 37  # along each side of the stored grid
_KERNEL = 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(WIDTH, eps=1e-6) for _ in range(2))
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.fc1, self.fc2 = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm1(tokens)
        query, key, value = (
            layer(normed).unflatten(2, (HEADS, -1)) for layer in (self.query, self.key, self.value)
        )
        attention = (query.transpose(1, 2) @ key.permute(0, 2, 3, 1)).softmax(dim=-1)
        tokens = tokens + self.mix((attention @ value.transpose(1, 2)).transpose(1, 2).flatten(2))
        return tokens + self.fc2(_gelu(self.fc1(self.norm2(tokens))))


class DinoV2(Backbone):
    def __init__(self) -> None:
        super().__init__()
        self.channels = {32: WIDTH}
        self.patches = nn.Conv2d(3, WIDTH, _KERNEL, stride=_KERNEL)
        self.positions = nn.Parameter(0.02 * torch.randn(1, WIDTH, _POSITIONS, _POSITIONS))
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.norm = nn.LayerNorm(WIDTH, eps=1e-6)

    def up_to(self, stride: int) -> nn.ModuleList:
        """All of it: every layer works at one stride."""
        return nn.ModuleList([self])

    def forward(self, image: Tensor) -> Features:
        patches = self.patches(functional.avg_pool2d(image, 2))
        positions = functional.interpolate(self.positions, patches.shape[2:], mode="bilinear")
        # Zero padding, plus the class token, puts that token first with no need of a batch size.
        tokens = (patches + positions).flatten(2).mT - self.class_token
        tokens = functional.pad(tokens, (0, 0, 1, 0)) + self.class_token
        for block in self.blocks:
            tokens = block(tokens)
        return {32: self.norm(tokens)[:, 1:].mT.reshape(patches.shape)}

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
            "positions": positions[:, 1:].mT.unflatten(2, (_POSITIONS, _POSITIONS)),
            "class_token": tensors["embeddings.cls_token"] + positions[:, :1],
            "patches.weight": shrink.T @ kernel @ shrink,
            "patches.bias": tensors["embeddings.patch_embeddings.projection.bias"],
            "norm.weight": tensors["layernorm.weight"],
            "norm.bias": tensors["layernorm.bias"],
        }
        for block in range(DEPTH):
            theirs, one = f"encoder.layer.{block}", torch.ones(1)
            layers = {
                "norm1": ("norm1", one),
                "norm2": ("norm2", one),
                "query": ("attention.attention.query", one * (WIDTH / HEADS) ** -0.5),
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


def _gelu(values: Tensor) -> Tensor:
    if torch.compiler.is_exporting():  # ONNX Runtime does not fuse the exporter's own form
        return values * (torch.erf(values / 2**0.5) + 1) * 0.5
    return functional.gelu(values)


def holds_dinov2(tensors: object) -> bool:
    return isinstance(tensors, Mapping) and "encoder.layer.0.layer_scale1.lambda1" in tensors
