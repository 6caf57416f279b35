"""Finding which of a module's outputs holds the scores, and in what form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fcnkit.core.errors import CheckFailedError, ModelError
from fcnkit.core.sizes import Size
from fcnkit.importers.outputs import MAIN_OUTPUTS, TRIAL_SIZES, OutputForm, main_output_index

_COMMON_SIZES = (Size(224, 224), Size(256, 256), Size(320, 480), Size(512, 512))
# Operations that may follow a sigmoid or softmax, as when several are averaged.
_KEEP_PROBABILITIES = (
    "Upsample", "View", "Squeeze", "Unsqueeze", "Slice", "Select", "Clone", "Permute", "Alias",
    "Clamp", "ToCopy", "Flip", "Add", "Div", "Mul", "Mean", "Stack", "Cat",
)  # fmt: skip


class MainOutput(nn.Module):
    """A module that returns only its scores, still in their own `form`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module.cpu().float()
        self.eval()
        outputs = [self._try(size) for size in TRIAL_SIZES]
        self._key = _main_key(outputs[0])
        first, second = map(self._main, outputs)
        if first.shape[-2:] == second.shape[-2:]:
            raise one_size_only(f"it gives {Size(*first.shape[-2:])} for any image")
        self.form = OutputForm.of(
            dict(zip(TRIAL_SIZES, (first.shape, second.shape), strict=True)),
            _ends_in_probabilities(first),
            None if self._key is None else repr(self._key),
        )

    def forward(self, image: Tensor) -> Tensor:
        return self._main(self.module(image))

    def _main(self, output: Any) -> Tensor:
        return output if self._key is None else output[self._key]

    def _try(self, size: Size) -> Any:
        try:
            with torch.enable_grad():
                return self.module(torch.zeros(1, 3, *size, requires_grad=True).clone())
        except Exception as error:  # the user's code may raise anything
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            if works := next(filter(self._runs_at, (*TRIAL_SIZES, *_COMMON_SIZES)), None):
                raise one_size_only(f"it runs at {works} but not at {size} ({cause})") from error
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


class AdaptedModule(nn.Module):
    """A module that returns class scores of the image's size."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.main = MainOutput(module)

    def forward(self, image: Tensor) -> Tensor:
        return self.main.form.scores(self.main(image), Size(*image.shape[2:]), torch)


def one_size_only(evidence: str) -> CheckFailedError:
    return CheckFailedError(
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
        if usual := [key for key in MAIN_OUTPUTS if key in keys]:
            return usual[0]
        if len(keys) == 1:
            return keys[0]
        if keys:
            raise ModelError(
                f"the module gives {keys}, and any may be the scores; wrap it to return one"
            )
    elif isinstance(output, tuple | list) and any(map(is_map, output)):
        maps = [index for index, value in enumerate(output) if is_map(value)]
        return maps[main_output_index([output[index].shape for index in maps])]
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
