"""Bring someone else's graph to the plain form that the other passes expect. Exact to rounding.

It gets our opset, folded constants and BatchNorms, our names at its ends, and full-size scores for
two classes or more. A fixed size off the 32-pixel grid is cut out of a padded input.
"""

import tempfile
from pathlib import Path

import numpy as np
from onnx import AttributeProto, ModelProto, inliner, version_converter

from fcnkit.core.errors import ModelError
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.measure.outputs import LEAST_PROBABILITY, OutputForm
from fcnkit.runtime.graph.edit import (
    IMAGE,
    LOGITS,
    OPSET,
    Writer,
    assemble,
    clear_notes,
    plain_ends,
)
from fcnkit.runtime.ort import onnxruntime, open_session, session_options


def in_standard_form(
    model: ModelProto,
    ends: tuple[str, str],
    form: OutputForm,
    spec: ModelSpec,
    is_flat: bool,
    name: str,
) -> ModelProto:
    """`ends` names the input and the output; a flat output has no axis of classes."""
    model = _folded(_upgraded(model, name), name)
    for node in model.graph.node:
        if node.domain not in ("", "ai.onnx") or any(
            each.type == AttributeProto.GRAPH for each in node.attribute
        ):
            raise ModelError(
                f"{name} has the operator {node.op_type}; it must hold standard operators only, "
                "and no branch or loop: export it again, or give its PyTorch module with --from"
            )
    # New names clash with none of ours.
    names: dict[str, str] = {"": ""}

    def renamed(old: str) -> str:
        return names.setdefault(old, f"theirs/{len(names)}")

    for place, node in enumerate(model.graph.node):
        node.input[:], node.output[:] = (
            map(renamed, list(node.input)),
            map(renamed, list(node.output)),
        )
        node.name = f"theirs/{node.op_type}{place}"
    for tensor in model.graph.initializer:
        tensor.name = renamed(tensor.name)
    clear_notes(model)

    front, back = Writer("fit"), Writer("scores")
    fixed = Size(*spec.fixed_size) if spec.fixed_size else None
    source, is_off_grid = renamed(ends[0]), fixed and fixed != fixed.padded()
    image = front.slice(IMAGE, [0, 0], list(fixed), [2, 3]) if fixed and is_off_grid else IMAGE
    scores = _full_size_scores(back, renamed(ends[1]), image, form, is_flat)
    if fixed and is_off_grid:
        extra = np.subtract(fixed.padded(), fixed)
        scores = back.op("Pad", scores, back.constant([0] * 6 + extra.tolist()))
    nodes = [*front.nodes, *model.graph.node, *back.nodes]
    for node in nodes:
        node.input[:] = [{source: image, scores: LOGITS}.get(each, each) for each in node.input]
        node.output[:] = [LOGITS if each == scores else each for each in node.output]
    opset = _opset(model)
    del model.opset_import[:]
    model.opset_import.add(domain="", version=opset)
    inputs, outputs = plain_ends(len(spec.classes), fixed and fixed.padded(), spec.fixed_batch)
    return assemble(
        model, nodes, [*front.constants, *back.constants], inputs=inputs, outputs=outputs
    )


def _full_size_scores(
    graph: Writer, scores: str, image: str, form: OutputForm, is_flat: bool
) -> str:
    if is_flat:
        scores = graph.op("Unsqueeze", scores, graph.constant([1]))
    if form.channels == 1:
        if form.are_probabilities:
            other = graph.op("Sub", graph.constant(1, np.float32), scores)
        else:
            other = graph.op("Mul", scores, graph.constant(0, np.float32))
        scores = graph.op("Concat", other, scores, axis=1)
    if form.is_resized:
        sizes = graph.op(
            "Concat", graph.op("Shape", scores, end=2), graph.op("Shape", image, start=2), axis=0
        )
        scores = graph.op("Resize", scores, "", "", sizes, mode="linear")
    if form.are_probabilities:
        scores = graph.op(
            "Log", graph.op("Clip", scores, graph.constant(LEAST_PROBABILITY, np.float32))
        )
    return scores


def _opset(model: ModelProto) -> int:
    return next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))


def _upgraded(model: ModelProto, name: str) -> ModelProto:
    try:
        model = inliner.inline_local_functions(model)
        if _opset(model) < OPSET:
            model = version_converter.convert_version(model, OPSET)
    except Exception as error:  # the converter's C++ raises several kinds
        raise ModelError(
            f"{name} cannot be brought to opset {OPSET} ({str(error)[:200]}); export it at that "
            "opset"
        ) from error
    # Older exporters list weights as inputs too, which keeps them from being folded.
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in constants]
    return (
        assemble(model, model.graph.node, inputs=inputs)
        if len(inputs) < len(model.graph.input)
        else model
    )


def _folded(model: ModelProto, name: str) -> ModelProto:
    """ONNX Runtime's basic level writes standard operators only."""
    options = session_options()
    options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = str(Path(folder, "folded.onnx"))
        open_session(model.SerializeToString(), name, options)
        return ModelProto.FromString(Path(path).read_bytes())
