"""Loading and launching fcnkit's own kernels. `kernel_source.py` has their arithmetic."""

import math
from collections.abc import Callable
from importlib import resources

import numpy as np

from fcnkit.core.errors import SetupError
from fcnkit.core.images.arrays import Pixels, pad, resize_image
from fcnkit.core.images.resize import taps
from fcnkit.core.sizes import Size
from fcnkit.core.voc import Colour
from fcnkit.runtime.engines.gpu.device import Gpu, Memory, Resource, Stream
from fcnkit.runtime.enlarge import enlarge_mask
from fcnkit.runtime.score_mask import mask_from_scores

RESAMPLING = (None, "linear", "bilinear")  # the filters that a kernel has
_NAMES = ("head", "resize_and_pad", "resize_as_pillow", "enlarge", "enlarge_by_scores")
_HEAD_ROWS = 4  # that one thread of the head writes, unless the stride is less


class KernelError(SetupError):
    """The kernels do not load on this GPU, or give wrong results."""


class Kernels:
    """Each method takes device addresses, and queues its work on a stream."""

    def __init__(self, gpu: Gpu) -> None:
        ptx = resources.files(__package__).joinpath("kernels.ptx").read_bytes()
        try:
            self._module = Resource(gpu, gpu.call("cuModuleLoadData", ptx), "cuModuleUnload")
            self._kernels = {
                name: gpu.call("cuModuleGetFunction", self._module.handle, name.encode())
                for name in _NAMES
            }
            self._check_resizing(Stream(gpu))
        except SetupError as error:
            raise KernelError(f"fcnkit's kernels fail on {gpu.name} ({error})") from error

    def head(
        self, stream: Stream, masks: int, scores: int, shape: tuple[int, ...], stride: int
    ) -> None:
        """From float32 scores of this NxCxhxw `shape`, masks that are `stride` times as large."""
        batch, classes, rows, columns = shape
        threads = (columns * stride, (rows + 1) * stride // min(stride, _HEAD_ROWS), batch)
        shift = stride.bit_length() - 1
        stream.launch(
            self._kernels["head"], threads, (scores, masks), classes, rows, columns, shift
        )

    def resize_and_pad(
        self, stream: Stream, image: int, size: Size, frame: int, frame_size: Size, pitch: int,
        colour: Colour, resample: str | None = None,
    ) -> None:  # fmt: skip
        """Bring a frame to `size`, and fill the rest of the 32-pixel grid with `colour`."""
        padded, packed_colour = size.padded(), int.from_bytes(bytes(colour), "little")
        name, numbers = "resize_as_pillow", [pitch, *frame_size, *size, *padded, packed_colour]
        if resample != "bilinear":
            axes = (taps(old, new, resample) for old, new in zip(frame_size, size, strict=True))
            name = "resize_and_pad"
            numbers += [axis.length if axis.far is None else 0 for axis in axes]
        stream.launch(self._kernels[name], (*padded[::-1], 1), (frame, image), *numbers)

    def enlarge(
        self, stream: Stream, mask: int, size: Size, small: int, small_size: Size,
        scores_shape: tuple[int, ...] | None = None,
    ) -> None:  # fmt: skip
        """Bring a padded mask to `size`, with no padding. Its coarse scores may lie behind it."""
        padded = small_size.padded()
        name, addresses, numbers = "enlarge", [small, mask], [padded.width, *small_size, *size]
        if scores_shape:
            _, classes, rows, _ = scores_shape
            name = "enlarge_by_scores"
            addresses.append(small + math.prod(padded))
            numbers += [classes, rows, padded.height // rows]
        stream.launch(self._kernels[name], (*size[::-1], 1), addresses, *numbers)

    def _check_resizing(self, stream: Stream) -> None:
        """Against the host's code. A model's probes check the head, but are never resized."""
        random, colour = np.random.default_rng(0), (1, 2, 3)
        large, small = Size(77, 130), Size(23, 99)  # one axis is averaged, and one interpolated
        frame = random.integers(0, 256, (*large, 3), np.uint8)
        scores = random.standard_normal((1, 3, 4, 16), np.float32)
        labels = mask_from_scores(scores[0], 8, small.padded(), small.padded())
        outputs = np.concatenate([labels.reshape(-1), scores.reshape(-1).view(np.uint8)])

        def error(given: Pixels, expected: Pixels, launch: Callable[[int, int], None]) -> Pixels:
            source, target = Memory(stream.gpu, given.size), Memory(stream.gpu, expected.size)
            found = np.empty_like(expected)
            stream.copy(source.address, given.ctypes.data, given.size)
            launch(target.address, source.address)
            stream.copy(found.ctypes.data, target.address, found.size)
            stream.wait()
            return np.maximum(found, expected) - np.minimum(found, expected)

        def resizes(resample: str | None) -> bool:
            def launch(image: int, source: int) -> None:
                pitch = 3 * large.width
                self.resize_and_pad(stream, image, small, source, large, pitch, colour, resample)

            expected = pad(resize_image(frame, small, resample)[None], colour)
            return error(frame, expected, launch).max() <= 1  # it may round the other way

        def enlarges(expected: Pixels, shape: tuple[int, ...] | None) -> bool:
            def launch(mask: int, source: int) -> None:
                self.enlarge(stream, mask, large, source, small, shape)

            return bool(np.mean(error(outputs, expected, launch) > 0) <= 0.01)  # ties

        if not (
            resizes(None)
            and resizes("bilinear")
            and enlarges(enlarge_mask(labels[: small.height, : small.width], large), None)
            and enlarges(mask_from_scores(scores[0], 8, small, large), scores.shape)
        ):
            raise SetupError("they resize a test image wrongly")
