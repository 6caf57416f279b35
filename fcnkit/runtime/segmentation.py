"""Segmentation: one image's mask, and the usual things to do with it."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from fcnkit.core.errors import InputError, check_choice
from fcnkit.core.files import PathLike, check_output
from fcnkit.core.images.arrays import Floats, Pixels, own_rgb
from fcnkit.core.images.files import save_image
from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import VOC_COLOURS, VOID, Colour
from fcnkit.runtime.engines.base import Run

if TYPE_CHECKING:
    from fcnkit.runtime.engines.gpu.arrays import DeviceArray
    from fcnkit.runtime.regions.region import Region

_BAND_ROWS = 16
MASK_KIND = "predicted mask"
PREDICTED = "model-labelled by fcnkit"  # in a saved mask, which tells it from one that is not


class Segmentation:
    """What a Segmenter returns. Later frames, and closing the Segmenter, do not change it."""

    def __init__(
        self,
        run: Run,
        spec: ModelSpec,
        index: int = 0,
        source: Path | None = None,
        gives_uncertainty: bool = False,
    ) -> None:
        self._run, self._source, self._gives_uncertainty = run, source, gives_uncertainty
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

    @cached_property
    def confidence(self) -> Floats:
        """HxW float32: the winning class's probability."""
        if not self.spec.extra:
            raise InputError("this model gives only masks; export it with --with confidence")
        if self.spec.extra == "confidence":
            return np.ascontiguousarray(self._run.extra()[0, 0])
        return 1 / np.exp(self.logits - self.logits.max(axis=0)).sum(axis=0)

    @cached_property
    def logits(self) -> Floats:
        """CxHxW float32 scores."""
        if self.spec.extra != "logits":
            raise InputError("this model gives no scores; export it with --with logits")
        return np.ascontiguousarray(self._run.extra()[0])

    @cached_property
    def uncertainty(self) -> float | None:
        """Higher where the mask is more likely wrong. None if the model gives only a mask."""
        from fcnkit.runtime.uncertainty import doubt_of

        if not self._gives_uncertainty:
            raise InputError("the scores were not kept; open the Segmenter with uncertainty=True")
        doubt = doubt_of(self._run, self.spec)
        return doubt.uncertainty if doubt else None

    def regions(self, name: str | None = None, *, min_area: float = 0) -> list["Region"]:
        """The 8-connected regions of a class, or of all but the background, largest first."""
        from fcnkit.runtime.regions.region import find_regions

        labels = self.spec.foreground
        if name is not None:
            check_choice("the class", name, self.spec.classes)
            labels = [self.spec.classes.index(name)]
        return find_regions(self.mask, self.spec.classes, labels, min_area)

    def mask_of(self, name: str) -> NDArray[np.bool_]:
        """HxW: True where the class of that name is."""
        check_choice("the class", name, self.spec.classes)
        return self.mask == self.spec.classes.index(name)

    @property
    def areas(self) -> dict[str, float]:
        """Each class's share of the image, 0 for those that are absent."""
        return shares_of(Image.fromarray(self.mask).histogram(), self.spec)

    def colorize(self) -> Pixels:
        """HxWx3 RGB, through the palette."""
        return np.array(self.spec.palette, np.uint8).take(self.mask, axis=0, mode="clip")

    def overlay(self, opacity: float = 0.5) -> Pixels:
        """HxWx3 RGB: the class colours, but for the background's, over the image as it was."""
        if not 0 <= opacity <= 1:
            raise InputError(f"the opacity is {opacity}; it must be 0 to 1")
        image, mask = self._run.images()[0], self.mask
        image = image if image.flags.c_contiguous else own_rgb(image)
        shares, colours = np.zeros((2, 256, 3), np.uint16)  # in 256ths; void has none
        shares[self.spec.foreground] = round(256 * opacity)
        colours[: len(self.spec.palette)] = self.spec.palette
        tints, rests = colours * shares + np.uint16(128), np.uint16(256) - shares

        def blend(pixels: Pixels, labels: Pixels) -> NDArray[np.uint16]:
            mixed = rests.take(labels, axis=0) * pixels
            mixed += tints.take(labels, axis=0)
            return np.right_shift(mixed, 8, out=mixed)

        result = np.empty(image.shape, np.uint8)
        for top in range(0, len(mask), _BAND_ROWS):
            rows = slice(top, top + _BAND_ROWS)
            # Looking colours up is the slow part, and most columns keep their class down a band.
            result[rows] = blend(image[rows], mask[top])
            rest = (mask[rows] != mask[top]).any(axis=0).nonzero()[0]
            result[rows, rest] = blend(image[rows].take(rest, 1), mask[rows].take(rest, 1))
        return result

    def save(self, path: PathLike) -> None:
        """Write a palette PNG whose pixel values are the class ids."""
        check_output(Path(path), (".png",), *([self._source] if self._source else []))
        notes = PngInfo()
        notes.add_text("Comment", PREDICTED)
        save_image(palette_image(self.mask, self.spec.palette), path, MASK_KIND, pnginfo=notes)


def shares_of(counts: Sequence[int], spec: ModelSpec) -> dict[str, float]:
    """From the number of pixels with each value. Void counts in no share."""
    total = max(sum(counts[: len(spec.classes)]), 1)
    return {name: counts[label] / total for label, name in enumerate(spec.classes)}


def palette_image(mask: Pixels, palette: Sequence[Colour]) -> Image.Image:
    """A palette picture whose pixel values are the class ids; void has VOC's cream colour."""
    colours = [*palette, *[VOC_COLOURS[VOID]] * (256 - len(palette))]
    picture = Image.fromarray(mask)
    picture.putpalette([part for colour in colours for part in colour])
    return picture
