"""The `cpu` engine: ONNX Runtime's CPU provider."""

from typing import Any

import numpy as np

from fcnkit.runtime.engines.base import (
    Engine,
    FinishedRun,
    Run,
    check_finite,
    own_rgb,
)
from fcnkit.runtime.engines.cpu_head import BilinearHead
from fcnkit.runtime.graph.edit import IMAGE, assemble
from fcnkit.runtime.images import Floats, Pixels, pad
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.ort import onnxruntime, open_session, translated_errors


class CpuEngine(Engine):
    name = "cpu"

    def __init__(self, model: ModelFile, *, as_written: bool = False) -> None:
        """`as_written` runs the file's own head, as a C++ program would."""
        self.spec = model.spec
        self.description = f"ONNX Runtime {onnxruntime().__version__} on the CPU"
        graph, head = model.onnx, None if as_written else model.head
        self._head = BilinearHead(head.stride) if head and head.kernel is None else None
        if head and self._head:
            graph = assemble(graph, graph.graph.node, outputs=[head.scores_info()])
        self._session = open_session(graph.SerializeToString(), model.name)

    def close(self) -> None:
        super().close()
        self._session = None

    def _start(self, images: Pixels, bgr: bool, overlap: bool) -> Run:
        rgb = own_rgb(images, bgr)
        masks = self._run(pad(rgb))
        if self._head:
            check_finite(masks)
            masks = self._head(masks.astype(np.float32, copy=False))
        return FinishedRun(np.ascontiguousarray(masks[:, : rgb.shape[1], : rgb.shape[2]]), rgb)

    def _logits(self, normalised: Floats) -> Floats:
        return self._run(normalised)

    def _run(self, tensor: Pixels | Floats) -> Any:
        session = self._session
        self._check_open()
        with translated_errors(f"run an input of shape {tensor.shape}"):
            return session.run(None, {IMAGE: tensor})[0]
