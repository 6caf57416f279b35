"""Fitting an image to an engine: as it is, resized, or in tiles."""

from numbers import Integral

from fcnkit.core.errors import InputError
from fcnkit.core.images.arrays import Floats, Pixels, own_rgb, resize_image
from fcnkit.core.sizes import GRID, MAX_IMAGE_PIXELS, Size, check_max_side
from fcnkit.core.tiling import least_tile, margin_of, tile_for
from fcnkit.runtime.engines.base import Engine, Run
from fcnkit.runtime.enlarge import enlarge_planes
from fcnkit.runtime.tiles import run_in_tiles


class Fitter:
    def __init__(self, engine: Engine, max_side: int | None, tile: int | None) -> None:
        check_max_side(max_side)
        self._engine, spec = engine, engine.spec
        if spec.fixed_size and (max_side or tile):
            raise InputError(
                f"this model runs only at {Size(*spec.fixed_size)}, and every image is resized to "
                "that; drop max_side and tile (--max-side and --tile)"
            )
        self._scaling, self._tile = spec.scaling.with_max_side(max_side), tile
        self.margin = margin_of(spec)
        least = least_tile(self.margin)
        if tile is not None and (not isinstance(tile, Integral) or tile < least or tile % GRID):
            raise InputError(
                f"tile is {tile!r}; it must be a multiple of {GRID}, and at least {least} for this "
                f"model's margin of {self.margin}"
            )

    def is_tiled(self, size: Size) -> bool:
        return bool(self.tile_for(self.run_size(size)))

    def untiled_run_size(self, size: Size) -> Size:
        """For a frame on the GPU."""
        if self.is_tiled(size):
            raise InputError(
                f"the GPU frame is {size.spelled_out()}, which must be tiled, and only host images "
                "are; copy it to a NumPy array, or shrink it with max_side"
            )
        return self.run_size(size)

    def start(self, pixels: Pixels, *, bgr: bool, overlap: bool, is_private: bool) -> Run:
        """`is_private` says that nobody else can change the RGB pixels, so they need no copy."""
        size = Size(*pixels.shape[:2])
        if size.height * size.width > MAX_IMAGE_PIXELS:
            raise InputError(
                f"the image is {size.spelled_out()}, and {MAX_IMAGE_PIXELS:,} pixels is the most; "
                "cut it up"
            )
        run_size = self.run_size(size)
        tile = self.tile_for(run_size)
        if not tile and run_size == size:
            return self._engine.start(pixels[None], bgr=bgr, overlap=overlap)
        if not tile and self._engine.resizes(size):
            return self._engine.start_resized(pixels, run_size, bgr=bgr, overlap=overlap)
        rgb = pixels if is_private else own_rgb(pixels, bgr)
        small = resize_image(rgb, run_size, self._engine.spec.resample)
        if tile:
            run = run_in_tiles(self._engine, small, tile, self.margin)
        else:
            run = self._engine.start(small[None], overlap=overlap)
        return run if small is rgb else _ResizedRun(run, rgb[None])

    def run_size(self, size: Size) -> Size:
        if not self._tile:
            self._scaling.check(size)
        return self._scaling.run_size(size, tiled=bool(self._tile))

    def tile_for(self, size: Size) -> Size | None:
        limits = self._engine.limits
        return tile_for(self._engine.spec, size, self._tile, limits.max_size if limits else None)


class _ResizedRun(Run):
    """The run of a resized image, with its results brought back to the image's size."""

    def __init__(self, small: Run, images: Pixels) -> None:
        self._small, self._images, self._size = small, images, Size(*images.shape[1:3])
        self._masks: Pixels | None = None

    def wait(self) -> None:
        self.masks()

    def masks(self) -> Pixels:
        if self._masks is None:
            self._masks = self._small.mask_at(self._size)[None]
        return self._masks

    def images(self) -> Pixels:
        return self._images

    def extra(self) -> Floats:
        return enlarge_planes(self._small.extra(), self._size)

    def scores(self) -> Floats | None:
        return self._small.scores()
