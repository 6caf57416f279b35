"""A PyTorch module as the original."""

import copy
from pathlib import Path

import torch
from onnx import ModelProto
from torch import nn

from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.images import Floats, Pixels
from fcnkit.core.spec import ModelSpec
from fcnkit.export.sources.base import Source
from fcnkit.export.sources.gradient_probes import make_probes
from fcnkit.export.sources.tracing import plain_graph
from fcnkit.importers.options import Statement
from fcnkit.models import Checkpoint
from fcnkit.models.reference import numpy_scores
from fcnkit.models.scorer import Scorer
from fcnkit.models.user_code import built_and_filled
from fcnkit.models.weights import weights_hash
from fcnkit.runtime.probes import Probes


class ModuleSource(Source):
    def __init__(self, module: nn.Module, spec: ModelSpec, notes: list[str] | None = None) -> None:
        """`module` is in eval mode, on the CPU, and gives full-size scores."""
        self._module, self.spec, self.notes = module, spec, notes or []

    @classmethod
    def from_module(cls, module: object, spec: ModelSpec) -> "ModuleSource":
        """The caller's module is left as it is."""
        if not isinstance(module, nn.Module):
            raise InputError(
                f"the source is a {type(module).__name__}; give a path or an nn.Module"
            )
        while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        try:
            own = copy.deepcopy(getattr(module, "_orig_mod", module))
        except (TypeError, RuntimeError) as error:
            raise ModelError(
                f"the module cannot be copied ({error}); export a fresh one"
            ) from error
        scorer = Scorer(own.cpu().float().eval())
        if scorer.form.class_count != len(spec.classes):
            raise ModelError(
                f"the module gives {scorer.form.class_count} classes, and the spec names "
                f"{len(spec.classes)}; name them all, the background included"
            )
        return cls(scorer, spec, scorer.form.notes)

    @classmethod
    def from_file(cls, path: Path, statement: Statement) -> "ModuleSource":
        if not statement.builder:
            checkpoint = Checkpoint.load(path, statement)
            return cls(checkpoint.model, checkpoint.spec, list(checkpoint.notes))
        if statement.arch:
            raise InputError("--from builds the network, so there is none for --arch to choose")
        statement.normalisation()  # if it is missing, say so before the user's code runs
        legend = statement.legend
        with torch.random.fork_rng(devices=[]):
            module = built_and_filled(statement.builder, path, legend.count if legend else None)
        scorer = Scorer(module.cpu().float().eval())
        spec, notes = statement.spec(scorer.form.class_count)
        return cls(scorer, spec, [*notes, *scorer.form.notes])

    def scores(self, images: Pixels) -> Floats:
        return numpy_scores(self._module, self.spec, images)

    def weights_hash(self) -> str:
        return weights_hash(
            self._module.module if isinstance(self._module, Scorer) else self._module
        )

    def plain_graph(self) -> ModelProto:
        return plain_graph(self._module, len(self.spec.classes))

    def probes(self) -> Probes:
        return make_probes(self._module, self.spec)
