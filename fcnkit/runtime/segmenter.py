"""Segmenter: image in, mask out."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fcnkit.runtime.engines.base import Engine, EngineOptions, Run
from fcnkit.runtime.engines.choose import open_engine
from fcnkit.runtime.errors import InputError, check_choice
from fcnkit.runtime.files import PathLike
from fcnkit.runtime.gpu.arrays import is_on_gpu
from fcnkit.runtime.image_files import read_image
from fcnkit.runtime.images import Pixels, as_rgb, own_rgb, resize_image, resize_mask
from fcnkit.runtime.profile import Profile, SizeLike
from fcnkit.runtime.segmentation import Segmentation
from fcnkit.runtime.sizes import Size, check_max_side
from fcnkit.runtime.spec import ModelSpec

CHANNEL_ORDERS = ("rgb", "bgr")


class Segmenter:
    """Runs an exported `.onnx`, or a built `.engine`. Safe to share between threads.

    engine: "trt", "cuda" or "cpu" runs on that or fails; "auto" takes the first of them that this
        machine has, and `segment.engine` says which.
    precision: "fp16" converts an fp32 model as it loads.
    device: the GPU's number.
    threads: for the `cpu` engine; by default, the cores that this process may use.
    channels: the order of arrays' channels, "bgr" for OpenCV. Files and PIL images state their own.
    max_side: shrink larger images to this before running; the mask still has the image's size.
    min_size, opt_size, max_size: the sizes that a `trt` engine is built for, as (height, width).
    """

    def __init__(
        self,
        model: PathLike | Engine,
        engine: str = "auto",
        *,
        precision: str | None = None,
        device: int = 0,
        threads: int | None = None,
        channels: str = "rgb",
        max_side: int | None = None,
        min_size: SizeLike | None = None,
        opt_size: SizeLike | None = None,
        max_size: SizeLike | None = None,
    ) -> None:
        check_choice("channels", channels, CHANNEL_ORDERS)
        check_max_side(max_side)
        if not isinstance(model, Engine):
            sizes = (min_size, opt_size, max_size)
            profile = Profile.of(*sizes) if any(sizes) else None
            options = EngineOptions(
                precision=precision, device=device, threads=threads, profile=profile
            )
            model = open_engine(model, engine, options)
        self._engine, self._channels = model, channels
        self._max_side = max_side or model.spec.max_side

    @property
    def spec(self) -> ModelSpec:
        return self._engine.spec

    @property
    def engine(self) -> str:
        """The name of the engine in use."""
        return self._engine.name

    def __call__(self, image: Any, *, channels: str | None = None) -> Segmentation:
        """Segment a path, bytes, a PIL image, an HxWx3 or HxW uint8 array, or a GPU frame."""
        run, result = self._start(image, channels, index=0, overlap=False)
        run.wait()
        return result

    def stream(
        self, frames: Iterable[Any], *, channels: str | None = None
    ) -> Iterator[Segmentation]:
        """Segment frames in order. It reads a few frames ahead, to keep the engine busy."""
        if isinstance(frames, str | bytes | os.PathLike) or getattr(frames, "ndim", 4) != 4:
            raise InputError("stream() takes many frames, and this is one; call segment(image)")
        started: deque[tuple[Run, Segmentation]] = deque()

        def finish(leaving: int) -> Iterator[Segmentation]:
            while len(started) > leaving:
                run, result = started.popleft()
                run.wait()
                yield result

        numbered = enumerate(frames)
        while True:
            try:
                index, frame = next(numbered)
                started.append(self._start(frame, channels, index, overlap=True))
            except Exception as error:
                yield from finish(leaving=0)  # the good frames before a bad one are not lost
                if isinstance(error, StopIteration):
                    return
                raise
            yield from finish(leaving=self._engine.runs_in_flight - 1)

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> "Segmenter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Segmenter {self.engine}: {self._engine.description}, {self.spec.precision}>"

    def _start(
        self, image: Any, channels: str | None, index: int, overlap: bool
    ) -> tuple[Run, Segmentation]:
        if channels is not None:
            check_choice("channels", channels, CHANNEL_ORDERS)
        bgr = (channels or self._channels) == "bgr"
        if is_on_gpu(image):
            run = self._engine.start_on_device(image, bgr, overlap, self._max_side)
        else:
            run = self._start_on_host(*_host_pixels(image, bgr, self.spec.value_range), overlap)
        source = Path(image) if isinstance(image, str | os.PathLike) else None
        return run, Segmentation(run, self.spec, index, source)

    def _start_on_host(self, pixels: Pixels, bgr: bool, overlap: bool) -> Run:
        size = Size(*pixels.shape[:2])
        if size.shrunk(self._max_side) == size:
            return self._engine.start(pixels[None], bgr=bgr, overlap=overlap)
        rgb = own_rgb(pixels[None], bgr)
        small = resize_image(rgb[0], size.shrunk(self._max_side))
        return _EnlargedRun(self._engine.start(small[None], overlap=overlap), rgb)


class _EnlargedRun(Run):
    """The run of a shrunk image, with its mask brought back to the image's size."""

    def __init__(self, small: Run, images: Pixels) -> None:
        self._small: Run | None = small
        self._images = images

    def wait(self) -> None:
        if self._small:
            size = Size(*self._images.shape[1:3])
            self._masks, self._small = resize_mask(self._small.masks()[0], size)[None], None

    def masks(self) -> Pixels:
        self.wait()
        return self._masks

    def images(self) -> Pixels:
        return self._images


def _host_pixels(image: Any, bgr: bool, value_range: tuple[int, int] | None) -> tuple[Pixels, bool]:
    """An HxWx3 array, and whether its channels are BGR."""
    if isinstance(image, bytearray | memoryview):
        image = bytes(image)
    if isinstance(image, str | os.PathLike | bytes | Image.Image):
        return read_image(image, value_range), False
    if not hasattr(image, "__array__"):
        raise InputError(
            f"the image is a {type(image).__name__}; pass a path, bytes, a PIL image or a uint8 "
            "array (OpenCV gives None for a frame that it could not read)"
        )
    pixels = as_rgb(np.asarray(image), value_range)
    if pixels.strides[2] < 0:  # `frame[..., ::-1]`: undo the view, which is slow to copy
        return pixels[..., ::-1], not bgr
    return pixels, bgr
