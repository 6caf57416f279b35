"""Someone else's ONNX graph as the source. Nothing here needs torch."""

import hashlib
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, ModelProto, TensorProto, ValueInfoProto, inliner, version_converter

from fcnkit.core.errors import CheckFailedError, InputError, ModelError
from fcnkit.core.images.arrays import Floats, Pixels, pad
from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.importers.options import ImportOptions
from fcnkit.importers.outputs import (
    MAIN_OUTPUTS,
    TRIAL_SIZES,
    OutputForm,
    could_be_probabilities,
    main_output_index,
)
from fcnkit.runtime.graph.edit import OPSET, assemble, sides
from fcnkit.runtime.ort import onnxruntime, open_session, session_options, translated_errors

# Operators that may follow a sigmoid or softmax.
_KEEP_PROBABILITIES = (
    "Resize", "Upsample", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Identity", "Cast", "Clip",
    "Gather", "Transpose",
)  # fmt: skip
_COMBINE = ("Add", "Sub", "Div", "Mul", "Mean", "Sum", "Concat", "ReduceMean")  # as in averaging


class GraphSource:
    module = checkpoint = probes = None
    notes: list[str]

    def __init__(self, model: ModelProto, path: Path, options: ImportOptions) -> None:
        if options.builder or options.arch or options.resize:
            raise InputError(f"{path} is a whole graph; drop --from, --arch and --resize")
        self._path, self._model = path, _with_weights(model, path)
        self._input = _image_input(self._model, path)
        self._session = open_session(self._model.SerializeToString(), str(path))
        batch, _, height, width = _fixed_sides(self._input)
        self._fixed = fixed = Size(height, width) if height and width else None
        sizes = (fixed,) if fixed else TRIAL_SIZES
        names = _score_outputs(self._model, path)
        self._output = names[0]
        if len(names) > 1:
            index = main_output_index([self._trial(sizes[0], name).shape for name in names])
            self._output = names[index]
        outputs = {size: self._trial(size, self._output) for size in sizes}
        shapes = {size: each.shape for size, each in outputs.items()}
        first, last = shapes[sizes[0]], shapes[sizes[-1]]
        if len(first) not in (3, 4) or (not fixed and first[-2:] == last[-2:]):
            raise ModelError(
                f"{path} gives {first} for an image of {sizes[0]}; it must give NxCxHxW "
                "scores whose size follows the image's"
            )
        chosen = self._output if len(self._model.graph.output) > 1 else None
        in_range = all(map(could_be_probabilities, outputs.values()))
        are_probabilities = in_range and _ends_in_probabilities(self._model, self._output)
        self._form = OutputForm.of(shapes, are_probabilities, chosen)
        spec, self.notes = options.spec(self._form.class_count)
        self.notes += self._form.notes
        if fixed:
            self.notes.append(f"size: fixed at {fixed.spelled_out()}; images are stretched to it")
        takes_batches = not batch and self._takes_a_batch(sizes[0])
        self.spec = replace(spec, fixed_size=fixed, fixed_batch=not takes_batches)

    def scores(self, images: Pixels) -> Floats:
        spec, (height, width) = self.spec, images.shape[1:3]
        if not spec.fixed_size:
            images = pad(images, spec.padding)
        inputs = normalised(images, spec)
        outputs = np.concatenate([self._run(each[None], self._output) for each in inputs])
        return self._form.scores(outputs, Size(*inputs.shape[2:]))[:, :, :height, :width]

    def weights_hash(self) -> str:
        return hashlib.sha256(self._model.graph.SerializeToString()).hexdigest()

    def plain_graph(self) -> ModelProto:
        model = _folded(_upgraded(self._model, self._path), self._path)
        _check_operators(model, self._path)
        names = rename_tensors(model)
        ends = names[self._input.name], names[self._output]
        return self._form.plain_graph(model, *ends, self._fixed, self.spec.fixed_batch)

    def _run(self, inputs: Floats, output: str) -> Floats:
        with translated_errors(f"run {self._path} on an input of shape {inputs.shape}"):
            return self._session.run([output], {self._input.name: inputs})[0]

    def _trial(self, size: Size, output: str, batch: int = 1) -> Floats:
        try:
            return self._run(np.zeros((batch, 3, *size), np.float32), output)
        except ModelError as error:
            raise CheckFailedError(
                f"{self._path} claims to take an image of {size}, but does not "
                f"({str(error.__cause__)[:200]}). If it works only at the size that it was traced "
                "at, export it again with no dynamic axes, and fcnkit will fit images to that size"
            ) from error

    def _takes_a_batch(self, size: Size) -> bool:
        try:
            return len(self._trial(size, self._output, batch=2)) == 2
        except CheckFailedError:
            return False


