from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fcnkit.cli import options


def command(
    model: Annotated[Path, Argument(metavar="MODEL", help="An .onnx from `fcnkit export`.")],
    engine: Annotated[str, Option(help="trt writes a file; the others only check the model.")],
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
    from fcnkit.runtime.engines.base import EngineOptions, SizeRange
    from fcnkit.runtime.engines.choose import engine_named
    from fcnkit.runtime.model_file import ModelFile

    sizes = SizeRange(min_size, opt_size, max_size, max_batch)
    settings = EngineOptions(precision=precision, device=device, size_range=sizes)
    done = engine_named(engine).build(ModelFile.load(model), output, settings)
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
