"""Turning a source into each form of model file. Nothing here checks the result."""

import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto

from fcnkit.core.images.arrays import Floats, Pixels, pad
from fcnkit.core.sizes import Size
from fcnkit.core.voc import Colour
from fcnkit.export.int8.calibration import Histogram, observe, read_tiles
from fcnkit.export.int8.linear import linear_layers, quantise_linear
from fcnkit.export.int8.quantise import Int8Plan
from fcnkit.export.passes.byte_input import take_bytes
from fcnkit.export.passes.constant_shapes import fix_shapes
from fcnkit.export.passes.fixed_scales import fix_scales
from fcnkit.export.passes.mask_output import give_mask
from fcnkit.export.probes.random_search import search_probes
from fcnkit.export.receptive_field import measure_margin
from fcnkit.importers.source import Source
from fcnkit.measure.verification import answer_from
from fcnkit.runtime.fp16.ranges import measure_peaks, ranges_record
from fcnkit.runtime.graph.edit import IMAGE
from fcnkit.runtime.model_file import PROBES_KEY, RANGES_KEY, ModelFile
from fcnkit.runtime.ort import open_session, session_options
from fcnkit.runtime.probes import Probes

PROBE_SIZE = Size(96, 128)
SENSITIVITY_IMAGES = 3  # each is run once for every layer
SENSITIVITY_SIDE = 256


class Converter:
    """Does the slow steps once."""

    def __init__(self, source: Source, name: str = "model.onnx", extra: str | None = None) -> None:
        spec, self.source, self._name = source.spec, source, name
        fixed = Size(*spec.fixed_size) if spec.fixed_size else None
        self._plain = fix_scales(source.plain_graph(), fixed)
        if not (fixed or spec.fixed_batch):
            self._plain = fix_shapes(self._plain)
        self._probes = _make_probes(source, fixed or PROBE_SIZE)
        margin = spec.margin  # with a tile of its own, the network has chosen both
        if not spec.tile:
            margin = None if fixed else measure_margin(self._plain, spec, self._probes)
        self._spec = replace(
            spec, head_input=None, weights_sha256=source.weights_hash(), margin=margin, extra=extra
        )
        self._observed: dict[tuple[object, ...], dict[str, Histogram]] = {}
        self.notes: list[str] = []  # passes that declined, with their reasons

    def in_float(self, *, raw: bool = False) -> ModelFile:
        graph = self._plain if raw else take_bytes(self._plain, self._spec)
        model = self._file(graph, self._probes, raw=raw, precision="fp32", target=None)
        model.records[RANGES_KEY] = ranges_record(model.onnx, measure_peaks(model))
        return model

    def in_int8(
        self, images: Sequence[Path], target: str, keep_float: Collection[str] = ()
    ) -> ModelFile:
        graph = self._quantised(images, target, keep_float)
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
        """First, the layer that changes the scores most when it alone is quantised."""
        side = None if self._spec.fixed_size else SENSITIVITY_SIDE
        some = read_tiles(images[:: -(-len(images) // SENSITIVITY_IMAGES)], self._spec)
        samples = [each[0, :side, :side] for each in itertools.islice(some, SENSITIVITY_IMAGES)]
        layers = self._linear_layers(target) or Int8Plan(self._plain, target).layers
        expected = _float_scores(take_bytes(self._plain, self._spec), samples, self._spec.padding)

        def squared_error(layer: str) -> float:
            found = _float_scores(
                self._quantised(images, target, layers.keys() - {layer}),
                samples,
                self._spec.padding,
            )
            return sum(np.square(a - b).mean() for a, b in zip(found, expected, strict=True))

        return sorted(layers, key=squared_error, reverse=True)

    def _quantised(
        self, images: Sequence[Path], target: str, keep_float: Collection[str]
    ) -> ModelProto:
        graph, key = take_bytes(self._plain, self._spec), (target, *images)
        if self._linear_layers(target):
            return quantise_linear(graph, self._linear_layers(target).keys() - keep_float)
        if key not in self._observed:
            batches = (pad(each, self._spec.padding) for each in read_tiles(images, self._spec))
            self._observed[key] = observe(graph, Int8Plan(graph, target).tensors, batches)
        return Int8Plan(graph, target, keep_float).apply(self._observed[key])

    def _linear_layers(self, target: str) -> dict[str, NodeProto]:
        return linear_layers(self._plain) if target == "cpu" else {}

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


def _float_scores(graph: ModelProto, images: Sequence[Pixels], padding: Colour) -> list[Floats]:
    """Each image's CxHxW scores; an INT8 graph is rounded as written, but computed in float."""
    session = open_session(graph.SerializeToString(), "the model", session_options(integers=False))
    return [
        session.run(None, {IMAGE: pad(image[None], padding)})[0][
            0, :, : image.shape[0], : image.shape[1]
        ]
        for image in images
    ]


def _answered_by(graph: ModelProto, probes: Probes, padding: Colour) -> Probes:
    """The probes with an INT8 graph's own answers.

    They lie outside the calibrated ranges, so the original's answers no longer hold for them. Right
    engines differ too, as one value rounded the other way changes the rounding of all after it.
    Nudging a few pixels has the same effect, so it shows which leads are small enough to be ties.
    """
    nudged = probes.images ^ (np.random.default_rng(0).random(probes.images.shape) < 1 / 16)
    scores, others = np.split(np.stack(_float_scores(graph, [*probes.images, *nudged], padding)), 2)
    answer, axes = answer_from(scores), (1, 2, 3)
    noise = np.abs(scores - others).max(axis=axes) / np.maximum(
        np.abs(scores).max(axis=axes), 1e-30
    )
    leads = answer.leads * (answer.leads > 2 * noise.max())  # two scores can each move that far
    return replace(probes, answer=replace(answer, leads=leads))
