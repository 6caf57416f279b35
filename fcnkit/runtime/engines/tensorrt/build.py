"""Building an engine. The network is strongly typed: its precision is what the graph says."""

import hashlib
import logging
import math
import platform
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from onnx import ModelProto, shape_inference

from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.sizes import Size
from fcnkit.runtime.engines.gpu.device import Gpu
from fcnkit.runtime.engines.gpu.onnx_graph import gpu_graph
from fcnkit.runtime.engines.tensorrt.cache import CACHE
from fcnkit.runtime.engines.tensorrt.files import ANY_RTX_GPU, BuiltEngine, Fingerprint
from fcnkit.runtime.engines.tensorrt.library import TensorRT
from fcnkit.runtime.engines.tensorrt.profile import Profile
from fcnkit.runtime.engines.tensorrt.progress import progress_monitor
from fcnkit.runtime.fp16.convert import at_precision
from fcnkit.runtime.graph.edit import IMAGE, sides, tensor_info
from fcnkit.runtime.model_file import ModelFile

MAX_ELEMENTS = 2**31 - 1
_SHAPE_LENGTH = 16  # a constant with more numbers describes no shape

log = logging.getLogger("fcnkit")


def machine_marks(trt: TensorRT, gpu: Gpu | None) -> dict[str, str]:
    """The fields of a fingerprint that describe this machine."""
    return {
        "tensorrt": trt.version,
        "gpu": f"{gpu.name} (compute capability {gpu.capability})" if gpu else ANY_RTX_GPU,
        "system": f"{platform.system()} {platform.machine()}",
    }


def fingerprint(
    model: ModelFile, precision: str | None, profile: Profile, trt: TensorRT, gpu: Gpu | None
) -> Fingerprint:
    digest = hashlib.sha256(model.onnx.SerializeToString()).hexdigest()
    return Fingerprint(
        digest,
        profile.within(model.spec),
        precision or model.spec.precision,
        **machine_marks(trt, gpu),
    )


def profiles_of(profile: Profile, probe_size: Size) -> list[Profile]:
    """The user's profile and, if the probes lie outside it, one that reaches from them into it."""
    bridge = Profile.covering([probe_size, profile.opt_size])
    return [profile] if profile.takes(probe_size) else [profile, bridge]


def build_engine(
    model: ModelFile, marks: Fingerprint, trt: TensorRT, gpu: Gpu | None, head_stride: int | None
) -> BuiltEngine:
    """With no GPU, only TensorRT-RTX can do this. A `head_stride` cuts the head off."""
    model = at_precision(model, marks.precision)
    graph = gpu_graph(model, cut_head=head_stride is not None)
    _check_tensor_sizes(graph, marks.profile, model.spec.raw)
    log.info("building %s in %s with %s", model.name, marks.precision, trt.version)
    with gpu.selected() if gpu else nullcontext():
        builder = trt.api.Builder(trt.logger)
        flags = 1 << int(trt.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = builder.create_network(flags)
        parser = trt.api.OnnxParser(network, trt.logger)  # owns the weights until the build ends
        if not parser.parse(graph.SerializeToString()):
            trt.take_errors()
            errors = "; ".join(str(parser.get_error(n)) for n in range(min(parser.num_errors, 3)))
            raise ModelError(
                f"{trt.version} cannot parse {model.name}: {errors}. Export it again, "
                "or use the cuda engine"
            )

        config = builder.create_builder_config()
        config.clear_flag(trt.api.BuilderFlag.TF32)  # on by default, and fp32 must be fp32
        if gpu:  # the default is all of the GPU's memory, which on a Jetson is the system's too
            config.set_memory_pool_limit(trt.api.MemoryPoolType.WORKSPACE, gpu.free_bytes() // 2)
        for profile in profiles_of(marks.profile, model.probes.size):
            config.add_optimization_profile(_shape_range(builder, profile, model.spec.raw))
        if sys.stderr and sys.stderr.isatty():
            config.progress_monitor = monitor = progress_monitor(trt.api)  # noqa: F841  (kept alive)
        if trt.is_rtx:  # or it may allocate as it runs, which a CUDA graph cannot capture
            config.set_flag(trt.api.BuilderFlag.REQUIRE_USER_ALLOCATION)
        if trt.is_rtx and gpu:
            config.num_compute_capabilities = 1
            targeted = config.set_compute_capability(trt.api.ComputeCapability.CURRENT, 0)
            trt.check(targeted, f"build for {gpu.name}")

        # TensorRT-RTX times nothing while it builds, and a timing cache makes it ask for a GPU.
        timings_key = ["timings", marks.machine]
        timings = None
        if not trt.is_rtx:
            timings = config.create_timing_cache(bytes(CACHE.read(timings_key) or b""))
            config.set_timing_cache(timings, ignore_mismatch=False)
        plan = trt.check(builder.build_serialized_network(network, config), f"build {model.name}")
        if timings is not None:
            CACHE.write(timings_key, bytes(timings.serialize()))
    name = Path(model.name).name
    return BuiltEngine(bytes(plan), marks, model.spec, model.probes, name, head_stride)


def _check_tensor_sizes(graph: ModelProto, profile: Profile, raw: bool) -> None:
    # Shape inference copies the graph, so the weights go in as inputs, which have only a shape.
    weights = [each for each in graph.graph.initializer if math.prod(each.dims) > _SHAPE_LENGTH]
    image, *others = graph.graph.input
    largest = _input_shape(profile.max_batch, profile.max_size, raw)
    outline = ModelProto(ir_version=graph.ir_version, opset_import=graph.opset_import)
    outline.graph.node.extend(graph.graph.node)
    outline.graph.initializer.extend(
        each for each in graph.graph.initializer if math.prod(each.dims) <= _SHAPE_LENGTH
    )
    outline.graph.input.extend(
        [tensor_info(IMAGE, image.type.tensor_type.elem_type, largest), *others]
        + [tensor_info(each.name, each.data_type, each.dims) for each in weights]
    )
    for value in shape_inference.infer_shapes(outline, data_prop=True).graph.value_info:
        known = [side for side in sides(value) if isinstance(side, int)]
        if math.prod(known) > MAX_ELEMENTS:
            raise InputError(
                f"with --max-size {profile.max_size} and --max-batch {profile.max_batch}, a tensor "
                f"has shape {known}, and TensorRT 10 takes at most {MAX_ELEMENTS:,} elements in "
                "one; lower either"
            )


def _input_shape(batch: int, size: Size, raw: bool) -> tuple[int, ...]:
    return (batch, 3, *size) if raw else (batch, *size, 3)


def _shape_range(builder: Any, profile: Profile, raw: bool) -> Any:
    shapes = builder.create_optimization_profile()
    shapes.set_shape(
        IMAGE,
        _input_shape(1, profile.min_size, raw),
        _input_shape(profile.max_batch, profile.opt_size, raw),
        _input_shape(profile.max_batch, profile.max_size, raw),
    )
    return shapes
