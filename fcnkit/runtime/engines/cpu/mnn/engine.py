"""The `mnn` engine, whose Winograd convolutions suit a network of wide 3x3 layers in fp32.

MNN runs in a process of its own, since it holds the GIL through a whole run, and prints to stdout.
"""

import math
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, numpy_helper

from fcnkit.core.errors import InputError, SetupError, install_command
from fcnkit.core.files import SCRATCH, write_bytes
from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.spec import ModelSpec
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.cpu.base import BaseCpuEngine
from fcnkit.runtime.engines.cpu.mnn import worker
from fcnkit.runtime.graph.edit import IMAGE, assemble, attributes
from fcnkit.runtime.graph.weights import SplitGraph
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.ort import one_thread_call, onnxruntime
from fcnkit.runtime.process import NO_FORK, native_call, never_free_after_fork

WINOGRAD_SHARE = 0.9  # VGG16 is above it; ResNet-18, which gains little, is below


class MnnEngine(BaseCpuEngine):
    name = "mnn"
    is_optional = True
    _worker: "_Worker | None"

    @classmethod
    def needs(cls, device: int) -> list[Callable[[], object]]:
        return [_find_mnn, onnxruntime]

    @classmethod
    def takes(cls, spec: ModelSpec, precision: str | None = None) -> bool:
        return spec.precision == "fp32" and precision in (None, "fp32")

    @classmethod
    def check_takes(cls, spec: ModelSpec, precision: str | None = None) -> None:
        if not cls.takes(spec, precision):
            raise InputError(
                f"the precision is {precision or spec.precision}, and the mnn engine runs only "
                "fp32 files as they are; use another engine"
            )

    @classmethod
    def is_preferred(cls, model: ModelFile, options: EngineOptions) -> bool:
        try:
            return options.may_start_slowly and _winograd_share(model.onnx) >= WINOGRAD_SHARE
        except (IndexError, TypeError, ValueError, ZeroDivisionError):
            return False  # a damaged graph, which the engine that opens it will report

    @classmethod
    def open(cls, model: ModelFile, options: EngineOptions) -> "MnnEngine":
        engine = cls(model, options.threads)
        if options.check_probes:
            engine.require_probes(model.probes, model.name)
        return engine

    def _load(self, graph: SplitGraph) -> None:
        self._graph: SplitGraph | None = graph
        self._worker = _Worker(graph, self._threads, self._name)
        self.description = f"MNN {self._worker.version} on {self._threads} CPU threads"

    def _load_tail(self, graph: ModelProto) -> Callable[..., Any]:
        return one_thread_call(graph, self._name)

    def _infer(self, tensor: Pixels | Floats, in_lane: bool) -> Any:
        with self._turn, native_call():
            self._check_open()
            assert self._graph
            running, self._worker = self._worker, None  # one that is interrupted is never reused
            running = running or _Worker(self._graph, self._threads, self._name)
            outputs = running.ask(tensor, f"run an input of shape {tensor.shape}")
            self._worker = running
            return outputs

    def _unload(self) -> None:
        with self._turn:
            if self._worker:
                self._worker.stop()
            self._worker = self._graph = None

    def _new_lanes(self) -> None:
        """Again in a forked child, which starts a worker of its own."""
        super()._new_lanes()
        self._turn = threading.Lock()
        self._worker = None


class _Worker:
    def __init__(self, graph: SplitGraph, threads: int, name: str) -> None:
        weights = [numpy_helper.from_array(each, key) for key, each in graph.weights.items()]
        whole = assemble(graph.onnx, graph.onnx.graph.node, weights)
        names = [IMAGE, *(each.name for each in whole.graph.output)]
        with tempfile.TemporaryDirectory() as folder:
            write_bytes(path := Path(folder, "graph"), whole.SerializeToString(), SCRATCH)
            with NO_FORK:
                self._process: Any = subprocess.Popen(
                    [sys.executable, worker.__file__, path, str(threads), *names],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
                never_free_after_fork(self)  # which would flush the parent's half-sent array
            self.version = self.ask(None, f"load {name}")

    def ask(self, tensor: Pixels | Floats | None, action: str) -> Any:
        try:
            if tensor is not None:
                pickle.dump(np.ascontiguousarray(tensor), self._process.stdin)
                self._process.stdin.flush()
            if answer := pickle.load(self._process.stdout):
                return answer
            raise EOFError  # MNN gives no outputs when it fails
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.stop()
            raise SetupError(
                f"MNN could not {action}. If memory ran out, use a smaller image; otherwise try "
                "the cpu engine"
            ) from error
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        with suppress(OSError), self._process:  # which closes the pipes, and waits
            self._process.kill()


def _find_mnn() -> None:
    if not find_spec("MNN"):
        raise SetupError(f"MNN is not installed; run {install_command('mnn')}")


def _winograd_share(model: ModelProto) -> float:
    """Of the multiplications, roughly, those of plain 3x3 convolutions."""
    shapes = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    areas, plain, total = {IMAGE: 1.0}, 0.0, 0.0
    for node in model.graph.node:
        given = attributes(node)
        steps = [*given.get("strides", ())]
        area = max((areas.get(name, 0) for name in node.input), default=0) / math.prod(steps)
        areas |= dict.fromkeys(node.output, area)
        if node.op_type in ("Conv", "MatMul") and (shape := shapes.get(node.input[1])):
            total += area * math.prod(shape)
            steps += [*given.get("dilations", ()), given.get("group", 1)]
            if shape[2:] == [3, 3] and set(steps) == {1}:
                plain += area * math.prod(shape)
    return plain / total if total else 0
