"""Each entrant of the CPU race, as a script from a batch of images to their masks.

Run as a module, it prints one entrant's peak memory, in a process that imports only what it needs.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fcnkit.core.cpu_count import usable_cores
from fcnkit.core.sizes import Size
from fcnkit.measure.machine import peak_memory_mb

Script = Callable[[np.ndarray], np.ndarray]
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Entrant(NamedTuple):
    library: str
    precision: str  # "int8+bf16" runs the float layers of an INT8 model in bf16
    # A peer's is "stock", with argmax on the host, or "argmax", with that in the graph.
    # Ours is an engine's name, or "trunk" for what `auto` takes, up to the coarse scores.
    form: str

    @property
    def stored(self) -> str:
        """The precision of its file."""
        return "int8" if "int8" in self.precision else "fp32"

    @property
    def in_bf16(self) -> bool:
        return "bf16" in self.precision

    def __str__(self) -> str:
        return " ".join(self).strip()


def lacks_vnni() -> bool:
    """Such an x86 processor's INT8 products saturate, unless the weights keep to 7 bits."""
    import torch

    features = torch.cpu.get_capabilities()
    has_vnni = features.get("avx512_vnni") or features.get("avx_vnni")
    return features["architecture"] == "x86_64" and not has_vnni


def on_grid(network: Script) -> Script:
    def script(images: np.ndarray) -> np.ndarray:
        height, width = images.shape[1:3]
        if height % 32 or width % 32:
            padded = np.empty((len(images), height + -height % 32, width + -width % 32, 3), "u1")
            grey = np.tile(np.uint8([124, 116, 104]), (padded.shape[2], 1))  # ImageNet's mean
            padded[:, :height, :width] = images
            padded[:, :height, width:], padded[:, height:] = grey[width:], grey
            images = padded
        return network(images)[:, :height, :width]

    return script


def normalised(images: np.ndarray) -> np.ndarray:
    return ((images.astype(np.float32) / 255 - MEAN) / STD).transpose(0, 3, 1, 2)


def normalised_in_place(images: np.ndarray) -> np.ndarray:
    """Several times as fast as the usual line above. The peer with argmax in its graph gets it."""
    floats = np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)
    floats -= 255 * MEAN[:, None, None]
    floats *= 1 / (255 * STD[:, None, None])
    return floats


def onnxruntime_script(graph: Path | bytes, form: str, threads: int = 0) -> Script:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or usable_cores(), 3
    session = onnxruntime.InferenceSession(graph, options)

    def network(images: np.ndarray) -> np.ndarray:
        if form == "stock":
            return session.run(None, {"image": normalised(images)})[0].argmax(1)
        return session.run(None, {"image": normalised_in_place(images)})[0]

    return on_grid(network)


def openvino_script(path: Path, entrant: Entrant, hint: str) -> Script:
    """Compiled for each shape. With argmax in the graph, the normalisation is in it too."""
    import openvino as ov
    import openvino.opset13 as ops

    core, local, compiling = ov.Core(), threading.local(), threading.Lock()

    @cache
    def compiled(batch: int, height: int, width: int) -> Any:
        model = core.read_model(path)
        model.reshape([batch, 3, height, width])
        if entrant.form == "argmax":
            scores = model.get_results()[0].input_value(0)
            labels = ops.topk(scores, 1, 1, "max", "none", "i32").output(1)
            model = ov.Model([ops.squeeze(labels, [1])], model.get_parameters())
            steps = ov.preprocess.PrePostProcessor(model)
            steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
            steps.input().model().set_layout(ov.Layout("NCHW"))
            floats = steps.input().preprocess().convert_element_type(ov.Type.f32)
            floats.mean((255 * MEAN).tolist()).scale((255 * STD).tolist())
            model = steps.build()
        floats = "bf16" if entrant.in_bf16 else "f32"
        settings = {"PERFORMANCE_HINT": hint, "INFERENCE_PRECISION_HINT": floats}
        return core.compile_model(model, "CPU", settings)

    def network(images: np.ndarray) -> np.ndarray:
        if images.shape not in vars(local).setdefault("requests", {}):
            with compiling:  # two compiled models would pin their streams to the same core
                local.requests[images.shape] = compiled(*images.shape[:3]).create_infer_request()
        request = local.requests[images.shape]
        if entrant.form == "argmax":
            return request.infer([images], share_inputs=True)[0]
        return request.infer([normalised(images)], share_outputs=True)[0].argmax(1)

    return on_grid(network)


