"""Opening each kind of PyTorch source: weights, a `save_pretrained` folder, or a builder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.spec import IMAGENET
from fcnkit.importers.builder import build_loaded_module, build_module
from fcnkit.importers.known_checkpoints import check_arch, checkpoint_of, conventional_names
from fcnkit.importers.metadata import read_metadata
from fcnkit.importers.module import AdaptedModule, ModuleSource
from fcnkit.importers.options import ImportOptions
from fcnkit.importers.preprocessing import Preprocessing
from fcnkit.importers.pretrained import smp_model, transformers_model
from fcnkit.importers.pretrained.albumentations_file import read_albumentations
from fcnkit.importers.pretrained.folder import CONFIG, Folder
from fcnkit.importers.pretrained.image_processor import read_processor
from fcnkit.importers.torchvision_networks import torchvision_network
from fcnkit.importers.unwrap import state_dict_in
from fcnkit.models.checkpoint import is_ours
from fcnkit.models.tensor_file import read_tensors


def open_torch_source(path: Path, options: ImportOptions, is_pretrained: bool) -> ModuleSource:
    if options.arch and (options.builder or is_pretrained):
        raise InputError(
            "--arch chooses a network for bare weights, and this one is given; drop it"
        )
    with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random state
        if is_pretrained:
            return _from_folder(Folder(path), options)
        return (_from_builder if options.builder else _from_weights)(path, options)


def _from_weights(path: Path, options: ImportOptions) -> ModuleSource:
    if path.suffix.lower() == ".py":
        raise InputError(f"{path} is code, which runs only if you name it: --from {path}:FUNCTION")
    stored = read_tensors(path)
    if not is_ours(stored) and (found := torchvision_network(stored, path)):
        name, network = found
        check_arch(options.arch, [name], f"torchvision's {name}", path)
        foreign = _Foreign(network, options, Preprocessing(normalisation=IMAGENET))
        names = conventional_names(stored, path, foreign.class_count, IMAGENET, options)
        return foreign.with_spec(names, [f"network: torchvision's {name}"])
    checkpoint = checkpoint_of(stored, path, options)
    size, notes = Preprocessing().chosen_size(options)
    if size and not is_ours(stored):
        source = ModuleSource.from_module(
            checkpoint.model, replace(checkpoint.spec, fixed_size=size)
        )
        source.notes = [*checkpoint.notes, *notes]
        return source
    return ModuleSource(checkpoint.model, checkpoint.spec, list(checkpoint.notes), checkpoint)


def _from_builder(path: Path, options: ImportOptions) -> ModuleSource:
    assert options.builder
    options.normalisation()  # if it is missing, say so before the user's code runs
    if path.suffix.lower() == ".py":
        module = build_loaded_module(options.builder, options.class_count)
        return _Foreign(module, options, Preprocessing()).with_spec(None, [])
    stored = read_tensors(path)
    module = build_module(options.builder, state_dict_in(stored, path), path, options.class_count)
    source = _Foreign(module, options, Preprocessing())
    return source.with_spec(read_metadata(stored, path, source.class_count).classes, [])


def _from_folder(folder: Folder, options: ImportOptions) -> ModuleSource:
    """All that can be refused from the settings is, before the weights are downloaded."""
    config: dict[str, Any] = folder.settings(CONFIG) if folder.has(CONFIG) else {}
    is_transformers = isinstance(config.get("model_type"), str)
    library = transformers_model if is_transformers else smp_model
    notes = []
    if not options.builder:
        if not is_transformers and smp_model.CLASS_KEY not in config:
            raise _no_library(folder)
        config = library.check_config(config, folder)
        maker = "transformers'" if is_transformers else "segmentation_models.pytorch's"
        notes.append(f"network: {maker} {config.get('model_type') or config[smp_model.CLASS_KEY]}")
    saved = read_processor(folder, config["model_type"]) if is_transformers else Preprocessing()
    saved = saved if saved.file else read_albumentations(folder)
    saved.check(options, folder)
    options.normalisation(saved.normalisation)
    names = None
    if not options.classes or options.classes.strip().isdecimal():
        names = transformers_model.class_names(config, folder)
    if licence := folder.licence():
        notes.append(f"licence (from its model card): {licence}")
    if options.builder:
        count = options.class_count or (names and len(names)) or None
        module = build_module(options.builder, folder.tensors(), folder, count)
    else:
        module = library.build(config, folder)
    return _Foreign(module, options, saved).with_spec(names, notes)


def _no_library(folder: Folder) -> ModelError:
    fault = f"has no {CONFIG}"
    if folder.has(CONFIG):
        fault = f"has a {CONFIG} with no model_type or {smp_model.CLASS_KEY}"
    return ModelError(
        f"{folder} {fault}. A folder must be what save_pretrained wrote, in transformers or "
        "segmentation_models.pytorch; for any other model, name its file"
    )


class _Foreign:
    """Another program's module, tried at the size that it will run at."""

    def __init__(self, module: nn.Module, options: ImportOptions, saved: Preprocessing) -> None:
        self._options, self._saved = options, saved
        self._size, self._size_notes = saved.chosen_size(options)
        self._module = AdaptedModule(module, self._size)
        self.class_count = self._module.main.form.class_count

    def with_spec(self, names: tuple[str, ...] | None, notes: list[str]) -> ModuleSource:
        saved, count = self._saved, self.class_count
        if names and len(names) != count:
            raise ModelError(
                f"the configuration names {len(names)} classes, and the network gives {count}; "
                "name them with --classes"
            )
        spec, stated = self._options.spec(count, saved.normalisation, names, saved.file)
        resample = saved.resample if self._size else None
        spec = replace(spec, fixed_size=self._size, fixed_batch=bool(self._size), resample=resample)
        if saved.reduces_labels:
            spec = replace(spec, label_ids=range(1, count + 1), ignore_index=0)
            stated.append("labels (do_reduce_labels): in its masks 0 is void, and 1 is class 0")
        form = self._module.main.form
        return ModuleSource(self._module, spec, [*notes, *stated, *self._size_notes, *form.notes])
