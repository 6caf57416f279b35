"""Overlays with a legend, contact sheets, and grids of image, prediction and truth."""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fcnkit.core.images.arrays import Pixels, resize_image, resize_mask
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import VOC_COLOURS, VOID, Colour
from fcnkit.runtime.segmentation import Segmentation, palette_image

CELL = 256
_GAP, _CAPTION, _SHEET_COLUMNS = 4, 24, 6


def overlay_with_legend(result: Segmentation) -> Image.Image:
    shares = zip(result.areas.items(), result.spec.palette, strict=True)
    entries = [
        (f"{name} {share:.1%}" if share >= 0.001 else f"{name} <0.1%", colour)
        for (name, share), colour in sorted(shares, key=lambda entry: -entry[0][1])
        if share
    ]
    return _with_legend(Image.fromarray(result.overlay()), entries)


def overlay_with_inset_legend(result: Segmentation) -> Pixels:
    """For a video, whose size must not change. A frame with no room for the legend has none."""
    overlay, spec = result.overlay(), result.spec
    shares = list(result.areas.values())
    if entries := _entries([label for label in spec.foreground if shares[label]], spec):
        legend = _legend_alone(overlay.shape[1], tuple(entries))[:, : overlay.shape[1]]
        if 4 * len(legend) <= len(overlay):
            overlay[-len(legend) :, : legend.shape[1]] = legend
    return overlay


@lru_cache(64)
def _legend_alone(width: int, entries: tuple[tuple[str, Colour], ...]) -> Pixels:
    """Without the white on its right."""
    legend = np.asarray(_with_legend(Image.new("RGB", (width, 0)), entries))
    return legend[:, : np.flatnonzero((legend < 255).any(axis=(0, 2)))[-1] + 2 * _GAP]


def comparison_grid(
    examples: Sequence[tuple[Pixels, Pixels, Pixels]], spec: ModelSpec
) -> Image.Image:
    """One row for each (image, prediction, truth)."""
    sizes = [Size(*image.shape[:2]).shrunk(CELL) for image, _, _ in examples]
    step = max(max(size.width for size in sizes), 4 * _CAPTION) + _GAP
    height = _CAPTION + sum(size.height + _GAP for size in sizes)
    sheet = Image.new("RGB", (3 * step - _GAP, height), "white")
    for column, caption in enumerate(("image", "prediction", "truth")):
        font = ImageFont.load_default(16)
        ImageDraw.Draw(sheet).text((column * step + _GAP, 2), caption, "black", font)
    top, labels = _CAPTION, set()
    for (image, *masks), size in zip(examples, sizes, strict=True):
        sheet.paste(Image.fromarray(resize_image(image, size)), (0, top))
        for column, mask in enumerate(masks, start=1):
            sheet.paste(palette_image(resize_mask(mask, size), spec.palette), (column * step, top))
            labels.update(np.unique(mask).tolist())
        top += size.height + _GAP
    return _with_legend(sheet, _entries(labels, spec))


def tinted(image: Pixels, mask: Pixels, spec: ModelSpec) -> Image.Image:
    """The mask's colours over the image, at the image's size."""
    colours = palette_image(resize_mask(mask, Size(*image.shape[:2])), spec.palette)
    return Image.blend(Image.fromarray(image), colours.convert("RGB"), 0.6)


def contact_sheet(examples: Iterable[tuple[str, Pixels, Pixels]], spec: ModelSpec) -> Image.Image:
    """Each (name, image, truth) as one tinted picture."""
    cells, labels = [], set()
    for name, image, truth in examples:
        cell = Image.new("RGB", (CELL + _GAP, CELL + _CAPTION), "white")
        small = resize_image(image, Size(*truth.shape).shrunk(CELL))
        cell.paste(tinted(small, truth, spec), (0, _CAPTION - _GAP))
        ImageDraw.Draw(cell).text((0, 2), name[:36], "black", ImageFont.load_default(12))
        cells.append(cell)
        labels.update(np.flatnonzero(Image.fromarray(truth).histogram()).tolist())
    (width, height), columns = cells[0].size, min(len(cells), _SHEET_COLUMNS)
    sheet = Image.new("RGB", (columns * width, -(-len(cells) // columns) * height), "white")
    for place, cell in enumerate(cells):
        sheet.paste(cell, (place % columns * width, place // columns * height))
    return _with_legend(sheet, _entries(labels, spec))


def _entries(labels: Collection[int], spec: ModelSpec) -> list[tuple[str, Colour]]:
    named = enumerate(zip(spec.classes, spec.palette, strict=True))
    void = [("(unlabelled)", VOC_COLOURS[VOID])] * (VOID in labels)
    return [entry for label, entry in named if label in labels] + void


def _with_legend(picture: Image.Image, entries: Iterable[tuple[str, Colour]]) -> Image.Image:
    """The legend goes below the picture, so that it hides none of it."""
    em = max(12, picture.width // 60)
    font = ImageFont.load_default(em)
    placed: list[tuple[int, int, str, Colour]] = []
    left, top, width = em // 2, picture.height + em // 2, picture.width
    for text, colour in entries:
        length = round(font.getlength(text[:60])) + 2 * em
        if placed and left + length > width:
            left, top = em // 2, top + 3 * em // 2
        placed.append((left, top, text[:60], colour))
        left += length + em // 2
        width = max(width, left)
    sheet = Image.new("RGB", (width, top + 3 * em // 2), "white")
    sheet.paste(picture)
    draw = ImageDraw.Draw(sheet)
    for left, top, text, colour in placed:
        draw.rectangle((left, top, left + em, top + em), colour, outline="grey")
        draw.text((left + 3 * em // 2, top - em // 8), text, "black", font)
    return sheet
