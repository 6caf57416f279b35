"""`--from FILE:FUNCTION`: the one place where code is run, because the user named it."""

import importlib
import inspect
import sys
import traceback
from importlib import util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fcnkit.core.errors import InputError
from fcnkit.importers.unwrap import Tensors, without_prefixes, without_training_state
from fcnkit.models.weights import load_weights

_COUNT_NAMES = ("num_classes", "n_classes", "n_class", "classes", "num_class")


def build_module(
    option: str, tensors: Tensors, weights: object, class_count: int | None
) -> nn.Module:
    """Call the user's function, and load these tensors into its module, unless it has."""
    module = _build(option, class_count, tensors)
    wanted = module.state_dict().keys()
    # The network's own top layer may be called `module`, which is taken for a wrapper's prefix.
    variants = [
        *without_prefixes(tensors),
        {f"module.{key}": each for key, each in tensors.items()},
    ]
    tensors = max(variants, key=lambda each: len(wanted & each.keys()))
    tensors = without_training_state(tensors, wanted)
    if wanted == tensors.keys() or _digest(module.state_dict()) != _digest(tensors):
        load_weights(module, tensors, weights, f"make {option} build the network that was trained")
    return module


def build_loaded_module(option: str, class_count: int | None) -> nn.Module:
    """With no weights to give it. Layers that it left at random differ between two calls."""
    module = _build(option, class_count, {})
    first = {name: each.clone() for name, each in module.named_parameters()}
    second = dict(_build(option, class_count, {}).named_parameters())
    if random := [name for name, each in first.items() if not each.equal(second.get(name, -each))]:
        raise InputError(
            f"--from {option} leaves {random[0]} at random; make it load all of the weights, or "
            "name their file too"
        )
    return module


def _digest(tensors: Tensors) -> tuple[int, int]:
    """The count of the values and the sum of their bits, however they are named, split or turned.

    A library may rename a file's tensors as it loads them, as transformers does.
    """
    floats = [
        each for each in tensors.values() if isinstance(each, Tensor) and each.is_floating_point()
    ]
    bits = (each.float().contiguous().view(torch.int32).sum().item() for each in floats)
    return sum(each.numel() for each in floats), int(sum(bits))


def _build(option: str, class_count: int | None, tensors: Tensors) -> nn.Module:
    place, _, name = option.rpartition(":")
    if not place or not name.isidentifier():
        raise InputError(f"--from is {option!r}; write FILE:FUNCTION, such as my_model.py:build")
    try:
        module = _call(getattr(_import(place), name), class_count, tensors)
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        is_theirs = frame.filename != __file__ and "<" not in frame.filename
        where = f" at {frame.filename}:{frame.lineno}" if is_theirs else ""
        raise InputError(
            f"--from {option} failed{where}: {type(error).__name__}: {error}. It must name a "
            "function or class that returns the nn.Module, given nothing or the count of --classes"
        ) from error
    if not isinstance(module, nn.Module):
        raise InputError(
            f"--from {option} returns a {type(module).__name__}; it must be an nn.Module"
        )
    while hasattr(module, "_orig_mod") or isinstance(module, nn.DataParallel):
        module = getattr(module, "_orig_mod", None) or module.module
    return module


def _call(build: Any, class_count: int | None, tensors: Tensors) -> Any:
    """The class count goes to the function's one required argument, or to its `num_classes`."""
    names = [
        each.name
        for each in inspect.signature(build).parameters.values()
        if each.name in _COUNT_NAMES
        or (each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    ]
    if len(names) != 1 or not class_count:
        return build()
    # Two classes may be one channel: the weights say which.
    if class_count == 2 and any(each.ndim == 4 and len(each) == 1 for each in tensors.values()):
        module = build(**{names[0]: 1})
        if _shapes(module.state_dict()) == _shapes(tensors):
            return module
    return build(**{names[0]: class_count})


def _shapes(tensors: Tensors) -> list[tuple[int, ...]]:
    kept = without_training_state(tensors).values()
    return sorted(tuple(each.shape) for each in kept if each.ndim)


def _import(place: str) -> Any:
    """As if it were run in this folder: a file's package and its neighbours can be imported."""
    path, here = Path(place).absolute(), Path.cwd()
    is_file = path.suffix == ".py" or path.exists()
    sys.path[:0] = map(str, [here, path.parent] if is_file else [here])
    if not is_file:
        return importlib.import_module(place)
    root = here if here in path.parents else path.parent
    while (root / "__init__.py").exists():
        root = root.parent
        sys.path.insert(0, str(root))
    name = ".".join([*path.parent.relative_to(root).parts, f"_fcnkit_from_{path.stem}"])
    spec = util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{place} is no Python file")
    module = sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