def pytorch_script(path: Path, precision: str) -> Script:
    import torch

    from fcnkit.models import load_model

    model = load_model(path).to(memory_format=torch.channels_last)

    def network(images: np.ndarray) -> np.ndarray:
        with torch.inference_mode(), torch.autocast("cpu", enabled=precision == "bf16"):
            return model(torch.from_numpy(normalised(images))).argmax(1).numpy()

    return on_grid(network)


def fcnkit_engine(path: Path, entrant: Entrant) -> Any:
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.runtime.engines.choose import open_engine

    options = EngineOptions(precision="bf16" if entrant.in_bf16 else None)
    return open_engine(path, "auto" if entrant.form == "trunk" else entrant.form, options)


def fcnkit_script(path: Path, entrant: Entrant) -> Script:
    """Warmed up for each shape, as the peers are compiled for each."""
    from fcnkit import Segmenter
    from fcnkit.core.images.arrays import pad

    engine, shapes = fcnkit_engine(path, entrant), set()
    segment = Segmenter(engine)

    def script(images: np.ndarray) -> np.ndarray:
        if (shape := (len(images), Size(*images.shape[1:3]).padded())) not in shapes:
            shapes.add(shape)
            with engine.warming_up():
                engine.masks(images)
        if entrant.form == "trunk":  # what it returns is no mask
            return engine._run(pad(images, engine.spec.padding))[0]
        return segment(images[0]).mask[None] if len(images) == 1 else engine.masks(images)

    return script


def file_of(folder: Path, entrant: Entrant) -> Path:
    if entrant.library == "fcnkit":
        return folder / f"fcnkit-{entrant.stored}.onnx"
    if entrant.library == "onnxruntime":
        return folder / f"{entrant.stored}-{entrant.form}.onnx"
    if entrant.library == "openvino":
        return folder / ("int8.xml" if entrant.stored == "int8" else "fp32-stock.onnx")
    return folder / "model.pt"


def script_of(folder: Path, entrant: Entrant, *, for_a_lane: bool = False) -> Script:
    path = file_of(folder, entrant)
    if entrant.library == "onnxruntime":
        return onnxruntime_script(path, entrant.form, threads=1 if for_a_lane else 0)
    if entrant.library == "openvino":
        return openvino_script(path, entrant, "THROUGHPUT" if for_a_lane else "LATENCY")
    if entrant.library == "pytorch":
        return pytorch_script(path, entrant.precision)
    return fcnkit_script(path, entrant)


def stream_of(folder: Path, entrant: Entrant) -> Callable[[Sequence[np.ndarray]], Iterator[Any]]:
    """A peer gets a thread for each core, which is its fastest way through many images."""
    if entrant.library == "fcnkit":
        from fcnkit import Segmenter

        segment = Segmenter(fcnkit_engine(file_of(folder, entrant), entrant))
        warm_up = cache(segment.warm_up)

        def stream(batches: Sequence[np.ndarray]) -> Iterator[Any]:
            warm_up(batches[0].shape[1:3])
            return segment.stream(batch[0] for batch in batches)

        return stream
    script = script_of(folder, entrant, for_a_lane=True)
    lanes = ThreadPoolExecutor(1 if entrant.library == "pytorch" else usable_cores())
    return lambda batches: lanes.map(script, batches)


if __name__ == "__main__":
    folder, photos, *name = sys.argv[1:]
    script, images = script_of(Path(folder), Entrant(*name)), np.load(photos)
    for _ in range(3):
        script(images)
    print(peak_memory_mb())
