from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fcnkit.cli import options
from fcnkit.cli.printing import print_json, print_verdict


def command(
    model: options.Model,
    reference: Annotated[
        Path | None, Option(help="What it was exported from.  [default: the model's probes]")
    ] = None,
    engine: options.Engine = "auto",
    images: Annotated[Path | None, Option(help="A folder of images to compare on too.")] = None,
    builder: options.Builder = None,
    arch: options.Arch = None,
    classes: options.Classes = None,
    mean: options.Mean = None,
    std: options.Std = None,
    bgr: options.Bgr = False,
    precision: options.Precision = None,
    device: options.Device = 0,
    json: options.Json = False,
) -> None:
    """Prove that a model still gives PyTorch's masks.

    Example: fcnkit verify fcn8s.onnx --reference fcn8s.pt
    """
    from fcnkit.importers.options import ImportOptions
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.workflows.verify import verify

    settings = EngineOptions(precision=precision, device=device)
    stated = ImportOptions(builder=builder, arch=arch, classes=classes, mean=mean, std=std, bgr=bgr)
    verdict = verify(model, reference, engine, images, settings, stated)
    (print_json if json else print_verdict)(verdict)
    raise Exit(0 if verdict.passed else 1)
