"""The `openvino` engine: OpenVINO's CPU plugin."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from onnx import ModelProto

from fcnkit.core.errors import CheckFailedError, InputError, SetupError
from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.cpu.base import BaseCpuEngine
from fcnkit.runtime.engines.cpu.openvino import library
from fcnkit.runtime.engines.cpu.openvino.cache import cached_model
from fcnkit.runtime.engines.cpu.openvino.int8 import for_openvino
from fcnkit.runtime.engines.cpu.openvino.library import Compiled, Settings
from fcnkit.runtime.engines.cpu.openvino.network import Network
from fcnkit.runtime.fp16.convert import at_precision
from fcnkit.runtime.graph.edit import sides
from fcnkit.runtime.graph.weights import SplitGraph, split_weights
from fcnkit.runtime.model_file import PROBES_KEY, ModelFile


class OpenVinoEngine(BaseCpuEngine):
    """In bf16, an INT8 model keeps its integer layers, and the others run in bf16."""

    name = "openvino"
    precisions = ("fp32", "bf16", "int8")
    int8_targets = ("cpu",)
    is_optional = True

    @classmethod
    def needs(cls, device: int) -> list[Callable[[], object]]:
        return [library.openvino]

    @classmethod
    def precisions_here(cls) -> tuple[str, ...]:
        return tuple(each for each in cls.precisions if each != "bf16" or library.has_bf16())

    @classmethod
    def is_preferred(cls, model: ModelFile, options: EngineOptions) -> bool:
        return options.may_start_slowly

    @classmethod
    def open(cls, model: ModelFile, options: EngineOptions) -> "OpenVinoEngine":
        bf16 = options.precision == "bf16"
        model = model if bf16 else at_precision(model, options.precision)

        def opened(cached: bool) -> "OpenVinoEngine":
            engine = cls(model, options.threads, bf16=bf16, cached=cached)
            if options.check_probes:
                engine.require_probes(model.probes, model.name)
            return engine

        with suppress(CheckFailedError):  # no cache entry has the last word
            return opened(cached=PROBES_KEY in model.records)  # without probes, it is only a trial
        return opened(cached=False)

    def __init__(
        self,
        model: ModelFile,
        threads: int | None = None,
        *,
        bf16: bool = False,
        cached: bool = False,
    ) -> None:
        if bf16 and model.spec.precision == "fp16":
            raise InputError(f"{model.name} is fp16, and cannot become bf16; use the fp32 export")
        if bf16 and not library.has_bf16():
            raise SetupError(
                f"the precision is bf16, which this processor ({library.processor()[0]}) does not "
                "have; drop it, or export the model as INT8"
            )
        self._bf16, self._cached, self._warming_up = bf16, cached, False
        super().__init__(model, threads)
        if bf16 and model.spec.precision == "fp32":
            self.spec = replace(model.spec, precision="bf16")

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        self._warming_up = True
        try:
            yield
        finally:
            self._warming_up = False

    def _load(self, graph: SplitGraph) -> None:
        library.check_nodes(graph.onnx, self._name)
        self.description = f"OpenVINO {library.version()} on {self._threads} CPU threads"
        if self._bf16 and self.spec.precision == "int8":
            self.description += ", with its float layers in bf16"
        if self.spec.precision == "int8":
            graph = for_openvino(graph)
        shape = sides(graph.onnx.graph.input[0])
        fixed = tuple(side for side in shape if isinstance(side, int) and side)
        general = Settings(self._bf16, self._threads, shape=fixed if len(fixed) == 4 else None)
        name, cached = self._name, self._cached

        def compile_with(settings: Settings) -> Compiled:
            """A cached model takes more memory, so only the one that opening waits for is."""
            make = cached_model if cached and settings == general else Compiled
            return make(graph, settings, name)

        self._network: Any = Network(compile_with, general)
        self._network.general()

    def _load_tail(self, graph: ModelProto) -> Callable[..., Any]:
        compile_with = partial(Compiled, split_weights(graph), name=self._name)
        network = Network(compile_with, Settings(bf16=False, threads=1))
        return lambda *tensors: network.general()(*tensors)

    def _infer(self, tensor: Pixels | Floats, in_lane: bool) -> Any:
        network = self._network
        self._check_open()
        return network(tensor, self._lane_count if in_lane else 1, warming_up=self._warming_up)

    def _unload(self) -> None:
        network, self._network = self._network, None
        if network:
            network.wait()
