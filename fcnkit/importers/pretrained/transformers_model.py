"""A semantic segmentation model of transformers, built by that library's own classes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fcnkit.core.errors import ModelError, first_line, require
from fcnkit.importers.pretrained.folder import CONFIG, Folder
from fcnkit.models.weights import misfit

_OWN_BUILDER = "If you trust it, load it in a function of your own, and name that with --from"
_REFUSED = {
    "auto_map": "needs code from outside transformers",
    "quantization_config": "is quantised",
    "fusion_config": "has fused layers",
    "transformers_weights": "keeps its weights under another name",
}
# These choose among kernels that compute the same, and may name one on the hub.
_KERNEL_CHOICE = re.compile(r"_?(attn|experts)_implementation.*|kernel_config|use_kernels")


def library() -> Any:
    return require("transformers", extra="transformers", purpose="A model from transformers")


def check_config(config: dict[str, Any], folder: Folder) -> dict[str, Any]:
    """The configuration as the library may safely be given it."""
    config = _without_outside_code(config, folder)
    if folder.has("adapter_config.json"):
        raise ModelError(f"{folder} holds an adapter; merge it into its model, and save that")
    kind, classes = config["model_type"], _segmentation_classes()
    saved = config.get("architectures") or [classes.get(str(kind), kind)]
    if saved != [classes.get(str(kind))]:
        raise ModelError(
            f"{folder} holds {str(saved[0] if isinstance(saved, list) else saved)[:80]!r}, which "
            f"is not one of transformers' semantic segmentation models: {', '.join(classes)}, "
            "saved as ...ForSemanticSegmentation"
        )
    return config


def build(config: dict[str, Any], folder: Folder) -> nn.Module:
    """The library loads the tensors, as only it knows how their names have changed over time."""
    kind, tensors = (
        getattr(library(), _segmentation_classes()[config["model_type"]]),
        folder.tensors(),
    )
    try:
        with _quiet():
            model, report = kind.from_pretrained(
                None,
                config=kind.config_class.from_dict(config),
                state_dict=tensors,
                dtype=torch.float32,
                attn_implementation="eager",
                use_kernels=False,
                ignore_mismatched_sizes=True,  # so that they are reported, and refused below
                output_loading_info=True,
            )
    except Exception as error:  # a configuration may hold anything
        raise ModelError(
            f"transformers cannot build the model in {folder} ({first_line(error)}); save it again"
        ) from error
    faults = {
        "lacks": sorted(each for each in report["missing_keys"] if "num_batches_" not in each),
        "has the left-over": sorted(report["unexpected_keys"]),
        "has another shape for": sorted(each[0] for each in report["mismatched_keys"]),
    }
    if any(faults.values()):
        raise misfit(folder, faults, f"its weights and its {CONFIG} must be saved together")
    return model


def class_names(config: dict[str, Any], folder: Folder) -> tuple[str, ...] | None:
    """From `id2label`. A name that repeats, as in some lists of ADE20K's, gets its id."""
    labels = config.get("id2label")
    if not labels:
        return None
    if not isinstance(labels, dict) or set(labels) != set(map(str, range(len(labels)))):
        raise ModelError(
            f"id2label in {folder} must number its classes from 0, as the network does, and it "
            f"begins {str(labels)[:80]}; name the classes in the network's order with --classes"
        )
    names = [" ".join(str(labels[str(label)]).split()) for label in range(len(labels))]
    if names == [f"LABEL_{label}" for label in range(len(names))]:
        return None
    names = ["background", *names] if len(names) == 1 else names
    return tuple(
        f"{name} {label}".strip() if not name or name in names[:label] else name
        for label, name in enumerate(names)
    )


def _segmentation_classes() -> dict[str, str]:
    """By model type."""
    library()
    from transformers.models.auto import modeling_auto

    return modeling_auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES


def _without_outside_code(config: dict[str, Any], folder: Folder) -> dict[str, Any]:
    for key, meaning in _REFUSED.items():
        if config.get(key):
            raise ModelError(f"{folder} {meaning} ({key} in {CONFIG}). {_OWN_BUILDER}")
    backbone = config.get("backbone")
    is_plain_timm = config.get("model_type") == "timm_backbone" and ":" not in str(backbone)
    if backbone and not config.get("backbone_config") and not is_plain_timm:
        raise ModelError(
            f"{folder} takes its backbone from elsewhere ({str(backbone)[:80]!r} in {CONFIG}). "
            f"{_OWN_BUILDER}"
        )
    return {
        key: _without_outside_code(value, folder)
        if key.endswith("config") and isinstance(value, dict)
        else value
        for key, value in config.items()
        if not _KERNEL_CHOICE.fullmatch(key)
    }


@contextmanager
def _quiet() -> Iterator[None]:
    """Its table of tensors that did not load would come before our one error."""
    logging = library().logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
