"""The commands that `make arm-check` runs on aarch64, in an empty folder."""

import platform
import sys
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from fcnkit.cli import main as command_line
from fcnkit.runtime.model_file import ModelFile

FORMATS = Path(__file__).resolve().parent.parent / "tests/formats"
FP32 = FORMATS / "pruned-1.onnx"
MIN_AGREEMENT = 0.999  # of the pixels; the rest may be ties


def fcnkit(*arguments: object) -> None:
    print("\n$ fcnkit", *arguments, flush=True)
    try:
        command_line([str(argument) for argument in arguments])
    except SystemExit as end:
        if end.code:
            raise


def check_predict() -> None:
    """Each kind of file, through its own decoder, must give the mask that PyTorch gave."""
    model = ModelFile.load(FP32)
    image, expected = model.probes.images[0], model.probes.answer.masks[0]
    Path("images").mkdir()
    Image.fromarray(image).save("images/png.png")
    Image.fromarray(image).save("images/lzw.tif", compression="tiff_lzw")
    levels = np.interp(image, (0, 255), model.spec.value_range).round().astype(np.uint16)
    planes = np.moveaxis(levels, 2, 0)  # as GDAL writes bands
    tifffile.imwrite("images/bands.tif", planes, photometric="minisblack", planarconfig="separate")
    Image.fromarray(image).save("images/jpeg.jpg")
    fcnkit("predict", FP32, "images", "-o", "masks", "--overlay")
    for name in ("png", "lzw", "bands"):  # JPEG changes the pixels
        agreement = (np.asarray(Image.open(f"masks/{name}.png")) == expected).mean()
        if agreement < MIN_AGREEMENT:
            sys.exit(f"only {agreement:.2%} of masks/{name}.png agrees with PyTorch")


def main() -> None:
    target = f"{platform.machine()}, Python {platform.python_version()}, NumPy {np.__version__}"
    print(target)
    if platform.machine() != "aarch64" or not np.__version__.startswith("1."):
        sys.exit(f"this check is for aarch64 with NumPy 1, not {target}")
    fcnkit("doctor")
    for model in sorted(FORMATS.glob("*.onnx")):  # fp32 and INT8, with each kind of head
        fcnkit("verify", model)
    check_predict()


if __name__ == "__main__":
    main()
