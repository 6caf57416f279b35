"""Finding the weights in whatever a training script saved."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from fcnkit.core.errors import ModelError
from fcnkit.models.tensor_file import Placeholder, holds_code

Tensors = dict[str, Tensor]

_WRAPPERS = ("model_state_dict", "state_dict", "model", "model_state", "net", "network", "weights")
_PREFIXES = re.compile(r"^(?:module\.|_orig_mod\.)+")
# A loss's class weights, a metric's counts, and AveragedModel's step count: no part of the network.
_TRAINING_STATE = re.compile(
    r"(^|\.)(\w*(criteri|loss|metric)\w*|(train|val|valid|test)_\w+|b?ce|dice|focal)\."
    r"|(^|\.)(n_averaged|(class|loss|pos)_weights?)$"
)
_MAX_PREFIXES = 6


def state_dict_in(stored: Any, path: Path) -> Tensors:
    """Out of whatever a training script wrapped it in, less the prefixes that wrappers add."""
    while isinstance(stored, dict):
        inner = {
            key: value
            for key, value in stored.items()
            if isinstance(value, dict)
            and _holds_weights(value)
            and not _TRAINING_STATE.search(f"{key}.")
        }
        chosen = next((key for key in _WRAPPERS if key in inner), None)
        modules = [stored[key] for key in _WRAPPERS if _is_module(stored.get(key))]
        if chosen is None and modules:
            stored = modules[0]
            break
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
    if isinstance(stored, Placeholder):
        raise holds_code(path, type(stored).__name__)
    raise ModelError(
        f"{path} holds no state dict; save one with torch.save(model.state_dict(), path)"
    )


def without_training_state(tensors: Tensors, wanted: Collection[str] = ()) -> Tensors:
    """`wanted` names what the network has, in case it holds its own loss."""
    return {
        key: each
        for key, each in tensors.items()
        if key in wanted or not _TRAINING_STATE.search(key)
    }


def without_prefixes(tensors: Tensors) -> Iterator[Tensors]:
    """As they are, then with one more level of their most common prefix removed each time.

    Lightning, for one, saves the network under an attribute's name.
    """
    for _ in range(_MAX_PREFIXES):
        yield tensors
        tops = Counter(key.partition(".")[0] for key in tensors if "." in key)
        prefix = max(tops, key=tops.__getitem__, default="") + "."
        shorter = {key.removeprefix(prefix): each for key, each in tensors.items()}
        if not tops or len(shorter) < len(tensors):  # two would get the same name
            return
        tensors = shorter


def _is_module(value: Any) -> bool:
    parts = value if isinstance(value, Placeholder) else []
    return any(isinstance(state, dict) and "_modules" in state for state in parts)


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
