"""The `trt` engine: TensorRT or TensorRT-RTX."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fcnkit.core.errors import CheckFailedError, FcnkitError, InputError, ModelError, SetupError
from fcnkit.core.files import check_output
from fcnkit.runtime.engines.base import ANY_SIZE, Built, EngineOptions
from fcnkit.runtime.engines.gpu.device import Gpu, Memory, Stream
from fcnkit.runtime.engines.gpu.engine import GpuEngine, open_with_best_head
from fcnkit.runtime.engines.gpu.executor import Addresses, Tensor
from fcnkit.runtime.engines.gpu.kernels import KernelError
from fcnkit.runtime.engines.gpu.onnx_graph import fusable_stride
from fcnkit.runtime.engines.tensorrt.build import (
    build_engine,
    fingerprint,
    machine_marks,
    profiles_of,
)
from fcnkit.runtime.engines.tensorrt.cache import cache_engine, cached_engine
from fcnkit.runtime.engines.tensorrt.files import BuiltEngine, Fingerprint
from fcnkit.runtime.engines.tensorrt.library import TensorRT, find_tensorrt
from fcnkit.runtime.engines.tensorrt.profile import Profile
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.parity import GATES, Parity
from fcnkit.runtime.probes import Probes

log = logging.getLogger("fcnkit")


class TrtEngine(GpuEngine):
    name = "trt"
    precisions = ("fp32", "fp16", "int8")
    int8_targets = ("trt",)
    file_suffixes = (".engine", ".plan", ".trt")
    limits: Profile

    def __init__(
        self, built: BuiltEngine, trt: TensorRT, gpu: Gpu, check_probes: bool, profile: int = 0
    ) -> None:
        """`profile` numbers one of the engine's own profiles."""
        self.description, self._built = f"{trt.version} on {gpu.name}", built
        self.limits = profiles_of(built.fingerprint.profile, built.probes.size)[profile]
        self._open_bridge = partial(TrtEngine, built, trt, gpu, check_probes=False, profile=1)
        with gpu.selected():
            loaded = LoadedEngine(built.plan, profile, trt, gpu)
        super().__init__(built.spec, gpu, partial(Context, loaded), built.head_stride)
        del loaded  # so that closing frees it, even while an error's traceback holds this frame
        if check_probes:
            self.require_probes(built.probes, built.model_name)

    @classmethod
    def needs(cls, device: int) -> list[Callable[[], object]]:
        return [partial(Gpu, device, "trt"), find_tensorrt]

    @classmethod
    def open(cls, model: ModelFile, options: EngineOptions) -> "TrtEngine":
        """From the cache, or built now. Only an engine that passes its probes is cached."""
        trt, gpu = find_tensorrt(), Gpu(options.device)
        marks = fingerprint(model, options.precision, Profile.asked(options), trt, gpu)
        try:
            if built := cached_engine(marks):
                return cls(built, trt, gpu, options.check_probes)
        except FcnkitError as error:
            log.info("the cached engine is unusable (%s)", error)
        engine = cls._built_now(model, marks, trt, gpu, options.check_probes)
        if options.check_probes or engine.head_stride:
            cache_engine(engine._built)
        return engine

    @classmethod
    def build(cls, model: ModelFile, output: Path | None, options: EngineOptions) -> Built:
        source, profile = Path(model.name), Profile.asked(options)
        variant = (
            "" if options.precision in (None, model.spec.precision) else f".{options.precision}"
        )
        path = output or source.with_name(f"{source.stem}{variant}.engine")
        check_output(path, cls.file_suffixes, source)
        trt = find_tensorrt()
        cls.check_takes(model.spec)
        try:
            gpu = Gpu(options.device, extra="trt")
        except SetupError:
            if not trt.is_rtx:
                raise
            gpu = None
        marks = fingerprint(model, options.precision, profile, trt, gpu)
        if gpu:
            with cls._built_now(model, marks, trt, gpu, check_probes=True) as engine:
                built = engine._built
        else:
            built = build_engine(model, marks, trt, None, fusable_stride(model))
        built.save(path)
        return Built(f"{marks.machine}; {marks.precision}, {marks.profile}", path, gpu is not None)

    @classmethod
    def read_file(cls, path: Path) -> BuiltEngine:
        return BuiltEngine.load(path)

    @classmethod
    def open_file(cls, path: Path, options: EngineOptions) -> "TrtEngine":
        built = BuiltEngine.load(path)
        cls.require(options.device)
        trt, gpu = find_tensorrt(), Gpu(options.device)
        marks = built.fingerprint
        here = replace(marks, **machine_marks(trt, gpu))  # type: ignore[arg-type]
        if not marks.runs_on(here):
            raise ModelError(
                f"{path} was built for [{marks.machine}], and this machine has [{here.machine}]; "
                f"rebuild it here: {built.rebuild_command(path)}"
            )
        if options.precision not in (None, marks.precision) or (
            options.size_range != ANY_SIZE
            and Profile.asked(options).within(built.spec) != marks.profile
        ):
            raise InputError(
                f"{path} is already built, in {marks.precision} with {marks.profile}; "
                "for other settings, open the .onnx or build it again"
            )
        try:
            return cls(built, trt, gpu, options.check_probes)
        except ModelError as error:
            raise ModelError(f"{path}: {error}: {built.rebuild_command(path)}") from error
        except (CheckFailedError, KernelError) as error:
            if not built.head_stride:
                raise
            raise type(error)(
                f"{error}. Built here, it gets another head if ours is the cause: "
                f"{built.rebuild_command(path)}"
            ) from error

    @classmethod
    def _built_now(
        cls, model: ModelFile, marks: Fingerprint, trt: TensorRT, gpu: Gpu, check_probes: bool
    ) -> "TrtEngine":
        def open_probed(head_stride: int | None, check_probes: bool) -> TrtEngine:
            return cls(build_engine(model, marks, trt, gpu, head_stride), trt, gpu, check_probes)

        return open_with_best_head(model, open_probed, check_probes)

    def probe(self, probes: Probes) -> Parity:
        if self.limits.takes(probes.size):
            return super().probe(probes)
        # The bridging profile answers the probes, then vouches for this one, whose kernels differ.
        height, width = self.limits.opt_size
        tiled = np.pad(probes.images[:1], ((0, 0), (0, height), (0, width), (0, 0)), "wrap")
        with self._open_bridge() as bridge:
            parity, expected = bridge.probe(probes), bridge.masks(tiled[:, :height, :width])
        agreement = np.mean(expected == self.masks(tiled[:, :height, :width]))
        if agreement < GATES[self.spec.precision].pixel_agreement:
            parity.other_faults.append(f"its two profiles agree on only {agreement:.2%} of pixels")
        return parity


