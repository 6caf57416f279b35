from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fcnkit.cli import options
from fcnkit.cli.import_options import Stated, takes_import
from fcnkit.cli.printing import print_json, print_timings


@takes_import
def command(
    model: Annotated[
        Path | None,
        Argument(metavar="[MODEL]", help="[default: the newest .onnx here, or an untrained fcn8s]"),
    ] = None,
    engine: Annotated[
        list[str] | None,
        Option(help="trt, cuda, openvino, mnn, cpu or auto; repeatable.  [default: auto]"),
    ] = None,
    size: Annotated[
        list[str] | None,
        Option(help="HEIGHTxWIDTH; may be repeated.  [default: the model's own, or 320x480]"),
    ] = None,
    max_side: options.MaxSide = None,
    batch: Annotated[int, Option(min=1, help="Images in each call.")] = 1,
    precision: Annotated[
        str | None,
        Option(help="fp32, fp16 or bf16.  [default: the model's own, and fp16 too on a GPU]"),
    ] = None,
    image: Annotated[
        Path | None, Option(help="A picture to time, resized.  [default: a busy synthetic one]")
    ] = None,
    seconds: Annotated[float, Option(min=0, max=3600, help="How long to time each row.")] = 2.0,
    device: options.Device = 0,
    threads: options.Threads = None,
    json: options.Json = False,
    *,
    stated: Stated,
) -> None:
    """Time image in to mask out.

    Example: fcnkit bench fcn8s.onnx --engine cpu --size 320x480 --size 1080x1920
    """
    from fcnkit.core.sizes import Size
    from fcnkit.runtime.engines.base import EngineOptions
    from fcnkit.workflows.bench import Workload, bench

    sizes = [Size.parse(text) for text in size or []]
    workload = Workload(sizes=sizes, batch=batch, seconds=seconds, image=image, max_side=max_side)
    settings = EngineOptions(precision=precision, device=device, threads=threads)
    timings = bench(model, engine or ["auto"], settings, workload, stated)
    (print_json if json else print_timings)(timings)
