"""Making every entrant's model file from one checkpoint, each as its library recommends."""

import copy
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime import quantization

from benchmarks.cpu_peers import lacks_vnni, normalised, onnxruntime_script
from fcnkit.core.images.arrays import pad
from fcnkit.core.images.files import read_image
from fcnkit.core.spec import ModelSpec
from fcnkit.export.convert import Converter
from fcnkit.importers.module import ModuleSource
from fcnkit.measure.latency import race
from fcnkit.models import FCN, Checkpoint
from fcnkit.models.weights import weights_hash
from fcnkit.runtime.graph.edit import IMAGE, LOGITS, MASK, Writer, assemble, tensor_info


def with_classes(source: Checkpoint, count: int) -> Checkpoint:
    """A trained bilinear model with fewer classes, or with more that are variations on its own."""
    torch.manual_seed(0)
    known = len(source.spec.classes)
    rows = torch.tensor([0, 15]) if count == 2 else torch.arange(count) % known  # 15 is `person`
    model = copy.deepcopy(source.model)
    for layer in model.score_layers:
        weight, bias = layer.weight.data[rows], layer.bias.data[rows]
        weight[known:] += 0.3 * weight.std() * torch.randn_like(weight[known:])
        bias[known:] -= (rows[known:] == 0) * 3.0  # the background stays one class
        layer.weight.data, layer.bias.data = weight, bias
    resized = FCN(model.architecture, count)
    resized.load_state_dict(model.state_dict())
    return Checkpoint(resized.eval(), ModelSpec([f"class{label}" for label in range(count)]))


def prepare(folder: Path, checkpoint: Checkpoint, calibration: list[Path]) -> None:
    """Does nothing if the folder was made from these weights; delete it after changing export."""
    stamp = folder / weights_hash(checkpoint.model)
    if stamp.exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    checkpoint.save(folder / "model.pt")
    converter = Converter(ModuleSource(checkpoint.model, checkpoint.spec))
    converter.in_float().save(folder / "fcnkit-fp32.onnx")
    converter.in_float(raw=True).save(folder / "fp32-stock.onnx")
    converter.in_int8(calibration, "cpu").save(folder / "fcnkit-int8.onnx")
    images = [pad(read_image(path)[None], converter.source.spec.padding) for path in calibration]
    is_transformer = checkpoint.model.architecture.backbone == "dinov2"
    if is_transformer:  # for which ONNX Runtime recommends dynamic quantisation
        files = folder / "fp32-stock.onnx", folder / "int8-stock.onnx"
        quantization.quantize_dynamic(
            *files, ["MatMul"], per_channel=True, reduce_range=lacks_vnni()
        )
    else:
        _quantise_for_onnxruntime(folder, images)
    _quantise_for_openvino(folder, images, is_transformer)
    for stock in folder.glob("*-stock.onnx"):
        model, tail = onnx.load(stock), Writer("argmax")
        tail.op("ArgMax", LOGITS, axis=1, keepdims=0, output=MASK)
        mask = tensor_info(MASK, onnx.TensorProto.INT64, [None] * 3)
        with_argmax = assemble(model, [*model.graph.node, *tail.nodes], outputs=[mask])
        onnx.save(with_argmax, stock.with_name(stock.name.replace("stock", "argmax")))
    stamp.touch()


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, images: list[np.ndarray]) -> None:
        self._feeds = ({IMAGE: normalised(image)} for image in images)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def _quantise_for_onnxruntime(folder: Path, images: list[np.ndarray]) -> None:
    """Every operator, which is the default, or all but the upsampling: whichever is faster."""
    prepared, scripts = folder / "prepared.onnx", {}
    quantization.quant_pre_process(folder / "fp32-stock.onnx", prepared, skip_symbolic_shape=True)
    for name, operators in (("all", None), ("trunk", ["Conv", "Add", "MaxPool", "Relu"])):
        quantization.quantize_static(
            prepared,
            folder / name,
            _Reader(images),
            op_types_to_quantize=operators,
            per_channel=True,
            reduce_range=lacks_vnni(),
            activation_type=quantization.QuantType.QUInt8,
        )
        scripts[name] = partial(onnxruntime_script(folder / name, "stock"), images[0])
    times = race(scripts, rounds=2, turn_seconds=0, turn_calls=2)
    (folder / min(times, key=lambda name: times[name].p50_ms)).rename(folder / "int8-stock.onnx")


def _quantise_for_openvino(folder: Path, images: list[np.ndarray], is_transformer: bool) -> None:
    import nncf
    import openvino

    model = openvino.Core().read_model(folder / "fp32-stock.onnx")
    feeds = nncf.Dataset([normalised(image) for image in images])
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    quantised = nncf.quantize(model, feeds, subset_size=len(images), model_type=kind)
    openvino.save_model(quantised, folder / "int8.xml", compress_to_fp16=False)
