"""The files of a saved model, in a folder or on the hub. They are read as data, and never run."""

import logging
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from fcnkit.core.errors import InputError, ModelError
from fcnkit.data.files.text import ends_of, read_json
from fcnkit.importers.unwrap import Tensors
from fcnkit.models.hub import download_files
from fcnkit.models.tensor_file import read_tensors

CONFIG = "config.json"
_SETTINGS = ("*config*.json", "*.index.json", "README.md")
# In order of preference. Each may be one file, or shards with an index.
_WEIGHTS = (
    "model.safetensors", "pytorch_model.bin", "model.fp16.safetensors", "pytorch_model.fp16.bin",
)  # fmt: skip
_CARD_BYTES = 1 << 16
_LOCAL_REMEDY = "check the path or the name; a private model needs `hf auth login`"


class Folder:
    def __init__(self, source: Path) -> None:
        self.name, self._is_local = source.as_posix(), source.is_dir()
        self.path = source
        if not self._is_local:
            logging.getLogger("fcnkit").info(
                "%s is no file or folder here, so it is taken for a model on the hub", self.name
            )
            remedy = f"it is no file or folder here either: {_LOCAL_REMEDY}"
            self.path = download_files(self.name, _SETTINGS, remedy)

    def __str__(self) -> str:
        return self.name

    def has(self, file: str) -> bool:
        return (self.path / file).is_file()

    def settings(self, file: str) -> dict[str, Any]:
        content = read_json(self.path / file)
        if not isinstance(content, dict):
            raise ModelError(f"{file} in {self} holds no JSON object; save the model again")
        return content

    def tensors(self) -> Tensors:
        for name in _WEIGHTS:
            files = self._shards(name) or [name]
            if not self._is_local:  # the hub warns if no pattern matches, so one always does
                download_files(self.name, [CONFIG, *files], "try again", revision=self.path.name)
            if files != [name] or self.has(name):
                return {key: each for file in files for key, each in self._read(file).items()}
        raise ModelError(
            f"{self} holds no weights: no {' or '.join(_WEIGHTS[:2])}, and no shards of them; "
            "copy the whole folder that save_pretrained wrote"
        )

    def licence(self) -> str | None:
        """From the YAML at the top of the model card."""
        if not self.has("README.md"):
            return None
        card = ends_of(self.path / "README.md", _CARD_BYTES).decode("utf-8-sig", "replace")
        header = re.match(r"\s*---\s*\n(.*?)\n---", card, re.DOTALL)
        entry = r"^license(?:_name)?:\s*(?:-\s+)?[\"']?([\w.+][\w.+ -]*)(?![\w:])"
        names = re.findall(entry, header[1], re.MULTILINE | re.ASCII) if header else []
        return ", ".join(name.strip()[:80] for name in names) or None

    def _shards(self, name: str) -> list[str]:
        stem, *variant, suffix = name.split(".")
        index = ".".join([stem, suffix, "index", *variant, "json"])
        if not self.has(index) or self.has(name):
            return []
        places = self.settings(index).get("weight_map")
        files = list(map(str, places.values())) if isinstance(places, dict) else []
        if not files or not all(re.fullmatch(r"\w[\w.-]*", file) for file in files):
            raise ModelError(f"{index} in {self} must name files beside it; save the model again")
        return sorted(set(files))

    def _read(self, file: str) -> Tensors:
        path = self.path / file
        if not path.is_file():
            raise ModelError(f"{self} lacks its weights {file}; copy the whole folder")
        if ends_of(path, 64).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is only a Git LFS pointer; run `git lfs pull` in {self}")
        stored = read_tensors(path)
        if not isinstance(stored, dict) or not all(isinstance(v, Tensor) for v in stored.values()):
            raise ModelError(f"{path} is no plain state dict; save the model with save_pretrained")
        return stored
