"""Draws a small data set of discs, boxes and triangles, in the Pascal VOC layout."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from fcnkit.core.files import write_bytes
from fcnkit.core.images.files import save_image
from fcnkit.core.sizes import Size
from fcnkit.core.voc import VOC_COLOURS
from fcnkit.data.labels.class_file import CLASS_FILE
from fcnkit.data.layouts.folders import VOC_IMAGES, VOC_LISTS, VOC_MASKS
from fcnkit.runtime.segmentation import palette_image

CLASSES = ("background", "disc", "box", "triangle")
_TINTS = {1: (200, 90, 70), 2: (80, 170, 110), 3: (90, 110, 210)}


def draw_shapes(folder: Path, counts: dict[str, int], size: Size, seed: int = 0) -> None:
    """`counts` gives each split's number of images."""
    random = np.random.default_rng(seed)
    for split, count in counts.items():
        names = [f"{split}{number:03}" for number in range(count)]
        for name in names:
            image, mask = _scene(size, random)
            save_image(image, folder / VOC_IMAGES / f"{name}.jpg")
            labels = palette_image(np.asarray(mask), VOC_COLOURS[: len(CLASSES)])
            save_image(labels, folder / VOC_MASKS / f"{name}.png")
        write_bytes(folder / VOC_LISTS / f"{split}.txt", "".join(f"{n}\n" for n in names).encode())
    write_bytes(folder / CLASS_FILE, "".join(f"{name}\n" for name in CLASSES).encode())


def _scene(size: Size, random: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    clouds = random.integers(60, 200, (3, 4, 1)) + random.integers(-25, 25, (3, 4, 3))
    image = Image.fromarray(clouds.astype(np.uint8)).resize(size[::-1], Image.Resampling.BICUBIC)
    mask = Image.new("L", image.size)
    for label in random.permutation(list(_TINTS)).tolist():
        x, y = random.uniform(0.1, 0.9, 2) * image.size
        circle = (x, y, random.uniform(0.12, 0.26) * min(size))
        turn = random.uniform(0, 360)
        colour = tuple((_TINTS[label] + random.integers(-40, 40, 3)).tolist())
        for canvas, fill in ((image, colour), (mask, label)):
            ImageDraw.Draw(canvas).regular_polygon(circle, (48, 4, 3)[label - 1], turn, fill)
    grainy = np.asarray(image) + random.normal(0, 6, (*size, 3))
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8)), mask
