"""One of fcnkit's own fp32 `.onnx` files as the source, so that it needs no checkpoint, nor torch.

Export put a byte input before the plain graph, and a mask output after it. Both come off again.
"""

from pathlib import Path

import numpy as np
from onnx import ModelProto, ValueInfoProto

from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.images.arrays import Floats, Pixels, pad
from fcnkit.core.sizes import Size
from fcnkit.importers.onnx_graph import normalised, rename_tensors
from fcnkit.importers.options import ImportOptions
from fcnkit.measure.verification import answer_from
from fcnkit.runtime.graph.edit import (
    IMAGE,
    LOGITS,
    Writer,
    assemble,
    constant_value,
    nodes_between,
    plain_ends,
)
from fcnkit.runtime.graph.head import Head
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.ort import open_session, translated_errors
from fcnkit.runtime.parity import Parity


class ExportedSource:
    module = checkpoint = None

    def __init__(self, path: Path, options: ImportOptions) -> None:
        model = ModelFile.load(path)
        if model.spec.precision != "fp32":
            raise InputError(
                f"{path} is already {model.spec.precision}; start from the fp32 .onnx, or from "
                "what that was exported from"
            )
        self.spec, self.probes = options.renamed(model.spec, path), model.probes
        self.notes: list[str] = []
        self._name, self._plain = str(path), _plain_graph(model)
        self._session = open_session(self._plain.SerializeToString(), self._name)
        parity = Parity(self.spec)
        parity.add(self.probes.answer, answer_from(self.scores(self.probes.images)).masks)
        if parity.faults:
            raise _changed(model)

    def scores(self, images: Pixels) -> Floats:
        inputs = normalised(pad(images, self.spec.padding), self.spec)
        with translated_errors(f"run {self._name} on an input of shape {inputs.shape}"):
            scores = [self._session.run(None, {IMAGE: each[None]})[0] for each in inputs]
        return np.concatenate(scores)[:, :, : images.shape[1], : images.shape[2]]

    def weights_hash(self) -> str:
        """The checkpoint's, so that what is made from this file verifies against that too."""
        return self.spec.weights_sha256 or ""

    def plain_graph(self) -> ModelProto:
        return assemble(self._plain, self._plain.graph.node)


def _plain_graph(model: ModelFile) -> ModelProto:
    graph, spec, head = model.onnx, model.spec, model.head
    front = [node for node in graph.graph.node if node.name.startswith("input/")]
    image, scores = front[-1].output[0] if front else IMAGE, head.scores if head else LOGITS
    if spec.raw == bool(front) or not any(scores in node.output for node in graph.graph.node):
        raise _changed(model)
    nodes = nodes_between(graph.graph.node, [image], [scores])
    weights = Writer("weights")
    if spec.channels == "bgr" and front and all(node.op_type != "Gather" for node in front):
        for node in nodes:  # export reversed these, in place of the image's channels
            if node.op_type == "Conv" and node.input[0] == image:
                reversed_weight = np.flip(np.asarray(constant_value(graph, node.input[1])), 1)
                weights.constant(reversed_weight, np.float32, node.input[1])
    first, last = ValueInfoProto(name=image), ValueInfoProto(name=scores)
    body = assemble(graph, nodes, weights.constants, inputs=[first], outputs=[last])
    names, back = rename_tensors(body), Writer("scores")
    ends = {names[image]: IMAGE}
    if head and head.stride > 1:
        _write_upsampling(back, head, names[scores])
    else:
        ends[names[scores]] = LOGITS
    for node in body.graph.node:
        node.input[:], node.output[:] = (
            [ends.get(name, name) for name in each] for each in (node.input, node.output)
        )
    fixed = Size(*spec.fixed_size).padded() if spec.fixed_size else None
    inputs, outputs = plain_ends(len(spec.classes), fixed, spec.fixed_batch)
    nodes = [*body.graph.node, *back.nodes]
    return assemble(body, nodes, back.constants, inputs=inputs, outputs=outputs)


def _write_upsampling(graph: Writer, head: Head, scores: str) -> None:
    stride, classes = head.stride, head.classes
    if head.kernel is None:
        scales = graph.constant([1, 1, stride, stride], np.float32)
        graph.op("Resize", scores, "", scales, mode="linear", output=LOGITS)
        return
    # The inverse of export's `cell_kernel`.
    cells = head.kernel.reshape(2, 2, classes, stride, stride, classes)[::-1, ::-1]
    weight = cells.transpose(2, 5, 0, 3, 1, 4).reshape(classes, classes, 2 * stride, 2 * stride)
    parts = [graph.constant(each, np.float32) for each in (weight, head.bias) if each is not None]
    shape = {"strides": [stride] * 2, "pads": [stride // 2] * 4}
    graph.op("ConvTranspose", scores, *parts, output=LOGITS, **shape)


def _changed(model: ModelFile) -> ModelError:
    return ModelError(f"{model.name} was changed since it was exported; export it again")