def normalised(images: Pixels, spec: ModelSpec) -> Floats:
    """NxHxWx3 RGB bytes as the network takes them. No code is shared with the runtime."""
    ordered = images[..., ::-1] if spec.channels == "bgr" else images
    return ((ordered / 255 - spec.mean) / spec.std).transpose(0, 3, 1, 2).astype(np.float32)


def _with_weights(model: ModelProto, path: Path) -> ModelProto:
    try:
        onnx.load_external_data_for_model(model, str(path.parent))  # it keeps within that folder
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"{path} keeps weights in another file ({error}); put it beside it"
        ) from error
    return model


def _fixed_sides(value: ValueInfoProto) -> list[int]:
    """0 for a dynamic axis."""
    return [max(side, 0) if isinstance(side, int) else 0 for side in sides(value)]


def _image_input(model: ModelProto, path: Path) -> ValueInfoProto:
    inputs = _graph_inputs(model)
    shape = _fixed_sides(inputs[0]) if len(inputs) == 1 else []
    is_image = len(shape) == 4 and shape[0] <= 1 and shape[1] in (0, 3)
    if not is_image or inputs[0].type.tensor_type.elem_type != TensorProto.FLOAT:
        found = ", ".join(onnx.helper.printable_value_info(each) for each in inputs)
        raise ModelError(
            f"{path} takes {found}; it must take one float32 input, Nx3xHxW, with a batch that is "
            "1 or dynamic: export it so"
        )
    return inputs[0]


def _score_outputs(model: ModelProto, path: Path) -> list[str]:
    """Those that may be the scores: one alone, if it has a usual name."""
    names = [
        each.name
        for each in model.graph.output
        if each.type.tensor_type.elem_type == TensorProto.FLOAT and len(sides(each)) in (0, 3, 4)
    ]
    if not names:
        raise ModelError(f"{path} gives no float32 scores; export it without its argmax")
    return [name for name in MAIN_OUTPUTS if name in names][:1] or names


def _ends_in_probabilities(model: ModelProto, output: str) -> bool:
    """By the operators that made them: scores between 0 and 1 could be either."""
    wanted, ends = {output}, set()
    for node in reversed(model.graph.node):
        if wanted.isdisjoint(node.output) or node.op_type == "Constant":
            continue
        if node.op_type in _COMBINE + _KEEP_PROBABILITIES:
            wanted.update(node.input if node.op_type in _COMBINE else node.input[:1])
        else:
            ends.add(node.op_type in ("Sigmoid", "Softmax", "HardSigmoid"))
    return ends == {True}


def _check_operators(model: ModelProto, path: Path) -> None:
    for node in model.graph.node:
        has_subgraph = any(each.type == AttributeProto.GRAPH for each in node.attribute)
        if has_subgraph or node.domain not in ("", "ai.onnx"):
            raise ModelError(
                f"{path} has the operator {node.op_type}; it must hold standard operators only, "
                "and no branch or loop: export it again, or give its PyTorch module with --from"
            )


def rename_tensors(model: ModelProto) -> dict[str, str]:
    """So that no name clashes with ours. Returns the new name for each old one."""
    names = {"": ""}
    for index, node in enumerate(model.graph.node):
        node.name = f"theirs/{node.op_type}{index}"
        for tensors in (node.input, node.output):
            tensors[:] = [names.setdefault(old, f"theirs/{len(names)}") for old in tensors]
    for tensor in model.graph.initializer:
        tensor.name = names.get(tensor.name, "unused")
    return names


def _graph_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """Older exporters list weights as inputs too, which keeps them from being folded."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return [each for each in model.graph.input if each.name not in constants]


def _opset(model: ModelProto) -> int:
    return next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))


def _upgraded(model: ModelProto, path: Path) -> ModelProto:
    try:
        model = inliner.inline_local_functions(model)
        if _opset(model) < OPSET:
            model = version_converter.convert_version(model, OPSET)
    except Exception as error:  # the converter's C++ raises several kinds
        raise ModelError(
            f"{path} cannot be brought to opset {OPSET} ({str(error)[:200]}); export it at that "
            "opset"
        ) from error
    inputs = _graph_inputs(model)
    if len(inputs) < len(model.graph.input):
        return assemble(model, model.graph.node, inputs=inputs)
    return model


def _folded(model: ModelProto, path: Path) -> ModelProto:
    """Constants and BatchNorms. ONNX Runtime's basic level writes standard operators only."""
    options = session_options()
    options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        open_session(model.SerializeToString(), str(path), options)
        folded = onnx.load(options.optimized_model_filepath)
    del folded.opset_import[:]  # it lists all of ONNX Runtime's own domains
    folded.opset_import.add(domain="", version=_opset(model))
    return folded
