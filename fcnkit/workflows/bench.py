"""`bench`: time image in to mask out."""

import logging
import math
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fcnkit.core.errors import FcnkitError, InputError, SetupError
from fcnkit.core.images.arrays import Pixels, resize_image
from fcnkit.core.images.files import read_image
from fcnkit.core.sizes import GRID, Size, check_max_side, check_run_size
from fcnkit.core.spec import ModelSpec
from fcnkit.core.voc import VOC_CLASSES
from fcnkit.importers.options import NOTHING_STATED, ImportOptions
from fcnkit.measure.latency import measure
from fcnkit.measure.machine import describe_machine, peak_memory_mb
from fcnkit.measure.verification import Case, mosaics
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.engines.choose import engine_named, engine_of_file
from fcnkit.runtime.resize_or_tile import Fitter
from fcnkit.runtime.segmenter import Segmenter
from fcnkit.workflows.open_model import is_checkpoint, open_model, read_exported, read_spec

USUAL_SIZE = Size(320, 480)

log = logging.getLogger("fcnkit")


@dataclass(frozen=True, kw_only=True)
class Workload:
    sizes: Sequence[Size] = ()  # none: the model's own, if it has one, or the usual one
    batch: int = 1
    seconds: float = 2.0  # for each row
    image: Path | None = None  # resized to each size; without it, a mosaic of the probes
    max_side: int | None = None


class Row(NamedTuple):
    images: Pixels  # NxHxWx3
    max_side: int | None  # for Segmenter


def bench(
    model: Path | None,
    engines: Sequence[str],
    options: EngineOptions,
    workload: Workload,
    stated: ImportOptions = NOTHING_STATED,
) -> dict[str, Any]:
    check_max_side(workload.max_side)
    for size in workload.sizes:
        check_run_size(workload.batch, size)
    if not (model and is_checkpoint(model)):
        for name in set(engines) - {"auto"}:
            engine_named(name).require(options.device)
    with tempfile.TemporaryDirectory() as scratch:
        path = model or _newest_model()
        label = str(path or "an untrained fcn8s")
        path = path or _untrained_model(Path(scratch))
        results = _time_model(path, engines, options, workload, stated)
    return {"model": label, "machine": describe_machine(), "results": results}


def _time_model(
    path: Path,
    engines: Sequence[str],
    options: EngineOptions,
    workload: Workload,
    stated: ImportOptions,
) -> list[dict[str, Any]]:
    spec = read_spec(path, stated)
    own_size = Size(*(spec.input_size or spec.fixed_size or USUAL_SIZE))
    # From small to large, so that each row's peak memory is its own.
    sizes = sorted(set(workload.sizes or [own_size]), key=math.prod)
    sides = [workload.max_side or _side_if_refused(spec, size) for size in sizes]
    run_sizes = [
        spec.scaling.with_max_side(side).run_size(size)
        for size, side in zip(sizes, sides, strict=True)
    ]
    rows = list(map(Row, _batches(path, sizes, run_sizes, workload), sides))
    options = replace(options, run_sizes=run_sizes, run_batch=workload.batch)

    results = []
    for name in dict.fromkeys(engines):
        timed = _in_own_process(path, name, options, rows, workload.seconds, stated)
        taken = timed[0]["engine"]
        convertible = timed[0]["precision"] == "fp32" and not engine_of_file(path)
        has_fp16 = not is_checkpoint(path) and "fp16" in engine_named(taken).precisions
        if has_fp16 and options.precision is None and convertible:
            half = replace(options, precision="fp16")
            timed += _in_own_process(path, taken, half, rows, workload.seconds)
        results += timed
    if not is_checkpoint(path) and (checkpoint := _checkpoint_beside(path)):
        eager = EngineOptions(device=options.device)
        if not spec.fixed_size:  # the checkpoint may not know how its export was told to shrink
            limits = (max(*size, GRID) for size in run_sizes)
            rows = list(map(Row, (row.images for row in rows), limits))
        results += _in_own_process(checkpoint, "pytorch", eager, rows, workload.seconds)
    return results


def _side_if_refused(spec: ModelSpec, size: Size) -> int | None:
    """A model with no scale refuses a far larger image. For timing, no right mask is needed."""
    try:
        spec.scaling.check(size)
    except InputError:
        side = spec.max_side or max(size)
        log.info("%s is far larger than in training, and is timed with --max-side %d", size, side)
        return side
    return None


