"""What the CPU engines share: a library runs the graph up to the scores, then our own head."""

import copy
import os
import threading
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import numpy as np
from onnx import ModelProto

from fcnkit.core.cpu_count import usable_cores
from fcnkit.core.errors import ModelError
from fcnkit.core.images.arrays import Floats, Pixels, own_rgb, pad
from fcnkit.core.sizes import Size
from fcnkit.runtime.engines.base import (
    SIDE_BY_SIDE_PIXELS,
    Engine,
    FinishedRun,
    Run,
    check_finite,
    without_padding,
)
from fcnkit.runtime.engines.cpu.head import CpuHead
from fcnkit.runtime.graph.edit import assemble
from fcnkit.runtime.graph.weights import SplitGraph, split_weights
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.process import after_fork

MAX_SIDE_BY_SIDE = 4  # one image to a core wastes no time on sharing out each layer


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
        self._head = CpuHead(head) if head else None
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

    def close(self) -> None:
        self._lanes.shutdown()  # runs already started finish
        super().close()
        self._unload()
        self._head = self._tail = None

    @abstractmethod
    def _load(self, graph: SplitGraph) -> None:
        """Get ready to run the network."""

    @abstractmethod
    def _load_tail(self, graph: ModelProto) -> Callable[[Floats], Any]:
        """A small graph of one input, as a call that gives its outputs even after `close`."""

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
        rgb = own_rgb(images, bgr)
        if overlap and self._lane_count > 1 and rgb.size <= 3 * SIDE_BY_SIDE_PIXELS:
            try:
                run = self._lanes.submit(self._finish, rgb, in_lane=True)
                return _LaneRun(run, lambda: self._finish(rgb))
            except RuntimeError:  # another thread is closing the engine
                pass
        return self._finish(rgb)

    def _logits(self, normalised: Floats) -> Floats:
        return self._run(normalised)[0]

    def _finish(self, rgb: Pixels, in_lane: bool = False) -> Run:
        head, tail = self._head, self._tail
        padded = pad(rgb, self.spec.padding)
        first, *others = self._run(padded, in_lane)
        masks, inside = first, (..., slice(rgb.shape[1]), slice(rgb.shape[2]))
        if head:
            check_finite(first)
            is_sound = first.ndim == 4 and first.shape[1] == len(self.spec.classes)
            masks = head(first.astype(np.float32, copy=False)) if is_sound else first
        if masks.shape != padded.shape[:3] or (not head and masks.max() >= len(self.spec.classes)):
            raise ModelError(
                f"{self._name} gives {masks.shape} for {padded.shape}, or classes that it does not "
                "name, so it is damaged; copy or export it again"
            )

        def extra() -> Floats:
            planes = tail(first) if tail else others
            return planes[0].reshape(len(rgb), -1, *planes[0].shape[-2:])[inside]

        kept = None
        if head and self.keeps_scores:
            kept = without_padding(head.samples(first), Size(*rgb.shape[1:3]))
        return FinishedRun(
            np.ascontiguousarray(masks[inside]), rgb, extra if self.spec.extra else None, kept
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
