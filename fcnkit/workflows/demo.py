"""`demo`: the whole chain on drawn data, with no download."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fcnkit.core.errors import InputError
from fcnkit.core.files import make_room, write_bytes
from fcnkit.core.sizes import Size
from fcnkit.data.layouts.folders import VOC_IMAGES
from fcnkit.data.options import DataOptions
from fcnkit.data.shapes import draw_shapes
from fcnkit.export.pipeline import export
from fcnkit.runtime.engines.base import EngineOptions
from fcnkit.runtime.ort import onnxruntime
from fcnkit.runtime.segmentation import MASK_KIND
from fcnkit.train.recipe import Recipe
from fcnkit.train.run import train
from fcnkit.train.start import Start
from fcnkit.workflows.bench import Workload, bench
from fcnkit.workflows.predict.run import predict
from fcnkit.workflows.verify import Verdict, verify

MARKER = ".fcnkit-demo"
RECIPE = Recipe(epochs=8, crop=Size(96, 128), pretrained=False)

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Demo:
    data: Path
    model: Path
    verdict: Verdict
    timings: dict[str, Any]
    overlay: str


def demo(folder: Path) -> Demo:
    if (
        folder.exists()
        and not (folder / MARKER).exists()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise InputError(f"{folder} holds other files; give -o a new or empty folder")
    onnxruntime()  # if it is missing, say so before training
    write_bytes(folder / MARKER, b"")
    data, checkpoint, options = folder / "shapes", folder / "fcn8s.pt", EngineOptions()

    log.info("1/6 drawing a data set in %s", data)
    draw_shapes(data, {"train": 160, "val": 24}, Size(128, 192))
    log.info("2/6 training")
    train(DataOptions(data), checkpoint, Start(), RECIPE, scale="frame")
    log.info("3/6 exporting")
    model = export(checkpoint).path
    log.info("4/6 verifying against PyTorch")
    verdict = verify(model, checkpoint, "auto", None, options)
    log.info("5/6 timing")
    timings = bench(model, ["auto"], options, Workload(sizes=[Size(320, 480)]))
    log.info("6/6 segmenting an image")
    image = data / VOC_IMAGES / "val000.jpg"
    make_room(folder / "masks" / f"{image.stem}.png", MASK_KIND)
    masks = predict(model, [image], folder / "masks", "auto", options, overlay=True)
    return Demo(data, model, verdict, timings, masks.results[0]["overlay"])
