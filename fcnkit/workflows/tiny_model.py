"""A tiny model with known answers, made with neither torch nor an engine, to test engines with."""

import json

import numpy as np
from onnx import TensorProto
from PIL import Image

from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.sizes import GRID, Size
from fcnkit.core.spec import ModelSpec
from fcnkit.export.passes.byte_input import take_bytes
from fcnkit.export.passes.mask_output import give_mask
from fcnkit.measure.verification import answer_from
from fcnkit.runtime.fp16.ranges import float_tensors, ranges_record
from fcnkit.runtime.graph.edit import IMAGE, LOGITS, Writer, assemble, empty_model, tensor_info
from fcnkit.runtime.graph.head import write_resize
from fcnkit.runtime.model_file import PROBES_KEY, RANGES_KEY, ModelFile
from fcnkit.runtime.probes import Probes

STRIDE = 8
CLASSES = ("a", "b", "c", "d")
_SPEC = ModelSpec(CLASSES)
_WEIGHTS = np.random.default_rng(0).normal(size=(len(CLASSES), 3, STRIDE, STRIDE)) / STRIDE


def tiny_model() -> ModelFile:
    """One 8x8 convolution at stride 8, then the usual head. Every input pixel matters to it."""
    graph = Writer("tiny")
    scores = graph.op("Conv", IMAGE, graph.constant(_WEIGHTS, np.float32), strides=[STRIDE] * 2)
    write_resize(graph, scores, STRIDE)
    graph.nodes[-1].output[0] = LOGITS
    plain = assemble(
        empty_model(),
        graph.nodes,
        graph.constants,
        inputs=[tensor_info(IMAGE, TensorProto.FLOAT, ["batch", 3, "h", "w"])],
        outputs=[tensor_info(LOGITS, TensorProto.FLOAT, ["batch", len(CLASSES), "h", "w"])],
    )
    masked = give_mask(take_bytes(plain, _SPEC))
    images = np.stack([noise(Size(64, 96), seed) for seed in (1, 2)])
    records = {PROBES_KEY: json.dumps(Probes(images, answer_from(tiny_scores(images))).to_dict())}
    # No tensor exceeds the pixels themselves. Saying so lets fp16 be tried with TensorRT alone.
    bounds = dict.fromkeys(sorted(float_tensors(masked.model)), 255.0)
    records[RANGES_KEY] = ranges_record(masked.model, bounds)
    spec = ModelSpec(CLASSES, head_input=masked.head_input)
    return ModelFile("the test model", masked.model, spec, records)


def tiny_scores(images: Pixels, size: Size | None = None) -> Floats:
    """The same network in NumPy and Pillow. The scores have `size`, or else the images' own."""
    batch, height, width, _ = images.shape
    size, box = size or Size(height, width), (0, 0, width / STRIDE, height / STRIDE)
    padded = np.full((batch, height + -height % GRID, width + -width % GRID, 3), _SPEC.padding)
    padded[:, :height, :width] = images
    inputs = (padded / 255 - _SPEC.mean) / _SPEC.std
    blocks = inputs.reshape(batch, -1, STRIDE, padded.shape[2] // STRIDE, STRIDE, 3)
    coarse = np.einsum("nhywxc,kcyx->nkhw", blocks, _WEIGHTS, optimize=True).astype(np.float32)
    planes = [
        np.asarray(Image.fromarray(plane).resize(size[::-1], Image.Resampling.BILINEAR, box))
        for plane in coarse.reshape(-1, *coarse.shape[2:])
    ]
    return np.reshape(planes, (batch, -1, *size))


def noise(size: tuple[int, int], seed: int) -> Pixels:
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
