"""Bring a graph to the plain form that export's passes expect. Exact to rounding.

It gets our opset, folded constants and BatchNorms, our names at its ends, and full-size scores for
two classes or more.
"""

import tempfile
from pathlib import Path

import numpy as np
from onnx import AttributeProto, ModelProto, ValueInfoProto, inliner, version_converter

from fcnkit.core.errors import ModelError
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.importers.outputs import OutputForm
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
    name: str,
    input_name: str,
    output_name: str,
    form: OutputForm,
    spec: ModelSpec,
) -> ModelProto:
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

    for index, node in enumerate(model.graph.node):
        node.input[:] = [renamed(each) for each in node.input]
        node.output[:] = [renamed(each) for each in node.output]
        node.name = f"theirs/{node.op_type}{index}"
    for tensor in model.graph.initializer:
        tensor.name = renamed(tensor.name)
    opset = _opset(model)
    del model.opset_import[:]
    model.opset_import.add(domain="", version=opset)
    fixed = Size(*spec.fixed_size) if spec.fixed_size else None
    return with_plain_ends(
        model, renamed(input_name), renamed(output_name), form, fixed, spec.fixed_batch
    )


def with_plain_ends(
    model: ModelProto,
    input_name: str,
    output_name: str,
    form: OutputForm,
    fixed: Size | None = None,
    fixed_batch: bool = False,
) -> ModelProto:
    """A fixed size off the 32-pixel grid is cut out of a padded input, and its scores padded."""
    clear_notes(model)
    front, back = Writer("fit"), Writer("scores")
    if fixed and fixed != fixed.padded():
        image = front.slice(IMAGE, [0, 0], list(fixed), [2, 3])
        padding = [0] * 6 + np.subtract(fixed.padded(), fixed).tolist()
        scores = back.op("Pad", form.write(back, output_name, image), back.constant(padding))
    else:
        image, scores = IMAGE, form.write(back, output_name, IMAGE)
    nodes = [*front.nodes, *model.graph.node, *back.nodes]
    for node in nodes:
        node.input[:] = [{input_name: image, scores: LOGITS}.get(each, each) for each in node.input]
        node.output[:] = [LOGITS if each == scores else each for each in node.output]
    inputs, outputs = plain_ends(form.class_count, fixed and fixed.padded(), fixed_batch)
    constants = [*front.constants, *back.constants]
    return assemble(model, nodes, constants, inputs=inputs, outputs=outputs)


def graph_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """Older exporters list weights as inputs too, which keeps them from being folded."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return [each for each in model.graph.input if each.name not in constants]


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
    inputs = graph_inputs(model)
    if len(inputs) < len(model.graph.input):
        return assemble(model, model.graph.node, inputs=inputs)
    return model


def _folded(model: ModelProto, name: str) -> ModelProto:
    """ONNX Runtime's basic level writes standard operators only."""
    options = session_options()
    options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = str(Path(folder, "folded.onnx"))
        open_session(model.SerializeToString(), name, options)
        return ModelProto.FromString(Path(path).read_bytes())
