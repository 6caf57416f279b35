"""The manual's commands, run as they are written, on small data and with short schedules."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from google.protobuf import text_format
from PIL import Image

from fcnkit import Segmenter
from fcnkit.core.sizes import Size
from fcnkit.data.shapes import draw_shapes
from fcnkit.runtime.graph.edit import sides
from tests import their_networks as theirs
from tests.helpers import CHECKOUT, fcnkit, write_video
from tests.saved_models import save_untrained
from tests.test_distillation import tiny_dinov2
from tests.test_geotiff import write as write_geotiff
from tests.test_import import from_jetson, made, save_onnx

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
# A later option outranks an earlier one.
SHORTER = {
    "train": ["--no-pretrained", "--epochs", 1, "--crop", "64x64"],
    "tune": ["--minutes", 0],
    "bench": ["--seconds", 0],
}


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))


@pytest.fixture
def workplace(tmp_path, monkeypatch, demo_checkpoint):
    """Every file that the manual names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fcnkit.train.run._Run._collapse", lambda *_: None)
    draw_shapes(Path("my-export"), {"train": 8, "val": 3}, Size(64, 96))
    draw_shapes(Path("more"), {"frame": 8}, Size(64, 96), seed=1)
    for name in ("photos", "frames"):
        shutil.copytree("more/JPEGImages", name)
    for name in ("street.jpg", "extra.jpg"):
        shutil.copy("photos/frame000.jpg", name)
    write_geotiff(Path("mosaic.tif"), np.asarray(Image.open("street.jpg")))
    write_video("drive.mp4", [np.asarray(Image.open("street.jpg"))] * 2, [0, 40])
    for suffix in (".pt", ".onnx"):
        shutil.copy(demo_checkpoint.with_suffix(suffix), ".")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name
)
def test_the_commands_run(page, workplace, monkeypatch):
    if page.name == "import.md":
        torch.save(from_jetson(made(theirs.jetson).state_dict()), "model_best.pth.tar")
        Path("my_model.py").write_text(Path(theirs.__file__).read_text() + "build = Small")
        torch.save(made(theirs.Small).state_dict(), "weights.pt")
        save_untrained("Segformer", "my-segformer")
        save_onnx(made(theirs.Small), "theirs.onnx")
        exec(blocks(page, "python"), {"module": made(theirs.Small)})
    if page.name == "labelling.md":
        draw_shapes(Path("many"), {"photo": 30}, Size(64, 96), seed=2)
        shutil.copytree("many/JPEGImages", "photos", dirs_exist_ok=True)
        monkeypatch.setattr("fcnkit.workflows.suggest.features.TOKENS", 6)
    if page.name == "engines.md":
        pytest.importorskip("tensorrt_rtx")
    for line in blocks(page, "sh").replace("\\\n", "").splitlines():
        program, command, *arguments = shlex.split(line, comments=True)
        shorter = SHORTER.get(command, [])["--init" in arguments :]
        if command == "train" and "--unlabelled" in arguments and "--teacher" not in arguments:
            shorter = [*shorter, "--teacher", tiny_dinov2(Path("teacher"))]
        assert program == "fcnkit"
        assert fcnkit(command, *arguments, *shorter).out
        if command == "suggest" and not Path("round1.pt").exists():  # in place of a person
            fcnkit(
                "predict", "fcn8s.onnx", arguments[-1], "-o", arguments[-1], "--format", "labelme"
            )
        if command == "train" and "round1.pt" in arguments:
            shutil.copy("fcn8s.pt", "round1.pt")
        if command == "train" and "fcn8s.pt" in arguments[:3] and "--init" not in arguments:
            Path("fcn8s.old1.pt").replace("fcn8s.pt")  # one that has learned, for what follows


@pytest.mark.heavy
def test_the_triton_configuration_fits_its_schema_and_the_file(tiny, tmp_path):
    client = Path(pytest.importorskip("tritonclient").__file__).parent
    schema = runpy.run_path(client / "grpc/model_config_pb2.py")  # its package would need gRPC
    text = blocks(CHECKOUT / "docs/deployment.md", "pbtxt")
    config = text_format.Parse(text, schema["ModelConfig"]())
    fcnkit("export", tiny, "--input-size", "1080x1920", "--max-side", 64, "-o", tmp_path / "m.onnx")
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert [(end.name, end.data_type, end.dims) for end in (*config.input, *config.output)] == [
        (end.name, schema["TYPE_UINT8"], sides(end)) for end in (*graph.input, *graph.output)
    ]


def test_the_readmes_python_runs(workplace):
    exec(blocks(PAGES[0], "python"), {"frames": ["street.jpg"] * 2})
    assert Path("mask.png").is_file()


def test_the_python_about_regions_runs(workplace, capsys):
    exec(blocks(CHECKOUT / "docs/regions.md", "python"), {"Segmenter": Segmenter})
    assert 0 < float(capsys.readouterr().out.split()[-1]) < 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings
            ]
