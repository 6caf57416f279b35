"""Finding the weights in whatever a training script saved."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from fcnkit.core.errors import ModelError

Tensors = dict[str, Tensor]

_WRAPPERS = ("model_state_dict", "state_dict", "model", "model_state", "net", "network", "weights")
_PREFIXES = re.compile(r"^(?:module\.|_orig_mod\.)+")


def state_dict_in(stored: Any, path: Path) -> Tensors:
    """Out of whatever a training script wrapped it in, less the prefixes that wrappers add."""
    while isinstance(stored, dict):
        inner = {
            key: val for key, val in stored.items() if isinstance(val, dict) and _holds_weights(val)
        }
        chosen = next((key for key in _WRAPPERS if key in inner), None)
        if chosen is None and len(inner) > 1:
            raise ModelError(
                f"{path} holds several sets of weights ({', '.join(map(str, inner))}); save the "
                f"one that you mean: torch.save(torch.load(path)[{next(iter(inner))!r}], new_path)"
            )
        if inner:
            stored = inner[next(iter(inner)) if chosen is None else chosen]
        elif _holds_weights(stored):
            return {
                _PREFIXES.sub("", key).replace("._orig_mod.", "."): value
                for key, value in stored.items()
                if isinstance(key, str) and isinstance(value, Tensor)
            }
        else:
            break
    raise ModelError(
        f"{path} holds no state dict; save one with torch.save(model.state_dict(), path)"
    )


def _holds_weights(stored: dict[Any, Any], depth: int = 3) -> bool:
    """An optimiser's state is not taken for weights: its tensors lie under numbers."""
    return any(
        isinstance(key, str)
        and (
            isinstance(val, Tensor)
            or (depth > 0 and isinstance(val, dict) and _holds_weights(val, depth - 1))
        )
        for key, val in stored.items()
    )
