"""What a model stores of how its data was read, so that no option is needed twice."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from fcnkit.core.errors import ModelError
from fcnkit.core.spec import ModelSpec
from fcnkit.data.labels.class_list import ClassList
from fcnkit.data.options import DataOptions

_PATHS = ("images", "masks")
_SETTINGS = ("exif", "snap_masks", "resize_masks")


def record(options: DataOptions, own: ClassList | None, used: ClassList | None) -> dict[str, Any]:
    """`own` is what the data says of its classes, and `used` what the options made of that."""
    stored = {name: value for name in _SETTINGS if (value := getattr(options, name))}
    for name in _PATHS:
        if value := getattr(options, name):
            path = Path(value)
            for base in (options.folder or Path(), Path(options.folder or "").absolute()):
                path = path.relative_to(base) if path.is_relative_to(base) else path
            if _stays_inside(path.as_posix()):
                stored[name] = path.as_posix()
    if used and (own or used.colours or used.void_ids):
        fields = asdict(replace(used, names=None, file=None))
        stored["classes"] = {"for": _digest(own)} | {k: v for k, v in fields.items() if v}
    return stored


def with_settings(options: DataOptions, stored: Mapping[str, Any]) -> DataOptions:
    unset = (name for name in _SETTINGS if name in stored and not getattr(options, name))
    return replace(options, **{name: stored[name] for name in unset})


def with_paths(options: DataOptions, stored: Mapping[str, Any]) -> DataOptions:
    unset = (name for name in _PATHS if name in stored and not getattr(options, name))
    paths: dict[str, Any] = {name: str(stored[name]) for name in unset}
    return replace(options, **paths) if all(map(_stays_inside, paths.values())) else options


def classes_as_in_training(own: ClassList | None, model: ModelSpec) -> ClassList | None:
    """If the data says of its classes what it said then. They have the model's names."""
    stored = model.data_options.get("classes")
    if not isinstance(stored, dict) or stored.get("for") != _digest(own):
        return None
    try:
        ids, void_ids = (tuple(map(int, stored.get(key, ()))) for key in ("ids", "void_ids"))
        colours, void_colours = (
            tuple((int(red), int(green), int(blue)) for red, green, blue in stored.get(key, ()))
            for key in ("colours", "void_colours")
        )
        if {len(ids), len(colours)} - {0, len(model.classes)}:
            raise ValueError("they do not fit its classes")
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(
            f"the model's data_options are damaged ({error}); use --classes"
        ) from error
    classes = ClassList.of(model.classes, ids, colours)
    by_name = bool(stored.get("by_name"))
    return replace(classes, void_ids=void_ids, void_colours=void_colours, by_name=by_name)


def _digest(classes: ClassList | None) -> str:
    stated = classes and (classes.names, classes.ids, classes.colours, classes.void_ids)
    return hashlib.sha256(repr(stated).encode(errors="replace")).hexdigest()[:16]


def _stays_inside(path: str) -> bool:
    return not PureWindowsPath(path).anchor and ".." not in PureWindowsPath(path).parts
