"""The cache of compiled models. OpenVINO's own has no bound, and does not check what it reads."""

import hashlib
import logging
import re
from contextlib import suppress
from pathlib import Path

from fcnkit.core.errors import SetupError
from fcnkit.runtime.engines.cache import Cache
from fcnkit.runtime.engines.cpu.openvino import library
from fcnkit.runtime.engines.cpu.openvino.library import Compiled, Settings
from fcnkit.runtime.graph.weights import SplitGraph

CACHE = Cache("openvino", max_entries=32, max_bytes=1 << 30)

log = logging.getLogger("fcnkit")


def cached_model(graph: SplitGraph, settings: Settings, name: str) -> Compiled:
    machine = [library.openvino().__version__, library.processor(), _instruction_sets()]
    key = [_graph_hash(graph), settings.config(), settings.shape, machine]
    if exported := CACHE.read(key):
        with suppress(SetupError):
            return Compiled(graph, settings, name, exported)
    compiled = Compiled(graph, settings, name)
    try:
        CACHE.write(key, compiled.export())
    except SetupError as error:
        log.warning("not cached, so it will be compiled again: %s", error)
    return compiled


def _graph_hash(graph: SplitGraph) -> str:
    digest = hashlib.sha256(graph.onnx.SerializeToString())
    for weight in graph.weights.values():
        digest.update(weight.data)
    return digest.hexdigest()


def _instruction_sets() -> list[str]:
    """On Linux. Virtual machines give different processors one name."""
    with suppress(OSError):
        return re.findall(r"(?m)^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text())[:1]
    return []
