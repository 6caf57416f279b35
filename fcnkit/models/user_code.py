"""`--from FILE:FUNCTION`: the one place where code is run, because the user named it."""

import importlib
import inspect
import sys
import traceback
from importlib import util
from pathlib import Path
from typing import Any

from torch import nn

from fcnkit.models.importers import state_dict_in
from fcnkit.models.weights import fill, read_tensors
from fcnkit.runtime.errors import InputError


def built_and_filled(option: str, weights: Path, class_count: int | None) -> nn.Module:
    """A function that needs one argument is given the class count."""
    tensors = state_dict_in(read_tensors(weights), weights)
    place, _, name = option.rpartition(":")
    if not place or not name.isidentifier():
        raise InputError(f"--from is {option!r}; write FILE:FUNCTION, such as my_model.py:build")
    try:
        build = getattr(_imported(place), name)
        needed = [
            each
            for each in inspect.signature(build).parameters.values()
            if each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        module = (
            build(**{needed[0].name: class_count}) if len(needed) == 1 and class_count else build()
        )
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = (
            ""
            if frame.filename == __file__ or "<" in frame.filename
            else f" at {frame.filename}:{frame.lineno}"
        )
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

    # The network's top layer may be called `module`; or the file adds a name, as Lightning's do.
    wanted = module.state_dict().keys()
    variants = [
        tensors,
        {f"module.{key}": tensor for key, tensor in tensors.items()},
        {key.partition(".")[2]: tensor for key, tensor in tensors.items()},
    ]
    tensors = max(variants, key=lambda each: (len(each) == len(tensors), len(wanted & each.keys())))
    fill(module, tensors, weights, f"make {option} build the network that was trained")
    return module


def _imported(place: str) -> Any:
    path = Path(place).absolute()
    if path.suffix != ".py" and not path.exists():
        return importlib.import_module(place)
    spec = util.spec_from_file_location(f"_fcnkit_from_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{place} is no Python file")
    sys.path.append(str(path.parent))  # for its neighbours, also those that it imports later
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
