"""Probes: small synthetic images with PyTorch's answers, stored in the model file."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.images.arrays import Pixels
from fcnkit.core.images.files import open_image
from fcnkit.core.sizes import Size
from fcnkit.runtime.parity import Answer

_MAX_STORED_PIXELS = 1 << 26  # a graph of fixed size has probes of that size
_STEPS_PER_HALVING = 8  # a lead is stored as one byte on a logarithmic scale


@dataclass(frozen=True)
class Probes:
    images: Pixels  # NxHxWx3
    answer: Answer

    @property
    def size(self) -> Size:
        return Size(*self.images.shape[1:3])

    def to_dict(self) -> dict[str, Any]:
        """Each array as one base64 PNG, the probes stacked from top to bottom."""
        steps = -_STEPS_PER_HALVING * np.log2(np.clip(self.answer.leads, 2.0**-31, 1))
        return {
            "count": len(self.images),
            "images": _encode(self.images),
            "masks": _encode(self.answer.masks),
            "leads": _encode(steps.round().astype(np.uint8)),
            "unstable": self.answer.unstable,
        }

    @classmethod
    def from_dict(cls, stored: Any, source: object) -> "Probes":
        try:
            images, masks, steps = (
                _decode(stored[key], stored["count"]) for key in ("images", "masks", "leads")
            )
            if not images.shape == (*masks.shape, 3) == (*steps.shape, 3):
                raise ValueError("their sizes differ")
            if not 0 <= (unstable := stored.get("unstable", 0)) <= 1:
                raise ValueError(f"a share of {unstable}")
        except (InputError, KeyError, TypeError, ValueError) as error:
            raise ModelError(f"{source} has damaged probes ({error}); export it again") from error
        leads = np.exp2(steps.astype(np.float32) / -_STEPS_PER_HALVING)
        return cls(images, Answer(masks, leads, unstable))


def _encode(stack: Pixels) -> str:
    file = io.BytesIO()
    Image.fromarray(np.concatenate(list(stack))).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _decode(text: str, count: int) -> Pixels:
    with open_image(base64.b64decode(text)) as image:
        if image.width * image.height > _MAX_STORED_PIXELS or image.mode not in ("L", "RGB"):
            raise ValueError(f"a {image.mode} picture of {image.size}")
        stack = np.asarray(image)
    return stack.reshape(count, -1, *stack.shape[1:])
