"""A model of segmentation_models.pytorch, built by that library's own classes."""

import inspect
import warnings
from typing import Any

from torch import nn

from fcnkit.core.errors import ModelError, first_line, require
from fcnkit.importers.pretrained.folder import CONFIG, Folder
from fcnkit.models.weights import load_weights

CLASS_KEY = "_model_class"
# Any argument that a class does not name goes on to timm, where some name a file or a URL to load.
_OTHER_ARGUMENTS = (
    "decoder_use_batchnorm", "psp_use_batchnorm", "img_size", "dynamic_img_size", "drop_rate",
    "drop_path_rate",
)  # fmt: skip
# These leave each pixel's class as it was, so the network is built without them.
_BINARY_ACTIVATIONS = (None, "identity", "sigmoid")
_ACTIVATIONS = (None, "identity", "softmax", "softmax2d", "logsoftmax", "argmax2d")


def check_config(config: dict[str, Any], folder: Folder) -> dict[str, Any]:
    """The configuration as the library may safely be given it."""

    def refusal(key: str, rule: str) -> ModelError:
        return ModelError(f"{CONFIG} in {folder} has {key!r}: {str(config[key])[:80]!r}; {rule}")

    own_builder = "build the network in a function of your own, and name that with --from"
    if config[CLASS_KEY] not in list(_classes()):
        raise refusal(CLASS_KEY, f"it must be one of {', '.join(_classes())}, or {own_builder}")
    named = inspect.signature(_classes()[config[CLASS_KEY]].__init__).parameters.keys()
    for key in sorted(config.keys() - named - {CLASS_KEY, *_OTHER_ARGUMENTS}):
        raise refusal(key, f"fcnkit does not pass that on, so {own_builder}")
    if ":" in str(config.get("encoder_name")):
        raise refusal("encoder_name", f"that takes the encoder from elsewhere, so {own_builder}")
    if config.get("in_channels", 3) != 3:
        raise refusal("in_channels", "fcnkit runs models of three channels")
    allowed = _BINARY_ACTIVATIONS if config.get("classes", 1) == 1 else _ACTIVATIONS
    if config.get("activation") not in allowed:
        raise refusal(
            "activation",
            f"with {config.get('classes', 1)} output channels, that does not give each pixel one "
            "class, as a mask does. If the highest score is the class, set it to null",
        )
    return config | {"encoder_weights": None, "activation": None}


def build(config: dict[str, Any], folder: Folder) -> nn.Module:
    tensors = folder.tensors()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of older names, and of tensors that we refuse below
        try:
            arguments = {key: value for key, value in config.items() if key != CLASS_KEY}
            model = _classes()[config[CLASS_KEY]](**arguments)
        except Exception as error:  # a configuration may hold anything
            raise ModelError(
                f"segmentation_models_pytorch cannot build the model in {folder} "
                f"({first_line(error)}); save it again"
            ) from error
        # safetensors keeps only one name of a tensor that has several.
        own = model.state_dict(keep_vars=True)
        shared = {id(each): tensors[name] for name, each in own.items() if name in tensors}
        tensors |= {name: shared[id(each)] for name, each in own.items() if id(each) in shared}
        load_weights(model, tensors, folder, f"its weights and its {CONFIG} must be saved together")
    return model


def _classes() -> dict[str, Any]:
    library = require("segmentation_models_pytorch", extra="smp", purpose="A model of that library")
    return {each.__name__: each for each in library.MODEL_ARCHITECTURES_MAPPING.values()}
