"""Any module as fcnkit's passes want one: a single tensor of scores, of the input's size."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fcnkit.core.errors import CheckFailedError, ModelError
from fcnkit.core.sizes import Size
from fcnkit.measure.outputs import (
    LEAST_PROBABILITY,
    MAIN_OUTPUTS,
    OutputForm,
    is_resized,
    main_place,
)

_SIZES = (Size(96, 128), Size(192, 160))
_COMMON_SIZES = (Size(224, 224), Size(256, 256), Size(320, 480), Size(512, 512))
# Operations that may follow a sigmoid or softmax, as when several are averaged.
_KEEP_PROBABILITIES = (
    "Upsample", "View", "Squeeze", "Unsqueeze", "Slice", "Select", "Clone", "Permute", "Alias",
    "Clamp", "ToCopy", "Flip", "Add", "Div", "Mul", "Mean", "Stack", "Cat",
)  # fmt: skip


class Scorer(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        """`module` is in eval mode, on the CPU, and not the caller's own."""
        super().__init__()
        self.module = module
        outputs = [self._try(size) for size in _SIZES]
        self._key = _main_key(outputs[0])
        first, second = map(self._chosen, outputs)
        if first.shape[2:] == second.shape[2:]:
            raise CheckFailedError(
                one_size_only(f"it gives {Size(*first.shape[2:])} for any image")
            )
        self.form = OutputForm(
            channels=first.shape[1],
            are_probabilities=_ends_in_probabilities(first),
            is_resized=is_resized(
                [
                    (size, Size(*each.shape[2:]))
                    for size, each in zip(_SIZES, (first, second), strict=True)
                ]
            ),
            chosen=None if self._key is None else repr(self._key),
        )
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        scores, form = self._chosen(self.module(image)), self.form
        if form.channels == 1:
            scores = torch.cat(
                [1 - scores if form.are_probabilities else scores * 0, scores], dim=1
            )
        if form.is_resized:
            scores = functional.interpolate(scores, image.shape[2:], mode="bilinear")
        return scores.clamp(min=LEAST_PROBABILITY).log() if form.are_probabilities else scores

    def _chosen(self, output: Any) -> Tensor:
        scores = output if self._key is None else output[self._key]
        return scores[:, None] if scores.ndim == 3 else scores

    def _try(self, size: Size) -> Any:
        try:
            with torch.enable_grad():
                return self.module(torch.zeros(1, 3, *size, requires_grad=True).clone())
        except Exception as error:  # the user's code may raise anything
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            works = next((each for each in (*_SIZES, *_COMMON_SIZES) if self._runs_at(each)), None)
            if works:
                raise CheckFailedError(
                    one_size_only(f"it runs at {works} but not at {size} ({cause})")
                ) from error
            raise ModelError(
                f"the module fails on a float image of 1x3x{size} ({cause}); it must take three "
                "channels, and any height and width that are multiples of 32"
            ) from error

    @torch.no_grad()
    def _runs_at(self, size: Size) -> bool:
        try:
            self.module(torch.zeros(1, 3, *size))
        except Exception:
            return False
        return True


def one_size_only(evidence: str) -> str:
    return (
        f"the network works only at the size that it was made for: {evidence}. Take sizes from the "
        "input's shape, not from constants or a Linear layer; or export it yourself at that one "
        "size with torch.onnx.export, and give fcnkit the .onnx"
    )


def _main_key(output: Any) -> int | str | None:
    def is_map(value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim in (3, 4) and value.is_floating_point()

    if is_map(output):
        return None
    if isinstance(output, Mapping):
        keys = [key for key, value in output.items() if is_map(value)]
        if chosen := [key for key in MAIN_OUTPUTS if key in keys] or (
            keys if len(keys) == 1 else []
        ):
            return chosen[0]
        if keys:
            raise ModelError(
                f"the module gives {keys}, and any may be the scores; wrap it to return one"
            )
    elif isinstance(output, tuple | list) and any(map(is_map, output)):
        places = [place for place, value in enumerate(output) if is_map(value)]
        return places[main_place([output[place].shape for place in places])]
    found = (
        f"{output.dtype} {tuple(output.shape)}"
        if isinstance(output, Tensor)
        else f"a {type(output).__name__}"
    )
    raise ModelError(
        f"the module gives {found}; it must give float NxCxHxW scores, before any argmax"
    )


def _ends_in_probabilities(scores: Tensor) -> bool:
    """By the operation that made them: scores between 0 and 1 could be either."""
    steps = [scores.grad_fn]
    ends: set[bool] = set()
    while steps and len(ends) < 2:
        step = steps.pop()
        if step and step.name().startswith(_KEEP_PROBABILITIES):
            steps += [earlier for earlier, _ in step.next_functions if earlier]
        else:
            ends.add(bool(step and step.name().startswith(("Sigmoid", "Softmax", "Hardsigmoid"))))
    return ends == {True} and bool(scores.min() >= 0 and scores.max() <= 1)
