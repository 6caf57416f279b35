"""Fitting an image to an engine: as it is, resized, or in tiles."""

import logging
from numbers import Integral

from fcnkit.core.errors import InputError
from fcnkit.core.images import Floats, Pixels, own_rgb, resize_image
from fcnkit.core.sizes import GRID, MAX_IMAGE_PIXELS, Size, check_max_side
from fcnkit.runtime.engines.base import Engine, Run
from fcnkit.runtime.enlarge import enlarge_mask, enlarge_planes
from fcnkit.runtime.tiles import least_tile, run_in_tiles

WHOLE_PIXELS, TILE = (
    2048 * 2048,
    1408,
)  # a larger image is tiled; ResNet-18 needs 300 MB a megapixel
MARGIN_WITH_POOLING = 128  # no margin makes tiles exact there
FAR_LARGER = 3  # times the longest side that the model was trained on

log = logging.getLogger("fcnkit")


class Fitter:
    def __init__(self, engine: Engine, max_side: int | None, tile: int | None) -> None:
        check_max_side(max_side)
        self._engine, spec = engine, engine.spec
        if spec.fixed_size and (max_side or tile):
            raise InputError(
                f"this model runs only at {Size(*spec.fixed_size)}, and every image is resized to "
                "that; drop max_side and tile (--max-side and --tile)"
            )
        self._max_side, self._tile = max_side or spec.max_side, tile
        self._margin = MARGIN_WITH_POOLING if spec.margin is None else spec.margin
        least = least_tile(self._margin)
        if tile is not None and (not isinstance(tile, Integral) or tile < least or tile % GRID):
            raise InputError(
                f"tile is {tile!r}; it must be a multiple of {GRID}, and at least {least} for this "
                f"model's margin of {self._margin}"
            )
        self._usual_side = None if self._max_side or tile else spec.trained_side

    def is_tiled(self, size: Size) -> bool:
        return bool(self._tile_for(self._run_size(size)))

    def untiled_run_size(self, size: Size) -> Size:
        """For a frame on the GPU."""
        if self.is_tiled(size):
            raise InputError(
                f"the GPU frame is {size.spelled_out()}, which must be tiled, and only host images "
                "are; copy it to a NumPy array, or shrink it with max_side"
            )
        return self._run_size(size)

    def start(self, pixels: Pixels, *, bgr: bool, overlap: bool, is_private: bool) -> Run:
        """`is_private` says that nobody else can change the RGB pixels, so they need no copy."""
        size = Size(*pixels.shape[:2])
        if size.height * size.width > MAX_IMAGE_PIXELS:
            raise InputError(
                f"the image is {size.spelled_out()}, and {MAX_IMAGE_PIXELS:,} pixels is the most; "
                "cut it up"
            )
        self._mention_if_far_larger(size)
        run_size = self._run_size(size)
        tile = self._tile_for(run_size)
        if not tile and run_size == size:
            return self._engine.start(pixels[None], bgr=bgr, overlap=overlap)
        if not tile and self._engine.resizes(size):
            return self._engine.start_resized(pixels, run_size, bgr=bgr, overlap=overlap)
        rgb = pixels if is_private else own_rgb(pixels, bgr)
        small = resize_image(rgb, run_size)
        if tile:
            run = run_in_tiles(self._engine, small, tile, self._margin)
        else:
            run = self._engine.start(small[None], overlap=overlap)
        return run if small is rgb else _ResizedRun(run, rgb[None])

    def _run_size(self, size: Size) -> Size:
        fixed = self._engine.spec.fixed_size
        return Size(*fixed) if fixed else size.shrunk(self._max_side)

    def _tile_for(self, size: Size) -> Size | None:
        """None if the image runs whole, or the engine must be left to refuse it."""
        spec, limits = self._engine.spec, self._engine.limits
        if spec.fixed_size or (spec.margin is None and not self._tile):
            return None
        side = self._tile or max(size.padded())
        if not self._tile and size.height * size.width > WHOLE_PIXELS:
            side = max(TILE, 4 * self._margin)
        tile = Size(*(min(side, limit) for limit in (limits.max_size if limits else (side, side))))
        cut = [longest for length, longest in zip(size, tile, strict=True) if length > longest]
        return tile if cut and min(cut) >= least_tile(self._margin) else None

    def _mention_if_far_larger(self, size: Size) -> None:
        usual = self._usual_side
        if usual and max(size) >= FAR_LARGER * usual:
            self._usual_side = None
            log.warning(
                "an image is %s, and the model was trained on none longer than %d; it runs at full "
                "resolution. If it shows the same kind of scene with more pixels, as a phone photo "
                "does, shrink it with max_side=%d (--max-side); if it shows more ground at the "
                "same scale, as an aerial picture does, tile=%d (--tile) says so",
                size, usual, usual, max(TILE, 4 * self._margin),
            )  # fmt: skip


class _ResizedRun(Run):
    """The run of a resized image, with its results brought back to the image's size."""

    def __init__(self, small: Run, images: Pixels) -> None:
        self._small, self._images, self._size = small, images, Size(*images.shape[1:3])
        self._masks: Pixels | None = None

    def wait(self) -> None:
        self.masks()

    def masks(self) -> Pixels:
        if self._masks is None:
            self._masks = enlarge_mask(self._small.masks()[0], self._size)[None]
        return self._masks

    def images(self) -> Pixels:
        return self._images

    def extra(self) -> Floats:
        return enlarge_planes(self._small.extra(), self._size)
