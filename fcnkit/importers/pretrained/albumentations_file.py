"""What a saved albumentations pipeline does to an image. The library itself is not needed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fcnkit.core.errors import InputError, ModelError, first_line
from fcnkit.core.sizes import Size
from fcnkit.core.spec import Normalisation
from fcnkit.importers.preprocessing import Preprocessing
from fcnkit.importers.pretrained.folder import Folder

_FOR_INFERENCE = "albumentations_config_eval.json"
_NO_CHANGE = ("ToTensorV2", "NoOp")
_SIZE_STEPS = ("Pad", "Crop", "MaxSize", "Resize", "Scale")  # parts of their names
_INTER_LINEAR = (1, 5)  # OpenCV's numbers for it, and for its bit-exact twin


def read_albumentations(folder: Folder) -> Preprocessing:
    files = sorted(path.name for path in folder.path.glob("albumentations_config*.json"))
    if not files:
        return Preprocessing()
    found = Preprocessing(_FOR_INFERENCE if _FOR_INFERENCE in files else files[0])
    if len(files) > 1 and found.file != _FOR_INFERENCE:
        fault = f"is one of several pipelines, and none is {_FOR_INFERENCE}"
        return Preprocessing(found.file, size_faults=[fault], value_faults=[fault])
    settings = folder.settings(found.file)
    try:
        for name, step in _steps(settings["transform"]):
            _read_step(name, step, found)
    except (InputError, KeyError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise ModelError(
            f"{found.file} in {folder} is no saved pipeline ({first_line(error)}); save it again"
        ) from error
    if not found.normalisation and not found.value_faults:
        found.value_faults.append("has no Normalize, so other code may have scaled the values")
    return found


def _steps(step: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Those that can run, in order, out of any nested lists."""
    name = str(step["__class_fullname__"]).rpartition(".")[2]
    if name in ("Compose", "Sequential") and step.get("p", 1) == 1:
        for inner in step["transforms"]:
            yield from _steps(inner)
    elif name not in _NO_CHANGE and (step.get("always_apply") or step.get("p", 1)):
        yield name, step


def _read_step(name: str, step: dict[str, Any], found: Preprocessing) -> None:
    is_certain = step.get("always_apply") or step.get("p", 1) == 1
    if name == "Resize" and is_certain and not found.size:
        found.size = Size.of((step["height"], step["width"]))
        if step.get("interpolation", 1) in _INTER_LINEAR and not step.get("area_for_downscale"):
            found.resample = "linear"
        else:
            found.size_faults.append("resizes with another interpolation than INTER_LINEAR")
    elif name == "Normalize" and is_certain and not found.normalisation:
        if step.get("normalization", "standard") != "standard":
            found.value_faults.append("normalises each image by its own values (normalization)")
            return
        scale = step["max_pixel_value"] / 255
        mean, std = (
            tuple(float(f"{part * scale:.6g}") for part in np.broadcast_to(step[key], 3))
            for key in ("mean", "std")
        )
        found.normalisation = Normalisation(mean, std, "rgb")
    elif any(part in name for part in _SIZE_STEPS):
        found.size_faults.append(f"has the step {name[:80]!r}")
    else:
        found.value_faults.append(f"has the step {name[:80]!r}")
