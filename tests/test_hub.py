"""Downloads, by the hub's own client, from a server on this machine."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from fcnkit import SetupError
from fcnkit.export import ImportOptions
from fcnkit.export.pipeline import default_output
from fcnkit.importers.source import open_source
from fcnkit.models.weights import download
from tests.helpers import CHECKOUT, fcnkit, run
from tests.saved_models import change_json, save_untrained

NAME = "someone/tiny-v1.5"
COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = self.server.answer(self.command, self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.sent = folder, []
        self.failures = {}  # by the end of a path, the statuses that its next GETs have

    def answer(self, method, path):
        for end, statuses in self.failures.items():
            if method == "GET" and path.endswith(end) and statuses:
                return statuses.pop(), b""
        files = {each.name: each.read_bytes() for each in self.folder.iterdir()}
        if path.startswith(f"/api/models/{NAME}/tree/"):
            listed = [
                {"type": "file", "path": name, "size": len(content), "oid": COMMIT}
                for name, content in files.items()
            ]
            return 200, json.dumps(listed).encode()
        if path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": name} for name in files]
            return 200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        if path.startswith(f"/{NAME}/resolve/") and (name := path.rpartition("/")[2]) in files:
            self.sent.append(name)
            return 200, files[name]
        return 404, b""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fcnkit.models.hub.RETRY_SECONDS", (0, 0))
    with Hub(save_untrained("Segformer", tmp_path / "served")) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def weights_hash(source):
    return open_source(Path(source), ImportOptions()).weights_hash()


def test_a_name_opens_after_passing_errors_and_then_offline(hub, monkeypatch):
    for name in ("modeling.py", "pytorch_model.bin"):
        (hub.folder / name).write_text("never wanted")
    hub.failures = {"/main": [503], "model.safetensors": [500, 502]}
    assert weights_hash(NAME) == weights_hash(hub.folder)
    assert not any(hub.failures.values())
    assert set(hub.sent) == {"config.json", "preprocessor_config.json", "model.safetensors"}
    assert default_output(Path(NAME)) == Path("tiny-v1.5.onnx")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weights_hash(NAME) == weights_hash(hub.folder)


def test_a_download_in_a_fresh_process(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", constants.ENDPOINT)
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    script = f"from fcnkit.models.weights import download; print(download({NAME!r}))"
    found = Path(run(sys.executable, "-c", script, folder=CHECKOUT).strip())
    assert found.read_bytes() == (hub.folder / "model.safetensors").read_bytes()


def test_a_lasting_error_and_a_missing_model_are_told_apart(hub):
    hub.failures = {"model.safetensors": [502] * 4}
    with pytest.raises(SetupError, match=r"answered 502: a fault.*--weights"):
        download(NAME)
    assert hub.failures["model.safetensors"] == [502]
    assert "answered 404: no such model" in fcnkit("export", "someone/else", status=2).err


def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(hub):
    change_json(hub.folder / "config.json", architectures=["SegformerForImageClassification"])
    assert "semantic segmentation models" in fcnkit("export", NAME, status=2).err
    assert "model.safetensors" not in hub.sent


def test_a_cache_that_cannot_be_written(hub):
    Path("cache").write_text("a file, in which not even root can make a folder")
    assert "cannot be written" in fcnkit("export", NAME, status=2).err
    with pytest.raises(SetupError, match=r"cannot be written.*HF_HUB_CACHE"):
        download(NAME)
