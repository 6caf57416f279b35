"""Six models of smp and transformers: built, briefly trained, saved and run by their libraries."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # it would look for one on import

import albumentations
import numpy as np
import segmentation_models_pytorch as smp
import torch
import transformers
from torch.nn.functional import cross_entropy, interpolate

SMP = ("Unet", "FPN", "DeepLabV3Plus")
TRANSFORMERS = ("Segformer", "UperNet", "MobileViT")
CROP = 64  # of the training images
BATCH = 8


def untrained(name: str, classes: Sequence[str], side: int, **settings: Any) -> tuple[Any, Any]:
    """The network and its preprocessing: on ResNet-18, or the smallest size that is published.

    UperNet is cut down, as its smallest has 60 million weights.
    """
    torch.manual_seed(0)
    if name in SMP:
        settings = {"encoder_name": "resnet18", "encoder_weights": None} | settings
        steps = [albumentations.Resize(side, side), albumentations.Normalize()]
        return getattr(smp, name)(classes=len(classes), **settings), albumentations.Compose(steps)
    size = {"height": side, "width": side}
    processor = transformers.SegformerImageProcessor(size=size)
    if name == "UperNet":
        stages = ["stage1", "stage2", "stage3", "stage4"]
        backbone = transformers.ConvNextConfig(
            depths=[2, 2, 6, 2], hidden_sizes=[40, 80, 160, 320], out_features=stages
        )
        head = {"hidden_size": 128, "auxiliary_in_channels": 160}
        settings = {"backbone_config": backbone, **head} | settings
    elif name == "MobileViT":
        widths = {"hidden_sizes": [64, 80, 96], "neck_hidden_sizes": [16, 16, 24, 48, 64, 80, 320]}
        settings = {**widths, "expand_ratio": 2.0, "output_stride": 16} | settings
        processor = transformers.MobileViTImageProcessor(size=size, crop_size=size)
    config = getattr(transformers, f"{name}Config")(id2label=dict(enumerate(classes)), **settings)
    network = getattr(transformers, f"{name}ForSemanticSegmentation")(config)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()  # MobileViT's start near 0, and a few steps learn nothing
    return network, processor


def train_and_save(network: Any, processor: Any, samples: Any, folder: Path, steps: int) -> None:
    """From scratch, on small crops of (image, labels) pairs."""
    pairs = []
    for image, labels in samples:
        (inputs,) = prepared(processor, image)
        resized = interpolate(torch.tensor(labels)[None, None], inputs.shape[1:], mode="nearest")
        pairs.append((inputs, resized[0, 0].long()))
    random = np.random.default_rng(0)
    optimiser = torch.optim.AdamW(network.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=steps)
    for _ in range(steps):
        crops = []
        for index in random.integers(len(pairs), size=BATCH):
            top, left = random.integers(len(pairs[index][1]) - CROP + 1, size=2)
            crops.append([each[..., top : top + CROP, left : left + CROP] for each in pairs[index]])
        inputs, labels = map(torch.stack, zip(*crops, strict=True))
        scores = interpolate(logits(network, inputs), CROP, mode="bilinear")
        cross_entropy(scores, labels, ignore_index=255).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    whole = torch.stack([inputs for inputs, _ in pairs[:BATCH]])
    torch.optim.swa_utils.update_bn([whole], network)  # global pooling sees more than a crop
    network.eval().save_pretrained(folder)
    processor.save_pretrained(folder)


def prepared(processor: Any, image: np.ndarray) -> torch.Tensor:
    if isinstance(processor, albumentations.BaseCompose):
        return torch.from_numpy(processor(image=image)["image"]).permute(2, 0, 1)[None]
    return processor(image, return_tensors="pt")["pixel_values"]


def logits(network: Any, inputs: torch.Tensor) -> torch.Tensor:
    output = network(inputs)
    return getattr(output, "logits", output)


class TheirPipeline:
    """A saved folder, image in to mask out, as its library's model cards show."""

    def __init__(self, folder: Path) -> None:
        if (folder / "preprocessor_config.json").exists():
            self.network = transformers.AutoModelForSemanticSegmentation.from_pretrained(folder)
            self.processor = transformers.AutoImageProcessor.from_pretrained(folder)
        else:
            self.network = smp.from_pretrained(str(folder), encoder_weights=None)
            self.processor = albumentations.Compose.from_pretrained(folder)

    @torch.inference_mode()
    def __call__(self, image: np.ndarray, run: Callable[..., Any] | None = None) -> np.ndarray:
        """`run` takes the place of the network."""
        inputs = prepared(self.processor, image)
        scores = run(inputs) if run else logits(self.network, inputs)
        if isinstance(self.processor, albumentations.BaseCompose):
            return interpolate(scores, image.shape[:2], mode="bilinear")[0].argmax(0).numpy()
        output = transformers.modeling_outputs.SemanticSegmenterOutput(logits=scores)
        (mask,) = self.processor.post_process_semantic_segmentation(output, [image.shape[:2]])
        return mask.numpy()
