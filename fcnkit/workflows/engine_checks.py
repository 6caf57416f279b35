"""The engine contract as checks that need no test tools, for `doctor --full` and the test suite.

Each takes an engine that runs the tiny model, and raises CheckFailedError.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fcnkit.core.errors import CheckFailedError
from fcnkit.core.images.arrays import Pixels, resize_image
from fcnkit.core.sizes import Size
from fcnkit.measure.verification import answer_from
from fcnkit.runtime.engines.base import Engine
from fcnkit.runtime.engines.gpu.arrays import DeviceArray
from fcnkit.runtime.engines.gpu.device import Memory, Stream
from fcnkit.runtime.engines.gpu.engine import GpuEngine
from fcnkit.runtime.enlarge import enlarge_mask
from fcnkit.runtime.parity import Parity
from fcnkit.runtime.segmentation import Segmentation
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.workflows.tiny_model import noise, tiny_scores

SIZES = ((1, 1), (32, 32), (33, 95), (64, 128), (150, 47), (97, 161), (200, 300))
SOAK_FRAMES = 10_000
SHRUNK_AGREEMENT = 0.995


def expect_right(engine: Engine, images: Iterable[Pixels], results: Iterable[Segmentation]) -> None:
    parity = Parity(engine.spec)
    for image, result in zip(images, results, strict=True):
        if result.mask.shape != image.shape[:2]:
            raise CheckFailedError(f"an image of {image.shape} gave a mask of {result.mask.shape}")
        if not np.array_equal(result.overlay(opacity=0), image):
            raise CheckFailedError("an overlay is not drawn on its own image")
        parity.add(answer_from(tiny_scores(image[None])), result.mask[None])
    if parity.faults:
        raise CheckFailedError("; ".join(parity.faults))


def _frames(count: int) -> list[Pixels]:
    """More sizes than there are CUDA graphs, so that both ways of launching are used."""
    return [noise(size, seed) for seed, size in zip(range(count), itertools.cycle(SIZES))]


def any_size(engine: Engine) -> None:
    frames, segment = _frames(5 * len(SIZES)), Segmenter(engine)
    expect_right(engine, frames, map(segment, frames))


def camera_frames_in_bgr(engine: Engine) -> None:
    frame, segment = noise((1080, 1920), 0), Segmenter(engine)
    bgr = frame[..., ::-1].copy()
    results = [segment(bgr, channels="bgr"), segment(frame), segment(bgr[..., ::-1])]
    expect_right(engine, [frame] * 4, [*results, segment(bgr, channels="bgr")])


def camera_frames_shrunk(engine: Engine) -> None:
    small = noise((36, 64), 0)
    frame, segment = resize_image(small, Size(1080, 1920)), Segmenter(engine, max_side=500)
    results = [segment(frame), segment(frame[..., ::-1].copy(), channels="bgr")]
    _expect_shrunk(engine, frame, results, 500)


def _expect_shrunk(
    engine: Engine, frame: Pixels, results: Iterable[Segmentation], max_side: int
) -> None:
    size = Size(*frame.shape[:2])
    small = resize_image(frame, size.shrunk(max_side))[None]
    if engine.enlarges_scores:
        expected = tiny_scores(small, size)[0].argmax(axis=0)
    else:
        expected = enlarge_mask(tiny_scores(small)[0].argmax(axis=0).astype(np.uint8), size)
    for result in results:
        if not np.array_equal(result.overlay(opacity=0), frame):
            raise CheckFailedError("an overlay is not drawn on its own image")
        if (agreement := np.mean(result.mask == expected)) < SHRUNK_AGREEMENT:
            raise CheckFailedError(f"only {agreement:.2%} of a shrunk frame's pixels are right")


def stream_from_a_reused_buffer(engine: Engine) -> None:
    frames, buffer = [noise((70, 100), seed) for seed in range(30)], noise((70, 100), 0)

    def camera() -> Iterator[Pixels]:
        for frame in frames:
            buffer[:] = frame
            yield buffer

    results = list(Segmenter(engine).stream(camera()))
    if [result.index for result in results] != list(range(len(frames))):
        raise CheckFailedError("the stream's results are not numbered in order")
    expect_right(engine, frames, results)


def eight_threads(engine: Engine) -> None:
    frames, segment = _frames(200), Segmenter(engine)
    with ThreadPoolExecutor(8) as pool:
        shared = list(pool.map(segment, frames))  # while graphs are still being captured
        expect_right(engine, frames, shared)
        alone = [segment(frame).mask for frame in frames]
        together = pool.map(lambda frame: segment(frame).mask, frames)
        if not all(map(np.array_equal, alone, together)):
            raise CheckFailedError("eight threads get other masks than one does")


def results_outlive_the_engine(engine: Engine) -> None:
    frames = _frames(len(SIZES))
    with Segmenter(engine) as segment:
        results = [segment(frame) for frame in frames]
    expect_right(engine, frames, results)


def frames_on_the_gpu(engine: GpuEngine) -> None:
    frames, segment = _frames(3 * len(SIZES)), Segmenter(engine)
    with engine.gpu.selected():
        stream = Stream(engine.gpu)

        def upload(frame: Pixels) -> DeviceArray:
            memory = Memory(engine.gpu, frame.nbytes)
            stream.copy(memory.address, frame.ctypes.data, frame.nbytes)
            stream.wait()
            return DeviceArray(memory, frame.shape)

        results = list(segment.stream(map(upload, frames)))
        large = resize_image(noise((20, 30), 0), Size(401, 603))
        shrunk = Segmenter(engine, max_side=300)(upload(large))
        for result in (*results, shrunk):
            fetched = np.empty(result.device_mask.shape, np.uint8)
            stream.copy(fetched.ctypes.data, result.device_mask.address, fetched.nbytes)
            stream.wait()
            if not np.array_equal(fetched, result.mask):
                raise CheckFailedError("device_mask differs from mask")
    expect_right(engine, frames, results)
    _expect_shrunk(engine, large, [shrunk], 300)


def memory_stays_flat(engine: GpuEngine) -> None:
    """The sizes in use move on twice, so graphs are evicted and captured on the way."""
    frames, segment = [noise((32 * rows, 200), rows) for rows in range(1, 13)], Segmenter(engine)

    def free_bytes_after(count: int) -> int:
        for sizes in (frames[6:], frames[:6]):
            for _ in segment.stream(itertools.islice(itertools.cycle(sizes), count // 2)):
                pass
        return engine.gpu.free_bytes()

    grown = free_bytes_after(SOAK_FRAMES // 5) - free_bytes_after(SOAK_FRAMES)
    if grown > 8 << 20:  # the driver hands out memory in pieces of 2 MB
        raise CheckFailedError(
            f"GPU memory in use grew by {grown >> 20} MB over {SOAK_FRAMES:,} frames "
            "(another program on this GPU would count too)"
        )


CHECKS: tuple[Callable[[Engine], None], ...] = (
    any_size,
    camera_frames_in_bgr,
    camera_frames_shrunk,
    stream_from_a_reused_buffer,
    eight_threads,
    results_outlive_the_engine,
)
GPU_CHECKS: tuple[Callable[[GpuEngine], None], ...] = (frames_on_the_gpu, memory_stays_flat)
