"""Turning a module into each form of model file. Nothing here checks the result."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import ModelProto
from torch import nn

from fcnkit.export.calibration import Observed, observe, pieces
from fcnkit.export.passes.byte_input import take_bytes
from fcnkit.export.passes.int8 import Int8Plan
from fcnkit.export.passes.mask_output import give_mask
from fcnkit.export.plain import plain_graph
from fcnkit.export.probes import SIZE, make_probes
from fcnkit.measure.parity import answer_from
from fcnkit.models.weights import weights_hash
from fcnkit.runtime.errors import ModelError
from fcnkit.runtime.graph.edit import IMAGE
from fcnkit.runtime.graph.ranges import measure_peaks, ranges_record
from fcnkit.runtime.model_file import PROBES_KEY, RANGES_KEY, ModelFile
from fcnkit.runtime.ort import open_session, session_options
from fcnkit.runtime.probes import Probes
from fcnkit.runtime.spec import ModelSpec


class Converter:
    """Does the slow steps once, for an eval-mode module on the CPU."""

    def __init__(self, module: nn.Module, spec: ModelSpec, name: str = "model.onnx") -> None:
        _check_scores_shape(module, spec)
        self._name = name
        self._spec = replace(spec, head_input=None, weights_sha256=weights_hash(module))
        self._plain = plain_graph(module, len(spec.classes))
        self._probes = make_probes(module, spec)
        self._observed: dict[tuple[object, ...], dict[str, Observed]] = {}
        self.notes: list[str] = []  # passes that declined, with their reasons

    def in_float(self, *, raw: bool = False) -> ModelFile:
        graph = self._plain if raw else take_bytes(self._plain, self._spec)
        model = self._file(graph, self._probes, raw=raw, precision="fp32", target=None)
        model.records[RANGES_KEY] = ranges_record(model.onnx, measure_peaks(model))
        return model

    def int8_layers(self) -> list[str]:
        return list(Int8Plan(self._plain, "cpu").layers)

    def in_int8(
        self, images: Sequence[Path], target: str, keep_float: Collection[str] = ()
    ) -> ModelFile:
        graph, key = take_bytes(self._plain, self._spec), (target, *images)
        if key not in self._observed:
            batches = pieces(images, self._spec)
            self._observed[key] = observe(graph, Int8Plan(graph, target).tensors, batches)
        graph = Int8Plan(graph, target, keep_float).apply(self._observed[key])

        probes = _answered_by(graph, self._probes, self._name)
        return self._file(graph, probes, raw=False, precision="int8", target=target)

    def _file(self, graph: ModelProto, probes: Probes, **form: Any) -> ModelFile:
        spec = replace(self._spec, **form)
        if not spec.raw:
            graph, head_input, declined = give_mask(graph)
            spec = replace(spec, head_input=head_input)
            self.notes = [f"the upsampling runs as written: {declined}"] if declined else []
        return ModelFile(self._name, graph, spec, {PROBES_KEY: json.dumps(probes.to_dict())})


def _answered_by(graph: ModelProto, probes: Probes, name: str) -> Probes:
    """The probes with an INT8 graph's own answers, computed in float.

    They lie outside the calibrated ranges, so PyTorch's answers no longer hold for them. Right
    engines differ too, as one value rounded the other way changes the rounding of all after it.
    Nudging a few pixels has the same effect, so it shows which leads are small enough to be ties.
    """
    session = open_session(graph.SerializeToString(), name, session_options(integers=False))
    nudged = probes.images ^ (np.random.default_rng(0).random(probes.images.shape) < 1 / 16)
    scores, others = (session.run(None, {IMAGE: each})[0] for each in (probes.images, nudged))
    answer, axes = answer_from(scores), (1, 2, 3)
    noise = np.abs(scores - others).max(axis=axes) / np.maximum(
        np.abs(scores).max(axis=axes), 1e-30
    )
    leads = answer.leads * (answer.leads > 2 * noise.max())  # two scores can each move that far
    return replace(probes, answer=replace(answer, leads=leads))


def _check_scores_shape(module: nn.Module, spec: ModelSpec) -> None:
    expected = (1, len(spec.classes), *SIZE)
    with torch.no_grad():
        scores = module(torch.zeros(1, 3, *SIZE))
    found = tuple(scores.shape) if isinstance(scores, torch.Tensor) else type(scores).__name__
    if found != expected:
        raise ModelError(
            f"the module gives {found} for one image of {SIZE}; with {len(spec.classes)} classes "
            f"it must give one tensor of {expected}: wrap it, or correct the spec's classes"
        )
