"""Probes for a PyTorch module.

Each starts grey and is changed, by gradient descent on the pixels, until each of its blocks is
another class.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from fcnkit.core.sizes import Size
from fcnkit.core.spec import ModelSpec
from fcnkit.export.probes.random_search import search_probes
from fcnkit.measure.verification import answer_from
from fcnkit.models.reference import numpy_scores, standardise
from fcnkit.runtime.probes import Probes

ROWS = 2  # of blocks, each of one class
COLUMNS = 3
MIN_PROBES = 2  # so that a batch is tried
MAX_PROBES = 8  # every load runs them
MAX_PIXELS = 2 * 512 * 512  # of all together, for a network of one large size
MIN_STEPS = 8
MAX_STEPS = 40
MAX_WORK = 2e11  # operations, after which a large network settles for two classes
ENOUGH = 0.25  # of a class's blocks must come out as that class
CLEAR_LEAD = 0.03  # of the largest score: a block that is nearly a tie changes class in fp16
MISSING_WEIGHT = 4.0  # in the loss, of a class that has not come out yet


def optimise_probes(module: nn.Module, spec: ModelSpec, size: Size) -> Probes:
    random = torch.Generator().manual_seed(0)
    blocks = ROWS * COLUMNS
    count = min(max(-(-len(spec.classes) // blocks), MIN_PROBES), MAX_PROBES)
    count = min(count, max(MAX_PIXELS // (size.height * size.width), 1))
    classes = torch.randperm(len(spec.classes), generator=random)
    layout = classes[torch.arange(count * blocks) % len(classes)].view(count, 1, ROWS, COLUMNS)
    targets = functional.interpolate(layout.float(), size)[:, 0].long()

    # Mostly coarse patterns: pixel-level noise makes answers that mere rounding overturns.
    shapes = [(count, 3, size.height // cell, size.width // cell) for cell in (16, 4, 2)]
    layers = [0.1 * torch.randn(shape, generator=random) for shape in shapes]
    optimiser = torch.optim.Adam([layer.requires_grad_() for layer in layers], lr=0.15)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        module(torch.zeros(1, 3, *size))
    work = count * counter.get_total_flops()
    with torch.enable_grad():
        for step in range(MAX_STEPS):
            pattern = sum(functional.interpolate(each, size, mode="bilinear") for each in layers)
            pixels = 255 * torch.sigmoid(torch.as_tensor(pattern))
            scores = module(standardise(pixels, spec))
            top, best = scores.detach().topk(2, dim=1)
            is_clear = top[:, 0] - top[:, 1] > CLEAR_LEAD * scores.detach().abs().max()
            hits, wanted = (
                each.bincount(minlength=len(spec.classes))
                for each in (targets[(best[:, 0] == targets) & is_clear], targets.flatten())
            )
            found = (hits >= ENOUGH * wanted)[wanted > 0]
            is_costly = step * work >= MAX_WORK
            if (step >= MIN_STEPS and found.all()) or (is_costly and found.sum() >= 2):
                break
            if not scores.requires_grad:  # the module's own code turns gradients off
                return search_probes(partial(numpy_scores, module, spec), size)
            weights = torch.where(hits < ENOUGH * wanted, MISSING_WEIGHT, 1.0)
            loss = functional.cross_entropy(scores, targets, weights)
            gradients = torch.autograd.grad(loss, layers)
            for layer, gradient in zip(layers, gradients, strict=True):
                layer.grad = gradient / (gradient.abs().mean() + 1e-30)  # even if they are tiny
            optimiser.step()

    images = pixels.detach().nan_to_num().round().byte().permute(0, 2, 3, 1).contiguous().numpy()
    return Probes(images, answer_from(numpy_scores(module, spec, images)))