class LoadedEngine:
    """The weights on the GPU, and the scratch memory that its contexts take turns with."""

    def __init__(self, plan: bytes, profile: int, trt: TensorRT, gpu: Gpu) -> None:
        self.trt, self.profile = trt, profile
        self._runtime = trt.api.Runtime(trt.logger)
        self.engine = self._runtime.deserialize_cuda_engine(plan)
        if self.engine is None:
            raise ModelError(
                f"{trt.version} cannot load the engine on {gpu.name} ({trt.take_errors()}); "
                "rebuild it here"
            )
        self.scratch = Memory(gpu, max(self.engine.device_memory_size_v2, 1))
        self._kernels = (
            self.engine.create_runtime_config().create_runtime_cache() if trt.is_rtx else None
        )

    def new_context(self, one_shape: bool) -> tuple[Any, Any]:
        """A context, and the settings object that must live as long as it does."""
        api = self.trt.api
        own_memory = api.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.trt.is_rtx:
            return self.engine.create_execution_context(own_memory), None
        config = self.engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(own_memory)
        config.set_runtime_cache(self._kernels)
        # By default RTX compiles a shape's kernels in the background: a graph would capture the
        # slower stand-ins, and a pixel at a tie could change its class from frame to frame.
        strategies = api.DynamicShapesKernelSpecializationStrategy
        strategy = strategies.EAGER if one_shape else strategies.NONE
        config.dynamic_shapes_kernel_specialization_strategy = strategy
        return self.engine.create_execution_context(config), config


class Context:
    def __init__(
        self, loaded: LoadedEngine, stream: Stream, only_shape: tuple[int, ...] | None
    ) -> None:
        # First, so that it is freed first.
        self._context, self._config = loaded.new_context(one_shape=only_shape is not None)
        self._loaded, self._stream, self._check = loaded, stream, loaded.trt.check
        self._check(self._context, "make a context")
        chosen = self._context.set_optimization_profile_async(loaded.profile, stream.address)
        self._check(chosen, "select a profile")
        self._context.set_device_memory(loaded.scratch.address, loaded.scratch.size)
        self._image: Tensor | None = None

    def enqueue(self, inputs: Addresses, outputs: Addresses) -> None:
        context, image = self._context, next(iter(inputs))
        if image != self._image:
            self._image = None
            self._check(context.set_input_shape(image.name, image.shape), f"take {image.shape}")
            for output in outputs:
                if (gives := tuple(context.get_tensor_shape(output.name))) != output.shape:
                    raise ModelError(f"the engine gives {gives} for {image.shape}; export it again")
            self._image = image
        for tensor, address in (inputs | outputs).items():
            self._check(context.set_tensor_address(tensor.name, address), f"bind {tensor.name}")
        self._check(context.execute_async_v3(self._stream.address), f"run {image.shape}")
