from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fcnkit.cli import options
from fcnkit.cli.import_options import Stated, takes_import
from fcnkit.core.errors import InputError
from fcnkit.report.tables import table


@takes_import
def command(
    checkpoint: Annotated[
        Path | None,
        Argument(
            metavar="SOURCE",
            help="A .pt of ours; or someone else's weights, .onnx, save_pretrained folder or name "
            "on the hub. None, if --from loads its own weights.",
        ),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="[default: beside the checkpoint]")
    ] = None,
    precision: Annotated[str, Option(help="fp32, fp16 for a GPU, or int8.")] = "fp32",
    calibrate: Annotated[
        Path | None, Option(help="For int8: a folder of images like those that the model will see.")
    ] = None,
    target: Annotated[str | None, Option(help="For int8: cpu or trt.  [default: cpu]")] = None,
    raw: Annotated[
        bool, Option("--raw", help="The plain graph: normalised float NCHW in, logits out.")
    ] = False,
    extra: Annotated[
        str | None, Option("--with", help="A second output: confidence or logits.")
    ] = None,
    scale: options.Scale = None,
    max_side: options.MaxSide = None,
    input_size: Annotated[
        str | None,
        Option(help="HEIGHTxWIDTH of a camera: the file then does all the resizing itself."),
    ] = None,
    check_on: Annotated[
        Path | None,
        Option(help="Labelled data; refuse if another normalisation is clearly better on it."),
    ] = None,
    *,
    stated: Stated,
) -> None:
    """Write a checkpoint as ONNX, checked against PyTorch.

    Example: fcnkit export fcn8s.pt
    """
    from fcnkit.export import export

    if checkpoint is None:
        if not stated.builder:
            raise InputError("name the model to export, such as `fcnkit export fcn8s.pt`")
        checkpoint = stated.builder_file
    done = export(
        checkpoint, output=output, precision=precision, calibrate=calibrate, target=target,
        raw=raw, extra=extra, scale=scale, max_side=max_side, input_size=input_size,
        options=stated, check_on=check_on,
    )  # fmt: skip
    original = "the original" if checkpoint.suffix.lower() == ".onnx" else "PyTorch"
    for note in done.notes:
        print(note)
    if precision == "int8":
        by_class = ((name, f"{iou:.1%}") for name, iou in done.parity.iou.items())
        print(table([("on images kept out of calibration", f"IoU with {original}"), *by_class]))
    print(
        f"wrote {done.path} ({done.path.stat().st_size / 1e6:.1f} MB): "
        f"{done.parity.pixel_agreement:.4%} of {done.parity.pixels:,} pixels agree with "
        f"{original}, over {len(done.parity.iou)} classes"
    )
