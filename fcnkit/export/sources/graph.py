"""Someone else's ONNX graph as the original. Nothing here needs torch."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto

from fcnkit.core.errors import CheckFailedError, InputError, ModelError
from fcnkit.core.images import Floats, Pixels
from fcnkit.core.sizes import Size
from fcnkit.export.passes.standard_form import in_standard_form
from fcnkit.export.sources.base import PROBE_SIZE, Source
from fcnkit.export.sources.searched_probes import search_probes
from fcnkit.importers.options import Statement
from fcnkit.measure.outputs import MAIN_OUTPUTS, OutputForm, is_resized, main_place
from fcnkit.runtime.graph.edit import sides
from fcnkit.runtime.model_file import ModelFile, has_spec, parse_model
from fcnkit.runtime.ort import open_session, translated_errors
from fcnkit.runtime.probes import Probes

_SHAPE_ONLY = (
    "Resize",
    "Upsample",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Slice",
    "Identity",
    "Cast",
    "Clip",
    "Gather",
    "Transpose",
)
_OTHER_SIZE = Size(192, 160)


class GraphSource(Source):
    def __init__(self, path: Path, statement: Statement) -> None:
        if statement.builder or statement.arch:
            raise InputError(f"{path} is a whole graph; drop --from and --arch")
        self._path, self._model = path, _load(path)
        self._input = _image_input(self._model, path)
        self._session = open_session(self._model.SerializeToString(), str(path))
        self._output, *others = _scores_outputs(self._model, path)
        batch, _, height, width = (
            side if isinstance(side, int) else 0 for side in sides(self._input)
        )
        fixed = Size(height, width) if height > 0 and width > 0 else None

        trials = [(1, fixed)] if fixed else [(1, PROBE_SIZE), (1, _OTHER_SIZE)]
        if others:
            names = [self._output, *others]
            self._output = names[main_place([self._shape_for(*trials[0], each) for each in names])]
        shapes = [self._shape_for(*trial) for trial in trials]
        if len(shapes[0]) not in (3, 4) or (not fixed and shapes[0][-2:] == shapes[1][-2:]):
            raise ModelError(
                f"{path} gives {shapes[0]} for an image of {trials[0][1]}; it must give NxCxHxW "
                "scores whose size follows the image's"
            )
        self._form = OutputForm(
            channels=shapes[0][1] if len(shapes[0]) == 4 else 1,
            are_probabilities=_ends_in_probabilities(self._model, self._output),
            is_resized=is_resized(
                [(size, Size(*shape[-2:])) for (_, size), shape in zip(trials, shapes, strict=True)]
            ),
            chosen=self._output if len(self._model.graph.output) > 1 else None,
        )
        self._is_flat = len(shapes[0]) == 3
        if has_spec(self._model):
            statement.refuse_for(path)
            spec, self.notes = ModelFile.load(path).spec, []
        else:
            spec, self.notes = statement.spec(self._form.class_count)
        self.notes += self._form.notes
        if fixed:
            self.notes.append(f"size: fixed at {fixed.spelled_out()}; images are stretched to it")
        takes_batches = batch <= 0 and self._takes_a_batch(trials[0][1])
        self.spec = replace(spec, fixed_size=fixed, fixed_batch=not takes_batches)

    def scores(self, images: Pixels) -> Floats:
        spec, (height, width) = self.spec, images.shape[1:3]
        if not spec.fixed_size:
            images = np.pad(images, ((0, 0), (0, -height % 32), (0, -width % 32), (0, 0)), "edge")
        ordered = images[..., ::-1] if spec.channels == "bgr" else images
        inputs = ((ordered / 255 - spec.mean) / spec.std).transpose(0, 3, 1, 2).astype(np.float32)
        outputs = np.concatenate([self._run(each[None]) for each in inputs])
        return self._form.scores(outputs, Size(*inputs.shape[2:]))[:, :, :height, :width]

    def weights_hash(self) -> str:
        return hashlib.sha256(self._model.graph.SerializeToString()).hexdigest()

    def plain_graph(self) -> ModelProto:
        ends = self._input.name, self._output
        return in_standard_form(
            self._model, ends, self._form, self.spec, self._is_flat, str(self._path)
        )

    def probes(self) -> Probes:
        fixed = self.spec.fixed_size
        return search_probes(self.scores, Size(*fixed) if fixed else PROBE_SIZE)

    def _run(self, inputs: Floats, output: str = "") -> Floats:
        with translated_errors(f"run {self._path} on an input of shape {inputs.shape}"):
            return self._session.run([output or self._output], {self._input.name: inputs})[0]

    def _shape_for(self, batch: int, size: Size, output: str = "") -> tuple[int, ...]:
        try:
            return self._run(np.zeros((batch, 3, *size), np.float32), output).shape
        except ModelError as error:
            raise CheckFailedError(
                f"{self._path} claims to take an image of {size}, but does not "
                f"({str(error.__cause__)[:200]}). If it works only at the size that it was traced "
                "at, export it again with no dynamic axes, and fcnkit will fit images to that size"
            ) from error

    def _takes_a_batch(self, size: Size) -> bool:
        try:
            return self._shape_for(2, size)[0] == 2
        except CheckFailedError:
            return False


def _load(path: Path) -> ModelProto:
    model = parse_model(path)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))  # it keeps within that folder
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"{path} keeps weights in another file ({error}); put it beside it"
        ) from error
    return model


def _image_input(model: ModelProto, path: Path) -> ValueInfoProto:
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in constants]
    shape = sides(inputs[0]) if len(inputs) == 1 else []
    batch, channels = (side if isinstance(side, int) else 0 for side in [*shape, 0, 0][:2])
    is_float = bool(shape) and inputs[0].type.tensor_type.elem_type == TensorProto.FLOAT
    if not is_float or len(shape) != 4 or channels not in (3, 0, -1) or batch > 1:
        found = ", ".join(onnx.helper.printable_value_info(each) for each in inputs)
        is_ours = has_spec(model)
        remedy = "it is already exported; start from its checkpoint" if is_ours else "export it so"
        raise ModelError(
            f"{path} takes {found}; it must take one float32 input, Nx3xHxW, with a batch that is "
            f"1 or dynamic: {remedy}"
        )
    return inputs[0]


def _scores_outputs(model: ModelProto, path: Path) -> list[str]:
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
    makers = {name: node for node in model.graph.node for name in node.output}
    node = makers.get(output)
    while node and node.op_type in _SHAPE_ONLY:
        node = makers.get(node.input[0])
    return bool(node and node.op_type in ("Sigmoid", "Softmax", "HardSigmoid"))