def _batches(
    path: Path, sizes: list[Size], run_sizes: list[Size], workload: Workload
) -> list[Pixels]:
    if workload.image:
        photo = read_image(workload.image)
        return [np.stack([resize_image(photo, size)] * workload.batch) for size in sizes]
    if is_checkpoint(path):
        random = np.random.default_rng(0)
        return [random.integers(0, 256, (workload.batch, *size, 3), np.uint8) for size in sizes]
    batches = mosaics(read_exported(path).probes, [Case(workload.batch, s) for s in run_sizes])
    pairs = zip(batches, sizes, strict=True)
    return [np.stack([resize_image(image, size) for image in batch]) for batch, size in pairs]


def _in_own_process(path: Path, engine: str, *rest: Any) -> list[dict[str, Any]]:
    """So that no engine is charged for another's memory, or finds its libraries loaded."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_time_engine, path, engine, *rest).result()
    except BrokenProcessPool as error:
        raise SetupError(
            f"the process timing {engine} was killed, most likely for want of memory; "
            "lower --size or --batch"
        ) from error


def _time_engine(
    path: Path,
    name: str,
    options: EngineOptions,
    rows: list[Row],
    seconds: float,
    stated: ImportOptions = NOTHING_STATED,
) -> list[dict[str, Any]]:
    began = time.perf_counter()
    with open_model(path, name, options, stated=stated) as engine:
        load_seconds = time.perf_counter() - began
        results = []
        for images, max_side in rows:
            size, fitter = Size(*images.shape[1:3]), Fitter(engine, max_side, None)
            call: Callable[[], object] = partial(
                _masks, Segmenter(engine, max_side=max_side), images
            )
            if len(images) > 1 and fitter.run_size(size) == size and not fitter.is_tiled(size):
                call = partial(engine.masks, images)  # as one tensor
            with engine.warming_up():
                call()
            latency = measure(call, seconds)
            results.append(
                {
                    "engine": engine.name,
                    "precision": engine.spec.precision,
                    "size": str(size),
                    "run_size": str(fitter.run_size(size)),
                    "batch": len(images),
                    **asdict(latency),
                    "images_per_second": 1000 * len(images) / latency.mean_ms,
                    "load_seconds": load_seconds,
                    "peak_memory_mb": peak_memory_mb(),
                    "description": engine.description,
                }
            )
    return results


def _masks(segment: Segmenter, images: Pixels) -> list[Pixels]:
    results = segment.batch(images) if len(images) > 1 else [segment(images[0])]
    return [result.mask for result in results]


def _newest_model() -> Path | None:
    newest = max(Path().glob("[!.]*.onnx"), key=lambda path: path.lstat().st_mtime, default=None)
    if newest:
        log.info("timing %s, the newest .onnx in this folder", newest)
    return newest


def _untrained_model(folder: Path) -> Path:
    log.info("there is no .onnx in this folder, so timing an untrained fcn8s")
    from fcnkit.models import FCN, Architecture, Checkpoint  # isort: skip  (it names the extra)

    from fcnkit.export.convert import Converter
    from fcnkit.importers.module import ModuleSource

    checkpoint = Checkpoint(FCN(Architecture(), len(VOC_CLASSES)).eval(), ModelSpec(VOC_CLASSES))
    checkpoint.save(folder / "fcn8s.pt")
    model = Converter(ModuleSource(checkpoint.model, checkpoint.spec), "fcn8s.onnx").in_float()
    model.save(folder / model.name)
    return folder / model.name


def _checkpoint_beside(path: Path) -> Path | None:
    """The checkpoint that the model came from, if it has the usual name and PyTorch is here."""
    stem = re.sub(r"(\.raw)?(\.fp16|\.int8-\w+)?(\.\d+x\d+)?$", "", path.stem)
    candidate = path.with_name(f"{stem}.pt")
    if not candidate.is_file():
        return None
    try:
        from fcnkit.importers.known_checkpoints import open_checkpoint
        from fcnkit.models.weights import weights_hash

        if (
            weights_hash(open_checkpoint(candidate).model)
            == read_exported(path).spec.weights_sha256
        ):
            return candidate
        log.info("PyTorch is not timed: %s has other weights than %s", candidate, path)
    except FcnkitError as error:
        log.info("PyTorch is not timed: %s", error)
    return None
