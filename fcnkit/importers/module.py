"""A PyTorch module as the source."""

import copy
from pathlib import Path

import torch
from onnx import ModelProto
from torch import nn

from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.images import Floats, Pixels
from fcnkit.core.spec import ModelSpec
from fcnkit.importers.builder import build_module
from fcnkit.importers.checkpoints import open_checkpoint
from fcnkit.importers.module_output import AdaptedModule
from fcnkit.importers.options import ImportOptions
from fcnkit.importers.outputs import OutputForm
from fcnkit.importers.source import Source
from fcnkit.importers.tracing import trace
from fcnkit.models.reference import numpy_scores
from fcnkit.models.weights import weights_hash


class ModuleSource(Source):
    module: nn.Module

    def __init__(self, module: nn.Module, spec: ModelSpec, notes: list[str] | None = None) -> None:
        """`module` is in eval mode, on the CPU, and gives full-size scores."""
        self.module, self.spec, self.notes = module, spec, notes or []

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
        adapted = AdaptedModule(own)
        form = adapted.main.form
        if form.class_count != len(spec.classes):
            raise ModelError(
                f"the module gives {form.class_count} classes, and the spec names "
                f"{len(spec.classes)}; name them all, the background included"
            )
        return cls(adapted, spec, form.notes)

    @classmethod
    def from_file(cls, path: Path, options: ImportOptions) -> "ModuleSource":
        if not options.builder:
            checkpoint = open_checkpoint(path, options)
            return cls(checkpoint.model, checkpoint.spec, list(checkpoint.notes))
        if options.arch:
            raise InputError("--from builds the network, so there is none for --arch to choose")
        options.normalisation()  # if it is missing, say so before the user's code runs
        with torch.random.fork_rng(devices=[]):
            module = build_module(options.builder, path, options.class_count)
        adapted = AdaptedModule(module)
        spec, notes = options.spec(adapted.main.form.class_count)
        return cls(adapted, spec, notes + adapted.main.form.notes)

    def scores(self, images: Pixels) -> Floats:
        return numpy_scores(self.module, self.spec, images)

    def weights_hash(self) -> str:
        module = self.module
        return weights_hash(module.main.module if isinstance(module, AdaptedModule) else module)

    def plain_graph(self) -> ModelProto:
        if isinstance(self.module, AdaptedModule):
            return trace(self.module.main, self.module.main.form)
        return trace(self.module, OutputForm(channels=len(self.spec.classes)))
