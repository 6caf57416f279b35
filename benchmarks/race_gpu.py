"""fcnkit's GPU engines against their peers: fp16, host image in to host mask out."""

import argparse
import itertools
import json
import sys
import traceback
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from benchmarks import gpu_peers
from benchmarks.weights import checkpoint_for
from fcnkit import Segmenter
from fcnkit.core.images.arrays import Pixels
from fcnkit.core.sizes import Size
from fcnkit.export.convert import Converter
from fcnkit.importers.module import ModuleSource
from fcnkit.measure.latency import measure, race
from fcnkit.measure.verification import Case, mosaics
from fcnkit.models import Architecture
from fcnkit.runtime.engines.base import Engine, EngineOptions, SizeRange
from fcnkit.runtime.engines.choose import open_engine
from fcnkit.runtime.engines.gpu.engine import GpuEngine, mask_shapes
from fcnkit.runtime.engines.gpu.onnx_graph import gpu_graph
from fcnkit.runtime.fp16.convert import at_precision
from fcnkit.runtime.graph.edit import assemble
from fcnkit.runtime.model_file import ModelFile

MODELS = (Architecture(model="fcn8s"), Architecture(model="fcn32s", upsample="learned"))
SIZES = (Size(320, 480), Size(1080, 1920))
BURST = 100  # frames in each timed call, for the rows that give a rate
PEERS = {"stock": 3.0, "careful": 2.0, "pytorch": 1.0}  # and how many times faster we aim to be
STREAM_TARGET = 0.9
MAX_SIDE = 512  # for the time of a frame that is shrunk


def race_gpu(engine_names: list[str]) -> bool:
    """Print one line of JSON for each row. A row that fails does not stop the others."""
    whole = True
    for architecture in MODELS:
        checkpoint, weights = checkpoint_for(architecture)
        converter = Converter(ModuleSource(checkpoint.model, checkpoint.spec))
        model, raw = (at_precision(converter.in_float(raw=raw), "fp16") for raw in (False, True))
        pytorch = cache(partial(gpu_peers.compiled_pytorch, checkpoint))
        for size, name in itertools.product(SIZES, engine_names):
            row = {"model": str(architecture), "weights": weights, "size": str(size)}
            frames = list(next(mosaics(model.probes, [Case(4, size)])))
            try:
                with _built_for(size, model, name) as engine:
                    row |= _race(engine, model, raw, pytorch(size), frames)
                row["ms"]["shrunk"] = _shrunk_ms(model, name, frames[0])
            except Exception as error:
                traceback.print_exc()
                row, whole = row | {"engine": name, "error": repr(error)[:500]}, False
            print(json.dumps(row), flush=True)
    return whole


def _built_for(size: Size, model: ModelFile, name: str) -> Engine:
    """As the peers are, for the one size."""
    return open_engine(model, name, EngineOptions(size_range=SizeRange(size, size, size)))


def _shrunk_ms(model: ModelFile, name: str, frame: Pixels) -> float:
    with _built_for(Size(*frame.shape[:2]).shrunk(MAX_SIDE), model, name) as engine:
        segment = Segmenter(engine, max_side=MAX_SIDE)
        return round(measure(lambda: segment(frame).mask, 0.3).p50_ms, 3)


def _race(
    engine: Any, model: ModelFile, raw: ModelFile, pytorch: gpu_peers.Script, frames: list[Pixels]
) -> dict[str, Any]:
    size, segment = Size(*frames[0].shape[:2]), Segmenter(engine)
    scripts = {
        "fcnkit": lambda frame: segment(frame).mask,
        "stock": gpu_peers.stock(engine.name, raw, size),
        "careful": gpu_peers.careful(engine.name, raw, size),
        "pytorch": pytorch,
    }
    for peer in PEERS:
        agreement = np.mean(scripts[peer](frames[0]) == segment(frames[0]).mask)
        if agreement < 0.99:
            raise RuntimeError(f"{peer} agrees on only {agreement:.1%} of pixels; the race is void")
    scripts["fcnkit_bgr"] = lambda frame: segment(frame, channels="bgr").mask

    def stream() -> None:
        for result in segment.stream(frames[n % len(frames)] for n in range(BURST)):
            result.mask  # noqa: B018

    single = {name: partial(script, frames[0]) for name, script in scripts.items()}
    bursts = {
        "stream": stream,
        "engine_alone": partial(_engine_alone, engine, size),
        "written_head_alone": _written_head_alone(engine.name, model, size),
    }
    if engine.head_stride:
        bursts["fused_head_alone"] = _fused_head_alone(engine, size)
    ms = {name: each.p50_ms for name, each in race(single, 5, 0.03, 2).items()}
    ms |= {name: each.p50_ms / BURST for name, each in race(bursts, 3, 0).items()}
    ratios = {peer: ms[peer] / ms["fcnkit"] for peer in PEERS}
    ratios["stream"] = ms["engine_alone"] / ms["stream"]
    targets = PEERS | {"stream": STREAM_TARGET}
    return {
        "engine": engine.name,
        "ms": {name: round(value, 3) for name, value in ms.items()},
        "ratios": {name: round(ratio, 2) for name, ratio in ratios.items()},
        "targets_missed": [name for name, ratio in ratios.items() if ratio < targets[name]],
    }


def _engine_alone(engine: GpuEngine, size: Size) -> None:
    """The network's CUDA graph, back to back, with no copy at all."""
    graph, compute = (
        engine.pipeline.launcher.graphs[mask_shapes(1, size, engine.spec)],
        engine.pipeline.compute,
    )
    with engine.gpu.selected():
        for _ in range(BURST):
            compute.replay(graph)
        compute.wait()


def _fused_head_alone(engine: GpuEngine, size: Size) -> gpu_peers.Launch:
    kernels, stream, stride = engine.pipeline.kernels, engine.pipeline.compute, engine.head_stride
    shape = (1, len(engine.spec.classes), *(side // stride for side in size.padded()))
    scores = torch.randn(shape, device="cuda")
    masks = torch.empty(size.padded(), dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()

    def burst() -> None:
        with engine.gpu.selected():
            for _ in range(BURST):
                kernels.head(stream, masks.data_ptr(), scores.data_ptr(), shape, stride)
            stream.wait()

    return burst


def _written_head_alone(library: str, model: ModelFile, size: Size) -> gpu_peers.Launch:
    assert model.head
    graph = gpu_graph(model, cut_head=False)
    shape = (1, model.head.classes, *(side // model.head.stride for side in size.padded()))
    head = assemble(graph, graph.graph.node, inputs=[model.head.scores_info()])
    source = torch.randn(shape, dtype=torch.half, device="cuda")
    target = torch.empty((1, *size.padded()), dtype=torch.uint8, device="cuda")
    launch = gpu_peers.as_cuda_graph(gpu_peers.LIBRARIES[library](head, source, target))

    def burst(keep_alive: object = (source, target)) -> None:
        for _ in range(BURST):
            launch()
        torch.cuda.current_stream().synchronize()

    return burst


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", choices=list(gpu_peers.LIBRARIES))
    with torch.cuda.stream(torch.cuda.Stream()):
        sys.exit(0 if race_gpu(parser.parse_args().engines) else 1)
