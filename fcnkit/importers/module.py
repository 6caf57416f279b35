"""A PyTorch module as the source: finding its scores, and tracing it to ONNX."""

import copy
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from fcnkit.core.errors import CheckFailedError, InputError, ModelError, first_line, require
from fcnkit.core.images.arrays import Floats, Pixels
from fcnkit.core.sizes import GRID, Size
from fcnkit.core.spec import ModelSpec
from fcnkit.importers.outputs import (
    MAIN_OUTPUTS,
    TRIAL_SIZES,
    OutputForm,
    could_be_probabilities,
    main_output_index,
)
from fcnkit.importers.quick_trace import quick_trace, traces_quickly
from fcnkit.models.checkpoint import Checkpoint
from fcnkit.models.reference import numpy_scores
from fcnkit.models.weights import weights_hash
from fcnkit.runtime.graph.edit import IMAGE, OPSET

_ONE_SIZE = "give the one size to run it at: --resize HEIGHTxWIDTH (fixed_size= in a ModelSpec)"
_COMMON_SIZES = (Size(224, 224), Size(256, 256), Size(320, 480), Size(512, 512))
# Operations that may follow a sigmoid or softmax, as when several are averaged.
_KEEP_PROBABILITIES = (
    "Upsample", "View", "Squeeze", "Unsqueeze", "Slice", "Select", "Clone", "Permute", "Alias",
    "Clamp", "ToCopy", "Flip", "Add", "Sub", "Rsub", "Div", "Mul", "Mean", "Stack", "Cat",
)  # fmt: skip


