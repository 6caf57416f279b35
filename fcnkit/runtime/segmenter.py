"""Segmenter: image in, mask out."""

import math
import os
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fcnkit.core.errors import InputError, check_choice
from fcnkit.core.files import PathLike
from fcnkit.core.images.arrays import Pixels, as_rgb
from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import Size, SizeLike, check_max_side
from fcnkit.core.spec import CHANNEL_ORDERS, ModelSpec, parse_bands
from fcnkit.runtime.engines.base import SIDE_BY_SIDE_PIXELS, Engine, EngineOptions, Run, SizeRange
from fcnkit.runtime.engines.choose import open_engine
from fcnkit.runtime.engines.gpu.arrays import is_on_gpu
from fcnkit.runtime.frame_reader import LatestFrames
from fcnkit.runtime.resize_or_tile import Fitter
from fcnkit.runtime.segmentation import Segmentation

WARM_UP_FRAMES = 4  # enough for a GPU engine to capture its graph
_FILES = (str, os.PathLike, bytes, Image.Image)


class Segmenter:
    """Runs an exported `.onnx`, or a built `.engine`. Safe to share between threads.

    engine: "trt", "cuda", "openvino", "mnn" or "cpu" runs on that or fails. "auto" takes the one
        that the model was tuned for, or else the fastest here; `segment.engine` says which.
    precision: "fp16" converts an fp32 model as it loads; "bf16" is for the `openvino` engine.
    device: the GPU's number.
    threads: for a CPU engine; by default, the cores that this process may use.
    channels: the order of arrays' channels, "bgr" for OpenCV. Files and PIL images state their own.
    max_side: shrink larger images to this before running; the mask still has the image's size.
    tile: cut larger images into overlapping tiles of this side; by default only very large ones.
        Unless the model has a `scale`, an image far larger than its training images needs one of
        these two.
    bands: which three bands of a TIFF to take, counted from 1; by default, those of training.
    uncertainty: keep the coarse scores that `result.uncertainty` needs.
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
        tile: int | None = None,
        bands: Sequence[int] | None = None,
        uncertainty: bool = False,
        min_size: SizeLike | None = None,
        opt_size: SizeLike | None = None,
        max_size: SizeLike | None = None,
    ) -> None:
        check_choice("channels", channels, CHANNEL_ORDERS)
        check_max_side(max_side)
        bands = parse_bands(bands)
        self._arguments: dict[str, Any] | None = None  # what it is pickled as
        if not isinstance(model, Engine):
            sizes = SizeRange(min_size, opt_size, max_size)
            options = EngineOptions(
                precision=precision, device=device, threads=threads, size_range=sizes
            )
            path, model = model, open_engine(model, engine, options)
            if isinstance(path, str | os.PathLike):
                self._arguments = {
                    "model": Path(path).absolute(), "engine": engine, "precision": precision,
                    "device": device, "threads": threads, "channels": channels,
                    "max_side": max_side, "tile": tile, "bands": bands, "uncertainty": uncertainty,
                    "min_size": min_size, "opt_size": opt_size, "max_size": max_size,
                }  # fmt: skip
        self._engine, self._channels = model, channels
        self._gives_uncertainty = uncertainty
        model.keeps_scores |= bool(uncertainty)
        self._input_spec = replace(model.spec, bands=bands) if bands else model.spec
        self._fitter = Fitter(model, max_side, tile)
        self._readers: weakref.WeakSet[LatestFrames] = weakref.WeakSet()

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

    def batch(self, images: Iterable[Any], *, channels: str | None = None) -> list[Segmentation]:
        """What one call for each image gives, whatever their sizes, but sooner."""
        return list(self.stream(images, channels=channels))

    def stream(
        self, frames: Iterable[Any], *, channels: str | None = None, drop_stale: bool = False
    ) -> Generator[Segmentation, None, None]:
        """Segment frames in order. It reads a few frames ahead, to keep the engine busy.

        With `drop_stale`, a thread reads the source as fast as it comes, and each result is for
        the newest frame; `result.index` shows the gaps.
        """
        is_one = isinstance(frames, _FILES) or getattr(frames, "ndim", 4) != 4
        if is_one or not (isinstance(frames, Iterable) or hasattr(frames, "__getitem__")):
            raise InputError(
                f"the frames are a {type(frames).__name__}; pass a list or an iterator of images, "
                "or call segment(image) for one"
            )
        if drop_stale:
            return self._newest(iter(frames), channels)
        return self._in_order(enumerate(frames), channels)

    def warm_up(self, size: SizeLike) -> None:
        """Pay now what the first frames of this (height, width) would cost."""
        frame = np.broadcast_to(np.uint8(128), Size.of(size))
        with self._engine.warming_up():
            for _ in range(1 if self._fitter.is_tiled(Size.of(size)) else WARM_UP_FRAMES):
                self(frame)
            if math.prod(self._fitter.run_size(Size.of(size))) <= SIDE_BY_SIDE_PIXELS:
                self.batch([frame] * self._engine.runs_in_flight)

    def close(self) -> None:
        """Let runs under way finish, then free everything. Results stay valid."""
        for reader in list(self._readers):
            reader.close(InputError("this Segmenter is closed; open a new one"))
        self._engine.close()

    def __enter__(self) -> "Segmenter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        if self._arguments is None:
            raise InputError(
                "a Segmenter is pickled as its model's path; open this one from a file"
            )
        return self._arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Segmenter.__init__(self, **arguments)

    def __repr__(self) -> str:
        return f"<Segmenter {self.engine}: {self._engine.description}, {self.spec.precision}>"

    def _in_order(
        self, numbered: Iterator[tuple[int, Any]], channels: str | None
    ) -> Generator[Segmentation, None, None]:
        started: deque[tuple[Run, Segmentation]] = deque()

        def finish(leaving: int) -> Iterator[Segmentation]:
            while len(started) > leaving:
                run, result = started.popleft()
                run.wait()
                yield result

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

    def _newest(
        self, frames: Iterator[Any], channels: str | None
    ) -> Generator[Segmentation, None, None]:
        with closing(LatestFrames(frames, self._engine.copy_on_device)) as reader:
            self._readers.add(reader)
            for index, frame in reader:
                run, result = self._start(frame, channels, index, overlap=False)
                run.wait()
                yield result

    def _start(
        self, image: Any, channels: str | None, index: int, overlap: bool
    ) -> tuple[Run, Segmentation]:
        if channels is not None:
            check_choice("channels", channels, CHANNEL_ORDERS)
        bgr = (channels or self._channels) == "bgr"
        if is_on_gpu(image):
            run = self._engine.start_on_device(image, bgr, overlap, self._fitter.untiled_run_size)
        else:
            pixels, bgr = _host_pixels(image, bgr, self._input_spec)
            is_private = isinstance(image, _FILES)
            run = self._fitter.start(pixels, bgr=bgr, overlap=overlap, is_private=is_private)
        source = Path(image) if isinstance(image, str | os.PathLike) else None
        return run, Segmentation(run, self.spec, index, source, self._gives_uncertainty)


def _host_pixels(image: Any, bgr: bool, spec: ModelSpec) -> tuple[Pixels, bool]:
    """An HxWx3 array, and whether its channels are BGR."""
    if isinstance(image, bytearray | memoryview):
        image = bytes(image)
    if isinstance(image, _FILES):
        return read_image(image, spec), False
    try:
        array = np.asarray(image.__array__())
    except (AttributeError, TypeError, RuntimeError) as error:
        raise InputError(
            f"the image is a {type(image).__name__}; pass a path, bytes, a PIL image or a uint8 "
            "array (OpenCV gives None for a frame that it could not read)"
        ) from error
    pixels = as_rgb(array, spec)
    bgr = bgr and array.shape[2:] <= (3,)  # chosen bands are in the order that they were named
    if pixels.strides[2] < 0:  # `frame[..., ::-1]`: undo the view, which is slow to copy
        return pixels[..., ::-1], not bgr
    return pixels, bgr
