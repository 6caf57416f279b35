"""The `.onnx` file: a graph, with its spec and probes in the metadata."""

import json
import mmap
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper

from fcnkit.core.errors import ModelError
from fcnkit.core.files import PathLike, write_bytes
from fcnkit.core.spec import ModelSpec
from fcnkit.runtime.graph.camera import with_camera_ends, without_camera_ends
from fcnkit.runtime.graph.edit import IMAGE, LOGITS, MASK
from fcnkit.runtime.graph.head import Head, find_head
from fcnkit.runtime.probes import Probes

SPEC_KEY, PROBES_KEY, RANGES_KEY = "fcnkit", "fcnkit.probes", "fcnkit.ranges"
CAMERA_KEY = "fcnkit.camera"
MAX_MODEL_BYTES = 2**31 - 1  # protobuf's own limit


@dataclass(frozen=True)
class ModelFile:
    name: str  # for messages
    onnx: ModelProto  # without the resizing that a spec's `input_size` puts in the file
    spec: ModelSpec
    records: dict[str, str] = field(default_factory=dict)  # the other metadata, not yet parsed

    @classmethod
    def load(cls, path: PathLike) -> "ModelFile":
        model = parse_model(path)
        records = {entry.key: entry.value for entry in model.metadata_props}
        if SPEC_KEY not in records:
            raise ModelError(
                f"{path} has no fcnkit spec, so its classes and preprocessing are unknown; "
                f"`fcnkit export {path} -o ours.onnx` makes a file that has one"
            )
        spec = ModelSpec.from_dict(parse_json(records.pop(SPEC_KEY), path), path)
        _check_graph(model, spec, path)
        if spec.input_size or CAMERA_KEY in records:
            seams = parse_json(records.pop(CAMERA_KEY, "null"), path)
            try:
                model = without_camera_ends(model, spec, seams)
            except (AttributeError, TypeError, ValueError) as error:
                raise ModelError(f"{path} has been changed ({error}); export it again") from error
        return cls(str(path), model, spec, records)

    def save(self, path: PathLike, maker: str = "export") -> None:
        spec, graph = self.spec, self.onnx
        records = {SPEC_KEY: json.dumps(spec.to_dict()), **self.records}
        kind = f"{maker} {(spec.precision, spec.target, spec.raw, spec.extra)}"
        if spec.input_size:
            graph, seams = with_camera_ends(graph, spec, self.head)
            records[CAMERA_KEY], kind = json.dumps(seams._asdict()), f"{kind} {spec.input_size}"
        helper.set_model_props(graph, records)
        write_bytes(path, graph.SerializeToString(), kind)

    @cached_property
    def head(self) -> Head | None:
        try:
            return find_head(self.onnx, self.spec)
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"{self.name} has damaged weights ({error}); export it again"
            ) from error

    @cached_property
    def probes(self) -> Probes:
        if PROBES_KEY not in self.records:
            raise ModelError(f"{self.name} has lost its probes; export it again")
        return Probes.from_dict(parse_json(self.records[PROBES_KEY], self.name), self.name)


def parse_model(path: PathLike) -> ModelProto:
    content = read_model_bytes(Path(path))
    if bytes(content[:4]).startswith((b"PK\x03\x04", b"\x80\x02")):
        raise ModelError(
            f"{path} is a PyTorch checkpoint or another archive, not an ONNX model; "
            f"`fcnkit export {path}` makes one from a checkpoint"
        )
    try:
        model = ModelProto.FromString(content)
    except DecodeError:
        model = ModelProto()
    if not model.graph.node:
        raise ModelError(f"{path} is cut short or is not an ONNX model; copy or export it again")
    return model


def has_spec(model: ModelProto) -> bool:
    return any(entry.key == SPEC_KEY for entry in model.metadata_props)


def read_model_bytes(path: Path) -> memoryview:
    """Mapped: a copy of the default network's file would add 50 ms to a cold start."""
    try:
        if (length := path.stat().st_size) > MAX_MODEL_BYTES:
            raise ModelError(f"{path} is over 2 GB, which no model file is; check the path")
        with open(path, "rb") as file:
            return memoryview(
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if length else b""
            )
    except OSError as error:
        raise ModelError(
            f"cannot read the model {path}: {error.strerror}; check the path"
        ) from error


def parse_json(text: str | bytes, source: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source} has damaged metadata ({error}); make it again") from error


def _check_graph(model: ModelProto, spec: ModelSpec, path: PathLike) -> None:
    def ends(values: Any) -> list[tuple[str, int]]:
        return [(value.name, value.type.tensor_type.elem_type) for value in values]

    element, output = (TensorProto.FLOAT, LOGITS) if spec.raw else (TensorProto.UINT8, MASK)
    extra = [(spec.extra, TensorProto.FLOAT)] if spec.extra else []
    if ends([*model.graph.input, *model.graph.output]) != [
        (IMAGE, element),
        (output, element),
        *extra,
    ]:
        raise ModelError(
            f"{path} does not take `{IMAGE}` and give `{output}` as its spec says; export it again"
        )
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in model.graph.initializer):
        raise ModelError(f"{path} keeps weights in other files; use the one file that export wrote")
