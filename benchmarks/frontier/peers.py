"""The peers as they run: OpenCV's resizes around a graph from bytes to labels."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import onnx
import onnxruntime
import openvino as ov
import openvino.opset13 as ops

from benchmarks.cpu_peers import MEAN, STD, Script, lacks_vnni
from benchmarks.frontier.data import LabelledSet
from fcnkit.core.cpu_count import usable_cores

PATCH = 14
DYNAMIC_INT8 = "dynamic-int8"  # on ONNX Runtime; every other precision runs on OpenVINO
Size = tuple[int, int]


class Family(NamedTuple):
    title: str
    scales: tuple[float, ...]  # of the image's size
    grid: int  # the network's input is a multiple of this
    shrinking: int  # as in its training; the frozen DINOv2 never learned to bear aliasing


_SCALES = (0.35, 0.5, 0.7, 1.0)
FAMILIES = {
    "lraspp": Family("LR-ASPP, MobileNetV3", _SCALES, 16, cv2.INTER_LINEAR),
    "fpn": Family("FPN, MobileNetV3", _SCALES, 32, cv2.INTER_LINEAR),
    "dinov2": Family("DINOv2-S, linear", (0.25, 0.33, 0.44, 0.58, 0.8), PATCH, cv2.INTER_AREA),
}


class Peer(NamedTuple):
    family: str
    scale: float
    precision: str

    def __str__(self) -> str:
        return f"{self.family} {self.scale} {self.precision}"

    def graph_file(self, data: LabelledSet) -> Path:
        """From an image of any size to coarse scores or, for DINOv2, to tokens."""
        names = {DYNAMIC_INT8: "dynamic-int8.onnx", "int8": "int8.xml"}
        return data.folder / self.family / names.get(self.precision, "float.xml")

    def linear_file(self, data: LabelledSet) -> Path:
        return data.folder / self.family / f"linear-{self.scale}.npz"

    def score_file(self, data: LabelledSet) -> Path:
        return data.folder / self.family / f"{self.scale}-{self.precision}.miou.json"

    def files(self, data: LabelledSet) -> list[Path]:
        """All that it runs from."""
        files = [self.graph_file(data)]
        if self.precision != DYNAMIC_INT8:
            files.append(files[0].with_suffix(".bin"))
        if self.family == "dinov2":
            files.append(self.linear_file(data))
        return files

    def shrunk(self, image: np.ndarray) -> np.ndarray:
        _, _, grid, shrinking = FAMILIES[self.family]
        height, width = (max(round(side * self.scale / grid), 1) * grid for side in image.shape[:2])
        return cv2.resize(image, (width, height), interpolation=shrinking)


@cache
def core() -> ov.Core:
    return ov.Core()


def precisions(family: str) -> list[str]:
    """Those that can be a family's fastest on this processor."""
    found = ["fp32"]
    if "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        found.append("bf16")
    if family == "dinov2":
        found.append(DYNAMIC_INT8)
    # Without VNNI, OpenVINO runs the transformer more slowly in INT8 than in fp32.
    if family != "dinov2" or not lacks_vnni():
        found.append("int8")
    return found


def peers_of(families: Iterable[str]) -> list[Peer]:
    return [
        Peer(family, scale, precision)
        for family in families
        for scale in FAMILIES[family].scales
        for precision in precisions(family)
    ]


def compiled(model: ov.Model, precision: str) -> ov.InferRequest:
    """It takes a batch of one image as bytes. INT8 leaves the type of its float parts open."""
    steps = ov.preprocess.PrePostProcessor(model)
    steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
    steps.input().model().set_layout(ov.Layout("NCHW"))
    floats = steps.input().preprocess().convert_element_type(ov.Type.f32)
    floats.mean((255 * MEAN).tolist()).scale((255 * STD).tolist())
    settings = {"PERFORMANCE_HINT": "LATENCY"}
    if precision != "int8":
        settings["INFERENCE_PRECISION_HINT"] = precision.replace("fp", "f")
    return core().compile_model(steps.build(), "CPU", settings).create_infer_request()


def session_of(model: onnx.ModelProto, size: Size | None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    for name, side in zip(("height", "width"), size or (), strict=False):
        options.add_free_dimension_override_by_name(name, side)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def _linear_layer(peer: Peer, data: LabelledSet) -> tuple[np.ndarray, np.ndarray]:
    linear = np.load(peer.linear_file(data))
    return linear["weight"][..., None, None], linear["bias"]


def _on_openvino(peer: Peer, data: LabelledSet, size: Size | None) -> Script:
    model = core().read_model(peer.graph_file(data))
    if size:
        model.reshape([1, 3, *size])
    scores = model.get_results()[0].input_value(0)
    if peer.family == "dinov2":
        kernel, bias = _linear_layer(peer, data)
        scores = ops.convolution(scores, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
        scores = ops.add(scores, bias[None, :, None, None])
    sides = np.int64([2, 3])
    whole = ops.gather(ops.shape_of(model.get_parameters()[0]), sides, 0)
    half = ops.divide(whole, np.int64(2))
    scores = ops.interpolate(scores, half, "linear_onnx", "sizes", axes=sides)
    labels = ops.convert(ops.topk(scores, 1, 1, "max", "none", "i32").output(1), "u8")
    request = compiled(ov.Model([labels], model.get_parameters()), peer.precision)
    return lambda images: request.infer([images], share_inputs=True, share_outputs=True)[0]


def _on_onnxruntime(peer: Peer, data: LabelledSet, size: Size | None) -> Script:
    model = onnx.load(peer.graph_file(data))
    head = onnx.parser.parse_graph(f"""head () => (uint8[1, 1, ?, ?] labels) {{
        factors = Constant<value_floats = [1.0, 1.0, {PATCH / 2}, {PATCH / 2}]>()
        coarse = Conv(tokens, kernel, bias)
        scores = Resize<mode = "linear">(coarse, , factors)
        best = ArgMax<axis = 1>(scores)
        labels = Cast<to = {onnx.TensorProto.UINT8}>(best)
    }}""")
    weights = map(onnx.numpy_helper.from_array, _linear_layer(peer, data), ("kernel", "bias"))
    model.graph.initializer.extend(weights)
    model.graph.node.extend(head.node)
    model.graph.output[0].CopyFrom(head.output[0])
    session = session_of(model, size)
    return lambda images: session.run(None, {"image": images})[0]


def script_of(peer: Peer, data: LabelledSet, only_for: np.ndarray | None = None) -> Script:
    """Image in, mask out. It is fastest if it is compiled `only_for` images of one size.

    The argmax is taken at half of the network's input size, which is finer than any peer's scores.
    """
    size = None if only_for is None else peer.shrunk(only_for).shape[:2]
    build = _on_onnxruntime if peer.precision == DYNAMIC_INT8 else _on_openvino
    network = build(peer, data, size)

    def script(image: np.ndarray) -> np.ndarray:
        labels = network(peer.shrunk(image)[None])[0, 0]
        return cv2.resize(labels, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)

    return script
