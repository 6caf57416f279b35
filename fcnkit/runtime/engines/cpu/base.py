"""What the CPU engines share: a library runs the graph up to the scores, then our own head."""

import copy
import os
import threading
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto

from fcnkit.core.cpu_count import usable_cores
from fcnkit.core.errors import ModelError
from fcnkit.core.images.arrays import Floats, Pixels, own_rgb, pad, resize_and_pad
from fcnkit.core.images.resize import in_turn
from fcnkit.core.sizes import Size
from fcnkit.runtime.engines.base import (
    SIDE_BY_SIDE_PIXELS,
    Engine,
    FinishedRun,
    Run,
    check_finite,
    without_padding,
)
from fcnkit.runtime.engines.cpu.head import cpu_head
from fcnkit.runtime.enlarge import enlarge_mask, enlarge_planes
from fcnkit.runtime.graph.edit import assemble
from fcnkit.runtime.graph.weights import SplitGraph, split_weights
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.process import after_fork

MAX_SIDE_BY_SIDE = 4  # one image to a core wastes no time on sharing out each layer
_LARGE = 1 << 20  # bytes of a frame, from which waking a second thread saves time


class BaseCpuEngine(Engine):
    """A stream's images run side by side in lanes, each with its share of the threads."""

    def __init__(
        self, model: ModelFile, threads: int | None = None, *, as_written: bool = False
    ) -> None:
        """`as_written` runs the file's own head, as a C++ program would."""
        self.spec, self._name, self._threads = model.spec, model.name, threads or usable_cores()
        counts = range(1, MAX_SIDE_BY_SIDE + 1)
        self._lane_count = max(count for count in counts if self._threads % count == 0)
        self.runs_in_flight = self._lane_count + (self._lane_count > 1)  # one waits, so none idles
        self._new_lanes()
        after_fork(self._new_lanes)

        head = None if as_written else model.head
        self._head = cpu_head(head, self._load_tail) if head else None
        try:
            graph = split_weights(model.onnx, [head.scores_info()] if head else None)
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"{model.name} has damaged weights ({error}); export it again"
            ) from error
        self._load(graph)
        self._tail: Callable[[Floats], Any] | None = None
        if head and self.spec.extra:  # full-size scores are made only if a result is asked for them
            ends = {"inputs": [head.scores_info()], "outputs": model.onnx.graph.output[1:]}
            self._tail = self._load_tail(assemble(model.onnx, model.onnx.graph.node, **ends))

    def resizes(self, size: Size) -> bool:
        return not self.spec.raw

    def start_resized(self, image: Pixels, run_size: Size, *, bgr: bool, overlap: bool) -> Run:
        self._check((1, *run_size))
        if not overlap and self._threads > 1 and image.flags.c_contiguous and image.size > _LARGE:
            return self._finish(image[None], run_size, bgr, is_borrowed=True)
        return self._begin(own_rgb(image[None]), run_size, bgr, overlap)  # shrinking swaps channels

    def close(self) -> None:
        self._lanes.shutdown()  # runs already started finish
        super().close()
        self._unload()
        self._head = self._tail = None

    @abstractmethod
    def _load(self, graph: SplitGraph) -> None:
        """Get ready to run the network."""

    @abstractmethod
    def _load_tail(self, graph: ModelProto) -> Callable[..., Any]:
        """A small graph on one thread, as a call that gives its outputs even after `close`."""

    @abstractmethod
    def _infer(self, tensor: Pixels | Floats, in_lane: bool) -> Any:
        """The network's outputs, as arrays that the caller owns."""

    @abstractmethod
    def _unload(self) -> None:
        """Free the network. Another thread may still be running it."""

    def _new_lanes(self) -> None:
        """Again in a forked child, where the threads are gone and their locks may be held."""
        self._lanes = ThreadPoolExecutor(self._lane_count, "fcnkit")  # threads start on first use
        self._large_run = threading.Lock()
        self._places = threading.BoundedSemaphore(self._lane_count)  # each run has its own memory

    def _start(self, images: Pixels, bgr: bool, overlap: bool) -> Run:
        return self._begin(own_rgb(images, bgr), Size(*images.shape[1:3]), False, overlap)

    def _begin(self, images: Pixels, run_size: Size, bgr: bool, overlap: bool) -> Run:
        """The images are the engine's own. Only a single one is resized, or may be BGR."""
        finish = partial(self._finish, images, run_size, bgr)
        pixels = len(images) * run_size.height * run_size.width
        if overlap and self._lane_count > 1 and pixels <= SIDE_BY_SIDE_PIXELS:
            try:
                return _LaneRun(self._lanes.submit(finish, in_lane=True), finish)
            except RuntimeError:  # another thread is closing the engine
                pass
        return finish()

    def _logits(self, normalised: Floats) -> Floats:
        return self._run(normalised)[0]

    def _side_by_side(self, first: Callable[[], Any], second: Callable[[], Any]) -> tuple[Any, Any]:
        """`second` runs in a lane, unless none has taken it by the time that `first` is done."""
        try:
            future = self._lanes.submit(second)
        except RuntimeError:  # another thread is closing the engine
            return in_turn(first, second)
        return first(), second() if future.cancel() else future.result()

    def _finish(
        self, images: Pixels, run_size: Size, bgr: bool, in_lane: bool = False,
        is_borrowed: bool = False,
    ) -> Run:  # fmt: skip
        """A borrowed frame is the caller's. An idle lane helps to shrink it, and then copies it."""
        both = self._side_by_side if is_borrowed else in_turn
        head, tail, size = self._head, self._tail, Size(*images.shape[1:3])
        if run_size == size and not bgr:
            padded = pad(images, self.spec.padding)
        else:
            padded = resize_and_pad(images[0], run_size, self.spec, bgr, both)
        first, *others = self._run(padded, in_lane)
        inside, classes = (..., slice(run_size.height), slice(run_size.width)), self.spec.classes
        shape = padded.shape[:3]
        if head:
            check_finite(first)
            shape = (len(images), len(classes), *(side // head.stride for side in shape[1:]))
        if first.shape != shape or (not head and first.max() >= len(classes)):
            raise ModelError(
                f"{self._name} gives {first.shape} for {padded.shape}, or classes that it does not "
                "name, so it is damaged; copy or export it again"
            )

        def each_mask() -> list[Pixels]:
            if head:
                return [head(each, run_size, size) for each in first.astype(np.float32, copy=False)]
            return [enlarge_mask(each, size) for each in first[inside]]

        masks, images = both(each_mask, images.copy) if is_borrowed else (each_mask(), images)

        def extra() -> Floats:
            planes = (tail(first) if tail else others)[0]
            return enlarge_planes(planes.reshape(len(images), -1, *planes.shape[-2:])[inside], size)

        kept = None
        if head and self.keeps_scores:
            kept = without_padding(head.samples(first), run_size)
        return FinishedRun(
            np.stack(masks) if len(masks) > 1 else np.ascontiguousarray(masks[0])[None],
            images[..., ::-1] if bgr else images,
            extra if self.spec.extra else None,
            kept,
        )

    def _run(self, tensor: Pixels | Floats, in_lane: bool = False) -> Any:
        turn = self._large_run if tensor.size > 3 * SIDE_BY_SIDE_PIXELS else nullcontext()
        with turn, self._places:
            self._check_open()
            return self._infer(tensor, in_lane)


class _LaneRun(Run):
    def __init__(self, future: "Future[Run]", run_again: Callable[[], Run]) -> None:
        """`run_again` is for a forked child, where no lane will finish the future."""
        process = os.getpid()
        self._run: Run | Callable[[], Run] = lambda: (
            future.result() if os.getpid() == process else run_again()
        )

    def wait(self) -> None:
        self._finished()

    def masks(self) -> Pixels:
        return self._finished().masks()

    def images(self) -> Pixels:
        return self._finished().images()

    def extra(self) -> Floats:
        return self._finished().extra()

    def scores(self) -> Floats | None:
        return self._finished().scores()

    def _finished(self) -> Run:
        run = self._run
        self._run = finished = run if isinstance(run, Run) else run()
        return finished

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._finished(),)  # a Future cannot be pickled
