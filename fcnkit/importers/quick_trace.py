"""The plain graph of one of fcnkit's own networks, ten times sooner than from `torch.export`.

That exporter reasons about sizes symbolically, which other people's code needs. Ours computes alike
at every size, so PyTorch's older tracer, which records one run, is enough.
"""

import io
import warnings
from importlib.util import find_spec

import torch
from onnx import ModelProto
from torch import nn

from fcnkit.core.errors import require
from fcnkit.core.sizes import GRID
from fcnkit.importers.outputs import OutputForm
from fcnkit.models.network import TrainableNetwork
from fcnkit.models.timm_backbone import TimmBackbone
from fcnkit.runtime.graph.edit import IMAGE, OPSET


def traces_quickly(module: nn.Module) -> bool:
    """All of its code must be ours. PyTorch has deprecated that tracer, and may drop it."""
    is_ours = isinstance(module, TrainableNetwork) and not isinstance(module.backbone, TimmBackbone)
    return is_ours and bool(find_spec("torch.onnx._internal.torchscript_exporter"))


def quick_trace(network: nn.Module, class_count: int) -> ModelProto:
    require("onnxscript", extra="train", purpose="Exporting")
    from onnxscript import ir, optimizer
    from onnxscript.ir.passes import common

    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that PyTorch prefers its newer exporter
        torch.onnx.export(
            network,
            (torch.zeros(1, 3, 2 * GRID, 3 * GRID),),
            file,  # type: ignore[arg-type]
            input_names=[IMAGE],
            output_names=["scores"],
            dynamic_axes={IMAGE: {0: "batch", 2: "height", 3: "width"}},
            opset_version=OPSET,
            dynamo=False,
        )
    model = ir.from_proto(ModelProto.FromString(file.getvalue()))
    optimizer.fold_constants(
        model,
        onnx_shape_inference=True,
        should_fold=lambda node: node.op_type == "ConstantOfShape" or None,  # each Pad's widths
    )
    common.RemoveUnusedNodesPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    return OutputForm(channels=class_count).plain_graph(ir.to_proto(model), IMAGE, "scores")
