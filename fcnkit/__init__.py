"""From labelled images to a segmentation model running fast on a device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fcnkit.core.errors import CheckFailedError, FcnkitError, InputError, ModelError, SetupError

if TYPE_CHECKING:
    from fcnkit.core.spec import ModelSpec
    from fcnkit.runtime.regions.region import Region
    from fcnkit.runtime.segmentation import Segmentation
    from fcnkit.runtime.segmenter import Segmenter

__version__ = "0.1.0"
__all__ = [
    "CheckFailedError",
    "FcnkitError",
    "InputError",
    "ModelError",
    "ModelSpec",
    "Region",
    "Segmentation",
    "Segmenter",
    "SetupError",
]

# Imported on first use, so that `fcnkit --help` loads neither NumPy nor onnx.
_LAZY = {
    "ModelSpec": "core.spec",
    "Region": "runtime.regions.region",
    "Segmentation": "runtime.segmentation",
    "Segmenter": "runtime.segmenter",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fcnkit' has no attribute {name!r}")
    return getattr(import_module(f"fcnkit.{_LAZY[name]}"), name)
