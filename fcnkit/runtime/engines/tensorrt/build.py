"""Building an engine. The network is strongly typed: its precision is what the graph says."""

import hashlib
import logging
import platform
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fcnkit.core.errors import ModelError
from fcnkit.core.sizes import Size
from fcnkit.runtime.engines.gpu.device import Gpu
from fcnkit.runtime.engines.gpu.graph import gpu_graph
from fcnkit.runtime.engines.tensorrt.cache import read_entry, write_entry
from fcnkit.runtime.engines.tensorrt.files import ANY_RTX_GPU, BuiltEngine, Fingerprint
from fcnkit.runtime.engines.tensorrt.library import TensorRT
from fcnkit.runtime.engines.tensorrt.profile import Profile
from fcnkit.runtime.engines.tensorrt.progress import progress_monitor
from fcnkit.runtime.fp16.convert import at_precision
from fcnkit.runtime.graph.edit import IMAGE
from fcnkit.runtime.model_file import ModelFile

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
    model: ModelFile, marks: Fingerprint, trt: TensorRT, gpu: Gpu | None
) -> BuiltEngine:
    """With no GPU, only TensorRT-RTX can do this."""
    model = at_precision(model, marks.precision)
    log.info("building %s in %s with %s", model.name, marks.precision, trt.version)
    with gpu.selected() if gpu else nullcontext():
        builder = trt.api.Builder(trt.logger)
        flags = 1 << int(trt.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = builder.create_network(flags)
        parser = trt.api.OnnxParser(network, trt.logger)  # owns the weights until the build ends
        if not parser.parse(gpu_graph(model).SerializeToString()):
            trt.take_errors()
            errors = "; ".join(str(parser.get_error(n)) for n in range(min(parser.num_errors, 3)))
            raise ModelError(
                f"{trt.version} cannot parse {model.name}: {errors}. Export it again, "
                "or use the cuda engine"
            )

        config = builder.create_builder_config()
        config.clear_flag(trt.api.BuilderFlag.TF32)  # on by default, and fp32 must be fp32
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
        timings = None if trt.is_rtx else config.create_timing_cache(read_entry(timings_key) or b"")
        if timings is not None:
            config.set_timing_cache(timings, ignore_mismatch=False)
        plan = trt.check(builder.build_serialized_network(network, config), f"build {model.name}")
        if timings is not None:
            write_entry(timings_key, bytes(timings.serialize()))
    return BuiltEngine(bytes(plan), marks, model.spec, model.probes, Path(model.name).name)


def _shape_range(builder: Any, profile: Profile, raw: bool) -> Any:
    def shape(batch: int, size: Size) -> tuple[int, ...]:
        return (batch, 3, *size) if raw else (batch, *size, 3)

    shapes = builder.create_optimization_profile()
    shapes.set_shape(
        IMAGE,
        shape(1, profile.min_size),
        shape(profile.max_batch, profile.opt_size),
        shape(profile.max_batch, profile.max_size),
    )
    return shapes
