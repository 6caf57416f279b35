"""A built engine: TensorRT's own bytes, and a JSON record of what they are and where they fit."""

import hashlib
import json
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fcnkit.core.checksums import is_unchanged
from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.files import SCRATCH, atomic_write, log_kept, set_aside, write_bytes
from fcnkit.core.spec import ModelSpec, check_format
from fcnkit.runtime.engines.tensorrt.profile import Profile
from fcnkit.runtime.graph.head import STRIDES
from fcnkit.runtime.model_file import parse_json, read_model_bytes
from fcnkit.runtime.probes import Probes

ENGINE_FORMAT = 2  # also covers the inputs, outputs and profiles that `build` gives an engine
ANY_RTX_GPU = "any RTX GPU"  # TensorRT-RTX builds for all of them when it sees none


@dataclass(frozen=True)
class Fingerprint:
    model_sha256: str
    profile: Profile
    precision: str
    tensorrt: str
    gpu: str
    system: str

    @property
    def machine(self) -> str:
        return f"{self.tensorrt}, {self.gpu}, {self.system}"

    def runs_on(self, here: "Fingerprint") -> bool:
        same_software = (self.tensorrt, self.system) == (here.tensorrt, here.system)
        return same_software and self.gpu in (here.gpu, ANY_RTX_GPU)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "profile": self.profile.to_dict()}


@dataclass(frozen=True)
class BuiltEngine:
    plan: bytes
    fingerprint: Fingerprint
    spec: ModelSpec
    probes: Probes
    model_name: str  # the ONNX file's name, without its folder
    head_stride: int | None  # if it ends at the coarse scores, for the fused head

    def facts(self) -> dict[str, Any]:
        return {
            "kind": "engine",
            "model": self.model_name,
            "head_stride": self.head_stride,
            "fingerprint": self.fingerprint.to_dict(),
        }

    def record(self) -> bytes:
        stored = {
            "format": ENGINE_FORMAT,
            "engine_sha256": hashlib.sha256(self.plan).hexdigest(),
            "model": self.model_name,
            "head_stride": self.head_stride,
            "fingerprint": self.fingerprint.to_dict(),
            "spec": self.spec.to_dict(),
            "probes": self.probes.to_dict(),
        }
        return json.dumps(stored, indent=1).encode()

    @classmethod
    def from_record(cls, plan: bytes, record: bytes, source: Path) -> "BuiltEngine":
        stored = parse_json(record, source)
        check_format(stored, ENGINE_FORMAT, source)
        if stored.get("engine_sha256") != hashlib.sha256(plan).hexdigest():
            raise ModelError(
                f"{source} is cut short, or is not the engine that its .json describes; "
                "copy both files again, or run `fcnkit build`"
            )
        try:
            marks = stored["fingerprint"]
            fingerprint = Fingerprint(**{**marks, "profile": Profile.of(**marks["profile"])})
        except (KeyError, TypeError, InputError) as error:
            raise ModelError(f"{source} has a damaged record ({error}); build it again") from error
        spec = ModelSpec.from_dict(stored.get("spec"), source)
        probes = Probes.from_dict(stored.get("probes"), source)
        stride = stored.get("head_stride")  # format 1 has none
        if stride is not None and (not isinstance(stride, int) or stride not in STRIDES):
            raise ModelError(f"{source} has a damaged record (head_stride); build it again")
        return cls(plan, fingerprint, spec, probes, str(stored.get("model")), stride)

    @classmethod
    def load(cls, path: Path) -> "BuiltEngine":
        plan = bytes(read_model_bytes(path))
        if not record_path(path).is_file():
            raise ModelError(
                f"{path} has no {record_path(path).name} beside it, which holds its classes and "
                "fingerprint; copy that too, or make both with `fcnkit build X.onnx --engine trt`"
            )
        return cls.from_record(plan, bytes(read_model_bytes(record_path(path))), path)

    def save(self, path: Path) -> None:
        kind = f"engine {self.fingerprint.precision} for {self.fingerprint.machine}"
        with atomic_write(path, SCRATCH) as file:  # neither file is replaced until both are written
            file.write(self.plan)
            file.flush()
            if not _is_unchanged(path, kind):
                log_kept(set_aside(path, record_path(path)))
            write_bytes(record_path(path), self.record(), kind)

    def rebuild_command(self, path: Path) -> str:
        model = shlex.quote(str(path.parent / self.model_name))
        return (
            f"fcnkit build {model} --engine trt -o {shlex.quote(str(path))} "
            f"--precision {self.fingerprint.precision} {self.fingerprint.profile}"
        )


def _is_unchanged(engine: Path, kind: str) -> bool:
    """TensorRT's bytes have no place for a checksum, but their record holds their hash."""
    with suppress(ModelError):
        return is_unchanged(record_path(engine), kind) and bool(BuiltEngine.load(engine))
    return False


def record_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")
