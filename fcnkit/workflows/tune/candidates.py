"""A network's files, and the engines and precisions that can run each on this machine."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fcnkit.core.errors import CheckFailedError, InputError, SetupError
from fcnkit.core.spec import ModelSpec
from fcnkit.export.convert import Converter
from fcnkit.export.int8.calibration import CalibrationImages
from fcnkit.export.pipeline import check
from fcnkit.importers.options import ImportOptions
from fcnkit.importers.source import Source, open_source
from fcnkit.models import Checkpoint
from fcnkit.runtime.engines.base import Engine
from fcnkit.runtime.engines.choose import engine_named, usable_engines
from fcnkit.runtime.model_file import ModelFile, has_spec, parse_model
from fcnkit.workflows.tune.trials import Settings

INT8_STEPS = 4  # with none, 1, 2 and 4 layers in float

log = logging.getLogger("fcnkit")


@dataclass(frozen=True)
class Form:
    """One way to run a network, at any size."""

    candidate: "Candidate"
    settings: Settings
    model: ModelFile

    def at_side(self, side: int | None) -> ModelFile:
        """The file that stores all of these choices."""
        settings, spec = self.settings, self.model.spec
        spec = replace(
            spec, engine=settings.engine, run_precision=settings.run_precision,
            max_side=side or spec.max_side,
        )  # fmt: skip
        return replace(self.model, spec=spec)


class Candidate:
    """A network to try. A finished file with no source can only be run in other ways."""

    def __init__(
        self, name: str, source: Source | ModelFile, samples: CalibrationImages | None
    ) -> None:
        """With no `samples` to calibrate on, it has no INT8 form."""
        spec = replace(source.spec, engine=None, run_precision=None)  # of an earlier tuning
        self.name, self.spec, self._samples = name, spec, samples
        self.checkpoint: Checkpoint | None = None
        self._converter = None
        if isinstance(source, ModelFile):
            self.plain = replace(source, spec=spec)
        else:
            self.checkpoint, source.spec = source.checkpoint, spec
            self._converter = Converter(source, name, spec.extra)
            self.plain = self._converter.in_float()
            check(self.plain, source)

    def forms(self, engines: Sequence[type[Engine]]) -> Iterator[list[Form]]:
        """First the plain file and INT8; then INT8 with ever more of its layers in float.

        A file that fails the gate of `export` is left out, so a step may be empty.
        """
        forms = self._runs(self.plain, engines)
        takers: dict[str, list[type[Engine]]] = {}  # by the form of INT8 that is best for them
        for kind in engines:
            if kind.int8_targets:
                takers.setdefault(kind.int8_targets[0], []).append(kind)
        if not (self._converter and self._samples and takers):
            yield forms
            return
        files = [self._converter.int8_forms(self._samples.calibration, each) for each in takers]
        for step in itertools.islice(zip(*files, strict=False), INT8_STEPS):
            for (float_layers, model), kinds in zip(step, takers.values(), strict=True):
                try:
                    check(model, self._converter.source, self._samples.held_out)
                    forms += self._runs(model, kinds, float_layers)
                except CheckFailedError as error:
                    log.info("%s in int8 is left out: %s", self.name, error)
            yield forms
            forms = []

    def _runs(
        self, model: ModelFile, engines: Sequence[type[Engine]], float_layers: int = 0
    ) -> list[Form]:
        stored = model.spec.precision
        lower = {"fp32": ("fp16", "bf16"), "int8": ("bf16",)}.get(stored, ())
        return [
            Form(self, Settings(self.name, kind.name, stored, precision, float_layers), model)
            for kind in engines
            for precision in (None, *lower)
            if precision in (None, *kind.precisions_here()) and kind.takes(model.spec, precision)
        ]


def open_original(path: Path, stated: ImportOptions) -> Source | ModelFile:
    """A finished file of ours is a source too, if it is in fp32 and can be taken apart."""
    if path.suffix.lower() == ".onnx" and has_spec(parse_model(path)):
        model = ModelFile.load(path)
        if model.spec.input_size:
            raise InputError(
                f"{path} has its resizing inside, for one camera; tune what it was exported from, "
                "then give the result to `fcnkit export --input-size`"
            )
        if model.spec.precision != "fp32":
            log.info(
                "%s is %s already, so only its engine and size are tuned",
                path,
                model.spec.precision,
            )
            return model
    source = open_source(path, stated)
    for note in source.notes:
        log.info("%s", note)
    return source


def engines_for(spec: ModelSpec, name: str, device: int) -> list[type[Engine]]:
    """The one that is named or, for `auto`, all that can run such a model here."""
    if name != "auto":
        kind = engine_named(name)
        kind.check_takes(spec, None)
        kind.require(device)
        return [kind]
    if usable := [kind for kind in usable_engines(device) if kind.takes(spec, None)]:
        return usable
    raise SetupError("no engine can run this model here; `fcnkit doctor` says what is missing")
