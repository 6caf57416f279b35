"""Loading and launching fcnkit's own kernels. `kernel_source.py` has their arithmetic."""

from collections.abc import Callable
from importlib import resources

import numpy as np

from fcnkit.core.errors import SetupError
from fcnkit.core.images.arrays import Pixels, pad, resize_image
from fcnkit.core.sizes import Size
from fcnkit.core.voc import Colour
from fcnkit.runtime.engines.gpu.device import Gpu, Memory, Resource, Stream
from fcnkit.runtime.enlarge import enlarge_mask

_HEAD_ROWS = 4  # that one thread of the head writes, unless the stride is less


class KernelError(SetupError):
    """The kernels do not load on this GPU, or give wrong results."""


class Kernels:
    """Each method takes device addresses, and queues its work on a stream."""

    def __init__(self, gpu: Gpu) -> None:
        ptx = resources.files(__package__).joinpath("kernels.ptx").read_bytes()
        try:
            self._module = Resource(gpu, gpu.call("cuModuleLoadData", ptx), "cuModuleUnload")
            self._head, self._resize_and_pad, self._enlarge = (
                gpu.call("cuModuleGetFunction", self._module.handle, name)
                for name in (b"head", b"resize_and_pad", b"enlarge")
            )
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
        stream.launch(self._head, threads, (scores, masks), classes, rows, columns, shift)

    def resize_and_pad(
        self, stream: Stream, image: int, size: Size, frame: int, frame_size: Size, pitch: int,
        colour: Colour,
    ) -> None:  # fmt: skip
        """Bring a frame to `size`, and fill the rest of the 32-pixel grid with `colour`."""
        padded, packed_colour = size.padded(), int.from_bytes(bytes(colour), "little")
        numbers = (pitch, *frame_size, *size, *padded, packed_colour)
        stream.launch(self._resize_and_pad, (*padded[::-1], 1), (frame, image), *numbers)

    def enlarge(self, stream: Stream, mask: int, size: Size, small: int, small_size: Size) -> None:
        """Bring a padded mask to `size`, with no padding."""
        numbers = (small_size.padded().width, *small_size, *size)
        stream.launch(self._enlarge, (*size[::-1], 1), (small, mask), *numbers)

    def _check_resizing(self, stream: Stream) -> None:
        """Against the host's code. A model's probes check the head, but are never resized."""
        random, large, small, colour = (
            np.random.default_rng(0),
            Size(77, 130),
            Size(23, 39),
            (1, 2, 3),
        )
        frame = random.integers(0, 256, (*large, 3), np.uint8)
        labels = random.integers(0, 4, small.padded(), np.uint8)

        def error(given: Pixels, expected: Pixels, launch: Callable[[int, int], None]) -> Pixels:
            source, target = Memory(stream.gpu, given.size), Memory(stream.gpu, expected.size)
            found = np.empty_like(expected)
            stream.copy(source.address, given.ctypes.data, given.size)
            launch(target.address, source.address)
            stream.copy(found.ctypes.data, target.address, found.size)
            stream.wait()
            return np.maximum(found, expected) - np.minimum(found, expected)

        levels = error(
            frame,
            pad(resize_image(frame, small)[None], colour),
            lambda to, of: self.resize_and_pad(
                stream, to, small, of, large, 3 * large.width, colour
            ),
        )
        classes = error(
            labels,
            enlarge_mask(labels[: small.height, : small.width], large),
            lambda to, of: self.enlarge(stream, to, large, of, small),
        )
        # Each may round the other way, or break a tie the other way.
        if levels.max() > 1 or np.mean(classes > 0) > 0.01:
            raise SetupError("they resize a test image wrongly")
