"""Segmentation: one image's mask, and the usual things to do with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from fcnkit.runtime.engines.base import Run
from fcnkit.runtime.errors import InputError
from fcnkit.runtime.files import PathLike, check_output
from fcnkit.runtime.image_files import save_image
from fcnkit.runtime.images import Pixels
from fcnkit.runtime.spec import ModelSpec
from fcnkit.runtime.voc import VOC_COLOURS, VOID, Colour

if TYPE_CHECKING:
    from fcnkit.runtime.gpu.arrays import DeviceArray

PREDICTED = "model-labelled by fcnkit"  # in a saved mask, which tells it from one that is not


class Segmentation:
    """What a Segmenter returns. Later frames, and closing the Segmenter, do not change it."""

    def __init__(
        self, run: Run, spec: ModelSpec, index: int = 0, source: Path | None = None
    ) -> None:
        self._run, self._source = run, source
        self.spec = spec
        self.index = index  # the frame's number in a stream

    @property
    def mask(self) -> Pixels:
        """HxW uint8 class ids, the image's size. The caller owns the array."""
        return self._run.masks()[0]

    @property
    def device_mask(self) -> "DeviceArray":
        """The mask in GPU memory, for `torch.from_dlpack`, `cupy.asarray` and the like."""
        return self._run.device_mask()

    @property
    def areas(self) -> dict[str, float]:
        """Each class's share of the image, 0 for those that are absent."""
        counts = Image.fromarray(self.mask).histogram()
        return {
            name: counts[label] / self.mask.size for label, name in enumerate(self.spec.classes)
        }

    def colorize(self) -> Pixels:
        """HxWx3 RGB, through the palette."""
        return np.array(self._colours())

    def overlay(self, opacity: float = 0.5) -> Pixels:
        """HxWx3 RGB: the class colours over the image as it was when it was segmented."""
        if not 0 <= opacity <= 1:
            raise InputError(f"the opacity is {opacity}; it must be 0 to 1")
        image = Image.fromarray(self._run.images()[0])
        return np.array(Image.blend(image, self._colours(), opacity))

    def save(self, path: PathLike) -> None:
        """Write a palette PNG whose pixel values are the class ids."""
        check_output(Path(path), (".png",), *([self._source] if self._source else []))
        notes = PngInfo()
        notes.add_text("Comment", PREDICTED)
        save_image(palette_image(self.mask, self.spec.palette), path, pnginfo=notes)

    def _colours(self) -> Image.Image:
        return palette_image(self.mask, self.spec.palette).convert("RGB")


def palette_image(mask: Pixels, palette: Sequence[Colour]) -> Image.Image:
    """A palette picture whose pixel values are the class ids; void has VOC's cream colour."""
    colours = [*palette, *[VOC_COLOURS[VOID]] * (256 - len(palette))]
    picture = Image.fromarray(mask)
    picture.putpalette([part for colour in colours for part in colour])
    return picture
