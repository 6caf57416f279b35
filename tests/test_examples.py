"""Each program in examples/ gives the Python mask."""

import io
import itertools
import os
import re
import subprocess
import sys
import urllib.error
import urllib.request

import numpy as np
import pytest
from PIL import Image

from fcnkit import Segmenter
from fcnkit.export import export
from fcnkit.workflows.tiny_model import noise
from tests.helpers import CHECKOUT, edited, run, write_video

EXAMPLES = CHECKOUT / "examples"
IMAGE = noise((50, 70), 0)


def test_the_camera_loop(tiny, tmp_path):
    frames = [
        np.full((64, 64, 3), colour, np.uint8)
        for colour in ((250, 0, 0), (0, 0, 250), (0, 250, 250))
    ]
    video = write_video(tmp_path / "a.mp4", frames, [0, 40, 80])
    shown = run(sys.executable, EXAMPLES / "camera.py", tiny, video, "--no-window", folder=tmp_path)
    rgb, bgr = (Segmenter(tiny).batch(frames, channels=order) for order in ("rgb", "bgr"))
    right, wrong = ([max(each.areas, key=each.areas.get) for each in found] for found in (rgb, bgr))
    assert shown.split()[1::2] == right != wrong


def test_steering(tiny, tmp_path):
    segment, corners = Segmenter(tiny), itertools.product((5, 250), repeat=3)
    seen = {segment(np.full((32, 32, 3), rgb, np.uint8)).regions()[0].name: rgb for rgb in corners}
    (ground, obstacle, *_), colours = seen, list(seen.values())
    frames = np.full((5, 96, 192, 3), colours[2], np.uint8)
    frames[0, 48:, :64] = frames[1, 48:, 128:] = frames[2:4, 48:] = colours[0]
    frames[2, :32, 80:112] = frames[3, 48:80, 80:112] = colours[1]  # far, then close
    video = write_video(tmp_path / "a.mp4", frames, range(0, 200, 40))
    lines = run(
        sys.executable, EXAMPLES / "steer.py", tiny, video, ground, obstacle, folder=tmp_path
    )
    expected = ["left", "right", "ahead", f"stop: {obstacle}", f"stop: no {ground}"]
    assert [line.partition(" ")[2] for line in lines.splitlines()] == expected


def test_the_http_service(tiny):
    Image.fromarray(IMAGE).save(file := io.BytesIO(), "PNG")
    command = [sys.executable, EXAMPLES / "service.py", tiny, "0"]
    post = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
        try:
            url = f"http://127.0.0.1:{service.stdout.readline().split()[-1]}"
            with pytest.raises(urllib.error.HTTPError, match="400"):
                post(url, b"no image")
            assert np.array_equal(
                Image.open(post(url, file.getvalue())), Segmenter(tiny)(IMAGE).mask
            )
        finally:
            service.kill()


@pytest.mark.heavy
def test_a_folder_on_ray(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    (tmp_path / "in/sub").mkdir(parents=True)
    Image.fromarray(IMAGE).save(tmp_path / "in/sub/a.png")
    (tmp_path / "in/bad.jpg").write_text("no image")
    command = [sys.executable, EXAMPLES / "ray_folder.py", tiny, "in", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "bad.jpg: cannot read" in done.stderr) == (1, True), done.stderr
    assert np.array_equal(Image.open(tmp_path / "out/sub/a.png.png"), Segmenter(tiny)(IMAGE).mask)


@pytest.mark.heavy
def test_the_cpp_program(tiny, tmp_path):
    library = f"-DCMAKE_PREFIX_PATH={os.environ['ONNXRUNTIME_ROOT']}"
    run("cmake", "-S", EXAMPLES / "cpp", "-B", "build", library, folder=tmp_path)
    run("cmake", "--build", "build", folder=tmp_path)
    program = tmp_path / "build/segment"
    named = edited(tiny, tmp_path / "m.onnx", classes=["sky", "main road", "3", "tree"])
    model = export(named, input_size=IMAGE.shape[:2], max_side=40).path
    Image.fromarray(IMAGE).save(tmp_path / "a.ppm")
    shown = run(program, model, "a.ppm", "a.pgm", folder=tmp_path)
    expected = Segmenter(model, "cpu")(IMAGE)
    assert np.mean(np.asarray(Image.open(tmp_path / "a.pgm")) == expected.mask) >= 0.995
    areas = {name: float(share) / 100 for name, share in re.findall(r"(.+): (.+)%", shown)}
    assert areas == pytest.approx(expected.areas, abs=0.005)

    Image.fromarray(IMAGE[1:]).save(tmp_path / "b.ppm")
    for arguments, cause in (((named, "a.ppm"), "--input-size"), ((model, "b.ppm"), "50 high")):
        done = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, cause in done.stderr) == (2, True)
