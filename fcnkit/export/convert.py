"""Turning a source into each form of model file. Nothing here checks the result."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from fcnkit.core.images.arrays import Pixels, pad
from fcnkit.core.sizes import Size
from fcnkit.core.voc import Colour
from fcnkit.export.int8.calibration import Channels, observe, read_tiles
from fcnkit.export.int8.equalise import equalise
from fcnkit.export.int8.quantise import Int8Plan
from fcnkit.export.int8.sensitivity import rank_layers
from fcnkit.export.passes.byte_input import take_bytes
from fcnkit.export.passes.constant_shapes import fix_shapes
from fcnkit.export.passes.fixed_scales import fix_scales
from fcnkit.export.passes.fusable_forms import to_fusable_forms
from fcnkit.export.passes.mask_output import give_mask
from fcnkit.export.probes.random_search import search_probes
from fcnkit.export.receptive_field import measure_margin
from fcnkit.importers.source import Source
from fcnkit.measure.verification import answer_from
from fcnkit.runtime.fp16.ranges import measure_peaks, ranges_record
from fcnkit.runtime.graph.edit import IMAGE
from fcnkit.runtime.graph.weights import split_weights
from fcnkit.runtime.model_file import PROBES_KEY, RANGES_KEY, ModelFile
from fcnkit.runtime.ort import open_split, session_options
from fcnkit.runtime.probes import Probes

PROBE_SIZE = Size(96, 128)
SENSITIVITY_IMAGES = 2  # each is run once for every rounded tensor
SENSITIVITY_SIDE = 192


class Converter:
    """Does the slow steps once."""

    def __init__(self, source: Source, name: str = "model.onnx", extra: str | None = None) -> None:
        spec, self.source, self._name = source.spec, source, name
        fixed = Size(*spec.fixed_size) if spec.fixed_size else None
        self._plain = fix_scales(source.plain_graph(), fixed)
        if not (fixed or spec.fixed_batch):
            self._plain = fix_shapes(self._plain)
        self._plain = to_fusable_forms(self._plain)
        self._probes = _make_probes(source, fixed or PROBE_SIZE)
        margin = spec.margin  # with a tile of its own, the network has chosen both
        if not spec.tile:
            margin = None if fixed else measure_margin(self._plain, spec, self._probes)
        self._spec = replace(
            spec, head_input=None, weights_sha256=source.weights_hash(), margin=margin, extra=extra
        )
        self._calibrations: dict[tuple[object, ...], tuple[ModelProto, dict[str, Channels]]] = {}
        self.notes: list[str] = []  # passes that declined, with their reasons

    def in_float(self, *, raw: bool = False) -> ModelFile:
        graph = self._plain if raw else take_bytes(self._plain, self._spec)
        model = self._file(graph, self._probes, raw=raw, precision="fp32", target=None)
        model.records[RANGES_KEY] = ranges_record(model.onnx, measure_peaks(model))
        return model

    def in_int8(
        self, images: Sequence[Path], target: str, keep_float: Collection[str] = ()
    ) -> ModelFile:
        graph, observed = self._calibrated(images, target)
        graph = Int8Plan(graph, target, keep_float).apply(observed)
        probes = _answered_by(graph, self._probes, self._spec.padding)
        return self._file(graph, probes, raw=False, precision="int8", target=target)

    def int8_forms(self, images: Sequence[Path], target: str) -> Iterator[tuple[int, ModelFile]]:
        """With none of its layers left in float, then the most sensitive 1, 2, 4, up to most."""
        yield 0, self.in_int8(images, target)
        layers = self.by_sensitivity(images, target)
        doublings = [1 << power for power in range((len(layers) // 2).bit_length())]
        for count in sorted({*doublings, len(layers) * 3 // 4, len(layers) * 7 // 8} - {0}):
            yield count, self.in_int8(images, target, layers[:count])

    def by_sensitivity(self, images: Sequence[Path], target: str) -> list[str]:
        """First, the layer whose rounding changes the scores most."""
        some = images[:: -(-len(images) // SENSITIVITY_IMAGES)]
        samples = [next(read_tiles([path], self._spec)) for path in some]
        if not self._spec.fixed_size:
            samples = [_centre(each, SENSITIVITY_SIDE) for each in samples]
        graph, observed = self._calibrated(images, target)
        batches = [pad(each, self._spec.padding) for each in samples]
        return rank_layers(Int8Plan(graph, target), observed, batches)

    def _calibrated(
        self, images: Sequence[Path], target: str
    ) -> tuple[ModelProto, dict[str, Channels]]:
        """The equalised float graph, and what its tensors hold."""
        if (key := (target, *images)) not in self._calibrations:
            graph = take_bytes(self._plain, self._spec)
            batches = (pad(each, self._spec.padding) for each in read_tiles(images, self._spec))
            observed = observe(graph, Int8Plan(graph, target).tensors, batches)
            self._calibrations[key] = equalise(graph, observed)
        return self._calibrations[key]

    def _file(self, graph: ModelProto, probes: Probes, **form: Any) -> ModelFile:
        spec = replace(self._spec, **form)
        if not spec.raw:
            graph, head_input, declined = give_mask(graph, spec.extra)
            spec = replace(spec, head_input=head_input)
            self.notes = [f"the upsampling runs as written: {declined}"] if declined else []
        return ModelFile(self._name, graph, spec, {PROBES_KEY: json.dumps(probes.to_dict())})


def _make_probes(source: Source, size: Size) -> Probes:
    if source.probes:
        return source.probes
    if source.module is None:
        return search_probes(source.scores, size)
    from fcnkit.export.probes.gradient_descent import optimise_probes

    return optimise_probes(source.module, source.spec, size)


def _centre(images: Pixels, side: int) -> Pixels:
    top, left = (max(length - side, 0) // 2 for length in images.shape[1:3])
    return images[:, top : top + side, left : left + side]


def _answered_by(graph: ModelProto, probes: Probes, padding: Colour) -> Probes:
    """The probes with an INT8 graph's own answers.

    They lie outside the calibrated ranges, so the original's answers no longer hold for them. Right
    engines differ too, as one value rounded the other way changes the rounding of all after it.
    Nudging a few pixels has the same effect, so it shows which leads are ties, and how many flip.
    """
    nudged = probes.images ^ (np.random.default_rng(0).random(probes.images.shape) < 1 / 16)
    session = open_split(split_weights(graph), "the model", session_options(integers=False))
    found = [
        session.run(None, {IMAGE: pad(image[None], padding)})[0][0]
        for image in (*probes.images, *nudged)
    ]
    scores, others = np.split(np.stack(found)[:, :, : probes.size.height, : probes.size.width], 2)
    answer, axes = answer_from(scores), (1, 2, 3)
    noise = np.abs(scores - others).max(axis=axes) / np.maximum(
        np.abs(scores).max(axis=axes), 1e-30
    )
    leads = answer.leads * (answer.leads > 2 * noise.max())  # two scores can each move that far
    unstable = float((answer_from(others).masks != answer.masks).mean())
    return replace(probes, answer=replace(answer, leads=leads, unstable=unstable))