class ModuleSource:
    probes = None

    def __init__(
        self,
        module: nn.Module,
        spec: ModelSpec,
        notes: list[str] | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """`module` is in eval mode, on the CPU, and gives full-size scores."""
        self.module, self.spec, self.notes = module, spec, notes or []
        self.checkpoint = checkpoint

    @classmethod
    def from_module(cls, module: object, spec: ModelSpec) -> "ModuleSource":
        """The caller's module is left as it is."""
        if not isinstance(module, nn.Module):
            raise InputError(f"the source is a {type(module).__name__}; give a path or a module")
        while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        try:
            own = copy.deepcopy(getattr(module, "_orig_mod", module))
        except (TypeError, RuntimeError) as error:
            raise ModelError(f"cannot copy the module ({error}); export a fresh one") from error
        fixed = Size(*spec.fixed_size) if spec.fixed_size else None
        adapted = AdaptedModule(own, fixed)
        form = adapted.main.form
        if form.class_count != len(spec.classes):
            raise ModelError(
                f"the module gives {form.class_count} classes, and the spec names "
                f"{len(spec.classes)}; name them all, the background included"
            )
        return cls(adapted, replace(spec, fixed_batch=spec.fixed_batch or bool(fixed)), form.notes)

    def scores(self, images: Pixels) -> Floats:
        return numpy_scores(self.module, self.spec, images)

    def weights_hash(self) -> str:
        module = self.module
        return weights_hash(module.main.module if isinstance(module, AdaptedModule) else module)

    def plain_graph(self) -> ModelProto:
        if isinstance(self.module, AdaptedModule):
            return _trace(self.module.main, self.module.main.form, self.module.fixed)
        if traces_quickly(self.module):
            return quick_trace(self.module, len(self.spec.classes))
        return _trace(self.module, OutputForm(channels=len(self.spec.classes)))


class MainOutput(nn.Module):
    """A module that returns only its scores, still in their own `form`."""

    def __init__(self, module: nn.Module, fixed: Size | None) -> None:
        super().__init__()
        self.module = module.cpu().float()
        self.eval()
        sizes = (fixed,) if fixed else TRIAL_SIZES
        outputs = [self._try(size) for size in sizes]
        self._key = _main_key(outputs[0])
        maps = [self._main(each) for each in outputs]
        if not fixed and maps[0].shape[-2:] == maps[1].shape[-2:]:
            raise _one_size_only(f"it gives {Size(*maps[0].shape[-2:])} for any image")
        self.form = OutputForm.of(
            {size: each.shape for size, each in zip(sizes, maps, strict=True)},
            _ends_in_probabilities(maps[0]),
            None if self._key is None else repr(self._key),
        )

    def forward(self, image: Tensor) -> Tensor:
        return self._main(self.module(image))

    def _main(self, output: Any) -> Tensor:
        return output if self._key is None else output[self._key]

    def _try(self, size: Size) -> Any:
        try:
            # Only the names of the operations are wanted, so their tensors are not kept.
            with torch.enable_grad(), saved_tensors_hooks(_nothing, _nothing):
                return self.module(torch.zeros(1, 3, *size, requires_grad=True).clone())
        except Exception as error:  # the user's code may raise anything
            cause = first_line(error)
            if works := next(filter(self.runs_at, (*TRIAL_SIZES, *_COMMON_SIZES)), None):
                raise _one_size_only(f"it runs at {works} but not at {size} ({cause})") from error
            raise ModelError(
                f"the module fails on a float image of 1x3x{size} ({cause}); it must take three "
                "channels, and any height and width that are multiples of 32"
            ) from error

    @torch.no_grad()
    def runs_at(self, size: Size) -> bool:
        try:
            self.module(torch.zeros(1, 3, *size))
        except Exception:
            return False
        return True


class AdaptedModule(nn.Module):
    """A module that returns class scores of the image's size."""

    def __init__(self, module: nn.Module, fixed: Size | None = None) -> None:
        super().__init__()
        self.main, self.fixed = MainOutput(module, fixed), fixed

    def forward(self, image: Tensor) -> Tensor:
        if self.fixed and Size(*image.shape[2:]) == self.fixed.padded():
            image = image[:, :, : self.fixed.height, : self.fixed.width]
        return self.main.form.scores(self.main(image), Size(*image.shape[2:]), torch)


def _nothing(_: Any) -> Any:
    return None


def _one_size_only(evidence: str) -> CheckFailedError:
    return CheckFailedError(
        f"the network works only at the size that it was made for: {evidence}. Take sizes from the "
        f"input's shape, not from constants or a Linear layer; or {_ONE_SIZE}"
    )


def _main_key(output: Any) -> int | str | None:
    def is_map(value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim in (3, 4) and value.is_floating_point()

    if is_map(output):
        return None
    if isinstance(output, Mapping):
        keys = [key for key, value in output.items() if is_map(value)]
        keys = [key for key in MAIN_OUTPUTS if key in keys][:1] or keys
        if len(keys) == 1:
            return keys[0]
        if keys:
            raise ModelError(
                f"the module gives {keys}, and any may be the scores; wrap it to return one"
            )
    elif isinstance(output, tuple | list) and any(map(is_map, output)):
        maps = [index for index, value in enumerate(output) if is_map(value)]
        return maps[main_output_index([output[index].shape for index in maps])]
    found = f"a {type(output).__name__}"
    if isinstance(output, Tensor):
        found = f"{output.dtype} {tuple(output.shape)}"
    raise ModelError(f"the module gives {found}; it must give float NxCxHxW scores, with no argmax")


def _ends_in_probabilities(scores: Tensor) -> bool:
    """By the operation that made them: scores between 0 and 1 could be either."""
    steps = [scores.grad_fn]
    ends: set[bool] = set()
    while steps and len(ends) < 2:
        step = steps.pop()
        if step and step.name().startswith(_KEEP_PROBABILITIES):
            steps += [earlier for earlier, _ in step.next_functions if earlier]
        else:
            ends.add(bool(step and step.name().startswith(("Sigmoid", "Softmax", "Hardsigmoid"))))
    return ends == {True} and could_be_probabilities(scores)


def _trace(module: nn.Module, form: OutputForm, fixed: Size | None = None) -> ModelProto:
    """At a `fixed` size every shape is a constant, the batch of one included."""
    require("onnxscript", extra="train", purpose="Exporting")
    batch, rows, columns = (torch.export.Dim(name, min=1) for name in ("batch", "h", "w"))
    # The exporter would fix a dimension that is 1 in the example, and tie two that are equal.
    example = torch.zeros(1, 3, *fixed) if fixed else torch.zeros(2, 3, 3 * GRID, 4 * GRID)
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[IMAGE],
                output_names=["module_output"],
                dynamic_shapes=None if fixed else ({0: batch, 2: GRID * rows, 3: GRID * columns},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        rule = "it must have no branch on a tensor's values"
        if not fixed:
            rule += (
                f", and take any batch, height and width (multiples of {GRID}) with no size fixed "
                f"in its code; or {_ONE_SIZE}"
            )
        raise ModelError(f"PyTorch cannot export the module ({cause}); {rule}") from error
    assert program is not None
    model = program.model_proto
    sides = model.graph.input[0].type.tensor_type.shape.dim[2:]
    if not fixed and not all(side.dim_param for side in sides):
        raise _one_size_only("PyTorch could export it only at the size of its trace")
    return form.plain_graph(model, IMAGE, "module_output", fixed, one_image=bool(fixed))


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Its notices are about PyTorch's own internals; the parity check is what counts."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
