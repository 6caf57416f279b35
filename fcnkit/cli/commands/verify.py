from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fcnkit.cli import options
from fcnkit.cli.import_options import Stated, takes_import
from fcnkit.cli.printing import print_json, print_verdict


@takes_import
def command(
    model: options.Model,
    reference: Annotated[
        Path | None, Option(help="What it was exported from.  [default: the model's probes]")
    ] = None,
    engine: options.Engine = "auto",
    images: Annotated[Path | None, Option(help="A folder of images to compare on too.")] = None,
    precision: options.Precision = None,
    device: options.Device = 0,
    json: options.Json = False,
    *,
    stated: Stated,
) -> None:
    """Prove that a model still gives PyTorch's masks.

    Example: fcnkit verify fcn8s.onnx --reference fcn8s.pt
    """
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.workflows.verify import verify

    settings = EngineOptions(precision=precision, device=device)
    verdict = verify(model, reference, engine, images, settings, stated)
    (print_json if json else print_verdict)(verdict)
    raise Exit(0 if verdict.passed else 1)
