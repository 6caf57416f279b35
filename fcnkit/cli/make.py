"""Commands that make a model file."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fcnkit.cli import options
from fcnkit.cli.printing import command_line, print_timings, print_verdict
from fcnkit.report.tables import table


def demo(
    output: Annotated[Path, Option("--output", "-o", help="The folder to work in.")] = Path("demo"),
) -> None:
    """Draw a data set, then train, export, verify, time and predict.

    Example: fcnkit demo
    """
    from fcnkit.data.layouts.folders import VOC_IMAGES
    from fcnkit.workflows.demo import demo

    done = demo(output)
    print_verdict(done.verdict)
    print()
    print_timings(done.timings)
    if not done.verdict.passed:
        raise Exit(1)
    print(f"\nLook at {done.overlay}. Next, try:\n")
    for arguments in (
        ("eval", done.model, done.data, "--report", output / "report.html"),
        ("predict", done.model, done.data / VOC_IMAGES, "-o", output / "masks", "--overlay"),
        ("inspect", done.model),
        ("doctor",),
    ):
        print(f"  {command_line(*arguments)}")


def export(
    checkpoint: Annotated[
        Path,
        Argument(metavar="CHECKPOINT", help="A .pt of ours, or someone else's weights or .onnx."),
    ],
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
    builder: options.Builder = None,
    arch: options.Arch = None,
    classes: options.Classes = None,
    mean: Annotated[
        str | None, Option(help="Of a foreign model's input: imagenet, or 1 or 3 numbers.")
    ] = None,
    std: Annotated[str | None, Option(help="Likewise.")] = None,
    bgr: Annotated[bool, Option("--bgr", help="The foreign model takes BGR.")] = False,
) -> None:
    """Write a checkpoint as ONNX, checked against PyTorch.

    Example: fcnkit export fcn8s.pt
    """
    from fcnkit.export import Statement, export

    statement = Statement(builder=builder, arch=arch, classes=classes, mean=mean, std=std, bgr=bgr)
    done = export(
        checkpoint, output=output, precision=precision, calibrate=calibrate, target=target,
        raw=raw, extra=extra, statement=statement,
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


def build(
    model: Annotated[Path, Argument(metavar="MODEL", help="An .onnx from `fcnkit export`.")],
    engine: Annotated[str, Option(help="trt writes a file; cuda and cpu only check the model.")],
    output: Annotated[Path | None, Option("--output", "-o", help="[default: X.engine]")] = None,
    precision: options.Precision = None,
    min_size: Annotated[str | None, Option(help="Smallest image.  [default: 32x32]")] = None,
    opt_size: Annotated[str | None, Option(help="Usual image.  [default: 736x1280]")] = None,
    max_size: Annotated[str | None, Option(help="Largest image.  [default: 1920x1920]")] = None,
    max_batch: Annotated[int | None, Option(help="Batches from 1 to this.  [default: 1]")] = None,
    device: options.Device = 0,
) -> None:
    """Build a TensorRT engine, or check a model on another engine.

    Example: fcnkit build fcn8s.onnx --engine trt --precision fp16 --opt-size 1080x1920
    """
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.runtime.profile import Profile
    from fcnkit.workflows.build import build

    bounds = (min_size, opt_size, max_size, max_batch)
    profile = Profile.of(*bounds) if bounds != (None,) * 4 else None
    settings = EngineOptions(precision=precision, device=device, profile=profile)
    done = build(model, engine, output, settings)
    print(
        f"wrote {done.path} and {done.path}.json"
        if done.path
        else f"{model} loads; nothing to write"
    )
    print(done.description)
    print(
        "the probes pass"
        if done.probed
        else "not run: there is no GPU here. It is probed on loading"
    )
