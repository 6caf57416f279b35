"""What a saved image processor of transformers does to an image."""

import re
from typing import Any

import numpy as np
from PIL import Image

from fcnkit.core.errors import ModelError, first_line
from fcnkit.core.sizes import Size
from fcnkit.core.spec import Normalisation
from fcnkit.importers.preprocessing import Preprocessing
from fcnkit.importers.pretrained.folder import Folder
from fcnkit.importers.pretrained.transformers_model import library

# The processors whose steps are known, by the model types that they are the default of.
_PROCESSORS = {
    "segformer": "Segformer",
    "upernet": "Segformer",
    "mobilevit": "MobileViT",
    "mobilevitv2": "MobileViT",
    "mobilenet_v2": "MobileNetV2",
    "beit": "Beit",
    "data2vec-vision": "Beit",
    "dpt": "DPT",
}
# transformers 5 no longer reads these, and published models still have them.
_OLDER_SPELLINGS = {
    "reduce_labels": "do_reduce_labels",
    "do_flip_channels": "do_flip_channel_order",
}
_LIKE_THE_WHOLE = 1.25  # the most that an image's resized side and its crop's may differ by
_FILTERS = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}


def read_processor(folder: Folder, model_type: str) -> Preprocessing:
    file, settings = _settings(folder)
    if settings is None:
        return Preprocessing()
    found = Preprocessing(file)
    saved = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    family = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(saved))
    family = family if saved else _PROCESSORS.get(model_type, model_type)
    if settings.get("auto_map") or family not in _PROCESSORS.values():
        fault = f"is for the processor {str(saved or family)[:80]!r}"
        fault += ", with code of its own (auto_map)" if settings.get("auto_map") else ""
        return Preprocessing(file, size_faults=[fault], value_faults=[fault])
    older = {new: settings[old] for old, new in _OLDER_SPELLINGS.items() if old in settings}
    kind = getattr(library(), f"{family}ImageProcessor")
    try:
        processor = kind.from_dict(settings | older)
        found.reduces_labels = bool(processor.do_reduce_labels)
        _read_size(processor, found)
        _read_values(processor, found)
    except Exception as error:  # a configuration may hold anything
        raise ModelError(
            f"transformers cannot use {file} in {folder} ({first_line(error)}); save it again"
        ) from error
    is_old_pair = "feature_extractor_type" in settings and isinstance(settings.get("size"), list)
    if is_old_pair and found.size and len(set(found.size)) > 1:
        found.size_faults.append("has a size that was once width first, and is now height first")
    return found


def _settings(folder: Folder) -> tuple[str, dict[str, Any] | None]:
    """In the library's own order of preference."""
    whole, alone = "processor_config.json", "preprocessor_config.json"
    inner = folder.settings(whole).get("image_processor") if folder.has(whole) else None
    if isinstance(inner, dict):
        return whole, inner
    return alone, folder.settings(alone) if folder.has(alone) else None


def _read_size(processor: Any, found: Preprocessing) -> None:
    size = _sides(processor.size) if processor.do_resize else {}
    # Segformer's processor has the setting, and does not heed it.
    crops = processor.do_center_crop and "Segformer" not in type(processor).__name__
    if size:
        resample = Image.Resampling(processor.resample)
        found.resample = _FILTERS.get(resample)
        if not found.resample:
            found.size_faults.append(f"resizes with the filter {resample.name} (resample)")
    if size.keys() == {"height", "width"}:
        found.size = Size.of((size["height"], size["width"]))
    if crops:
        _read_crop(size, _sides(processor.crop_size), found)
    elif size and not found.size:
        found.size_faults.append(f"resizes to {size}")
    multiple = getattr(processor, "ensure_multiple_of", None) or 1
    if any(side % multiple for side in found.size or ()):
        found.size_faults.append("rounds its size (ensure_multiple_of)")
    if size and getattr(processor, "keep_aspect_ratio", False):
        found.size_faults.append("keeps each image's shape (keep_aspect_ratio)")
    if getattr(processor, "do_pad", False):
        found.size_faults.append("pads images (do_pad)")


def _read_crop(size: dict[str, int], crop_size: dict[str, int], found: Preprocessing) -> None:
    """A crop leaves part of the image with no mask. The whole can stand in for a large crop."""
    resized = found.size or (size.get("shortest_edge", 0),) * 2
    found.size = crop = Size.of((crop_size["height"], crop_size["width"]))
    ratios = np.divide(resized, crop)
    if ratios.min() < 1 / _LIKE_THE_WHOLE or ratios.max() > _LIKE_THE_WHOLE:
        found.size_faults.append(f"keeps only the central {crop} (do_center_crop)")
    elif "shortest_edge" in size or resized != crop:
        found.size_note = (
            ", in place of the processor's centre crop, which would leave the rest with no mask"
        )


def _sides(size: Any) -> dict[str, int]:
    return {name: side for name, side in dict(size).items() if side}


def _read_values(processor: Any, found: Preprocessing) -> None:
    """By running it on black, red, green and blue: each class heeds other settings."""
    colours = np.uint8(255) * np.eye(4, 3, -1, np.uint8)
    steps_off = {"do_resize": False, "do_center_crop": False, "do_pad": False}
    output = processor(Image.fromarray(np.stack([colours] * 4)), return_tensors="pt", **steps_off)
    black, *primaries = output["pixel_values"][0, :, 0].double().numpy().T
    gains = np.array(primaries) - black  # [image's channel, network's channel]
    is_bgr = bool(gains[0, 2])
    std = 1 / gains.sum(axis=0)
    mean = -black * std
    # Many save a processor with its rescaling off, having done that elsewhere.
    if not processor.do_rescale and mean.max() <= 1 / 255 + 1e-6:
        order = ", and takes BGR (--bgr)" if is_bgr else ""
        found.value_faults.append(f"leaves the rescaling to other code (do_rescale){order}")
        return
    mean, std = (tuple(float(f"{part:.6g}") + 0.0 for part in each) for each in (mean, std))
    found.normalisation = Normalisation(mean, std, "bgr" if is_bgr else "rgb")
