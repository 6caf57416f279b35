"""The plain ONNX graph of a module: normalised float NCHW in, `logits` out, all sizes dynamic."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from onnx import ModelProto
from torch import nn

from fcnkit.core.errors import ModelError, require
from fcnkit.core.sizes import GRID
from fcnkit.importers.module_output import one_size_only
from fcnkit.importers.outputs import OutputForm
from fcnkit.importers.standard_form import with_plain_ends
from fcnkit.runtime.graph.edit import IMAGE, OPSET

_OUTPUT = "module_output"


def trace(module: nn.Module, form: OutputForm) -> ModelProto:
    require("onnxscript", extra="train", purpose="Exporting")
    batch, rows, columns = (torch.export.Dim(name, min=1) for name in ("batch", "h", "w"))
    # The exporter would fix a dimension that is 1 in the example, and tie two that are equal.
    example = torch.zeros(2, 3, 3 * GRID, 4 * GRID)
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[IMAGE],
                output_names=[_OUTPUT],
                dynamic_shapes=({0: batch, 2: GRID * rows, 3: GRID * columns},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ModelError(
            f"PyTorch cannot export the module ({cause}); it must take any batch, and any height "
            f"and width that are multiples of {GRID}, with no size fixed in its code and no "
            "branch on a tensor's values"
        ) from error
    assert program is not None
    model = program.model_proto
    if any(not side.dim_param for side in model.graph.input[0].type.tensor_type.shape.dim[2:]):
        raise one_size_only("PyTorch could export it only at the size of its trace")
    return with_plain_ends(model, IMAGE, _OUTPUT, form)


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
