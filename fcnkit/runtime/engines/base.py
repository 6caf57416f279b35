"""The contract that every engine keeps. tests/test_engines.py holds each of them to it."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from fcnkit.core.errors import CheckFailedError, InputError, SetupError, check_choice
from fcnkit.core.images.arrays import Floats, Pixels, normalise, own_rgb, pad
from fcnkit.core.sizes import Size, SizeLike, check_run_size
from fcnkit.core.spec import RUN_PRECISIONS, ModelSpec
from fcnkit.runtime.enlarge import enlarge_mask
from fcnkit.runtime.model_file import ModelFile
from fcnkit.runtime.parity import Parity
from fcnkit.runtime.probes import Probes

if TYPE_CHECKING:
    from fcnkit.runtime.engines.gpu.arrays import DeviceArray

MAX_THREADS = 1024
SCORE_STEP = 8  # between the pixels that stand for full-size scores in `Run.scores`
SIDE_BY_SIDE_PIXELS = 1 << 20  # larger images run one at a time: each needs its own activations

_Engine = TypeVar("_Engine", bound="Engine")


class SizeRange(NamedTuple):
    """The sizes that the user asks an engine to be built for. None leaves the choice to it."""

    min_size: SizeLike | None = None
    opt_size: SizeLike | None = None
    max_size: SizeLike | None = None
    max_batch: int | None = None


ANY_SIZE = SizeRange()


class SizeLimits(Protocol):
    """The shapes that an open engine can run."""

    @property
    def min_size(self) -> Size: ...
    @property
    def max_size(self) -> Size: ...
    @property
    def max_batch(self) -> int: ...
    def takes(self, size: Size) -> bool: ...
    def check(self, batch: int, size: Size) -> None: ...


class EngineFile(Protocol):
    """A model in an engine's own file format."""

    @property
    def spec(self) -> ModelSpec: ...
    @property
    def probes(self) -> Probes: ...
    def facts(self) -> dict[str, Any]: ...


class Built(NamedTuple):
    description: str
    path: Path | None  # None: the engine has no file of its own
    probed: bool  # False if there was no device to run it on


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    precision: str | None = None  # None: the model file's own
    device: int = 0
    threads: int | None = None  # on a CPU; None: the cores that this process may use
    size_range: SizeRange = ANY_SIZE
    # What is about to be run whole. An engine that is built for a range of sizes makes room for it.
    run_sizes: Iterable[Size] = ()
    run_batch: int = 1
    is_brief: bool = False  # so few images will be run that the time to start counts most
    check_probes: bool = True  # every engine but `cpu` must pass them before it is used

    def __post_init__(self) -> None:
        if self.precision is not None:
            check_choice("the precision", self.precision, RUN_PRECISIONS)
        threads = 1 if self.threads is None else self.threads
        if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
            raise InputError(f"threads is {threads!r}; it must be 1 to {MAX_THREADS}, or None")

    @property
    def may_start_slowly(self) -> bool:
        """Whether `auto` should trade the `cpu` engine's quick start for another's speed.

        The others have been timed beside it only on x86.
        """
        return not self.is_brief and platform.machine().lower() in ("x86_64", "amd64")


class Run(ABC):
    """One batch on its way through an engine. Later work never changes what it returns."""

    @abstractmethod
    def wait(self) -> None:
        """Block until the masks are ready, on the side that the images came from."""

    @abstractmethod
    def masks(self) -> Pixels:
        """NxHxW class ids, the same array at each call."""

    @abstractmethod
    def images(self) -> Pixels:
        """The NxHxWx3 RGB images as they were when the run started."""

    def mask_at(self, size: Size) -> Pixels:
        """The mask of a single image that was resized from this size."""
        return enlarge_mask(self.masks()[0], size)

    def extra(self) -> Floats:
        """NxKxHxW: the output that the spec's `extra` names."""
        raise NotImplementedError

    def scores(self) -> Floats | None:
        """NxCxhxw, on an even grid over the image, if the engine has them and `keeps_scores`."""
        return None

    def device_mask(self) -> "DeviceArray":
        raise InputError(
            "this mask was made on the host, so there is no device_mask; use `mask`, or the "
            "trt or cuda engine with a default export and an image that is not tiled"
        )


class FinishedRun(Run):
    def __init__(
        self,
        masks: Pixels,
        images: Pixels,
        extra: Callable[[], Floats] | None = None,
        scores: Floats | None = None,
    ) -> None:
        self._masks, self._images, self._extra, self._scores = masks, images, extra, scores

    def wait(self) -> None:
        pass

    def masks(self) -> Pixels:
        return self._masks

    def images(self) -> Pixels:
        return self._images

    def extra(self) -> Floats:
        assert self._extra
        return self._extra()

    def scores(self) -> Floats | None:
        return self._scores


class Engine(ABC):
    """Maps NxHxWx3 uint8 images of any size to NxHxW masks. Safe to share between threads."""

    name: ClassVar[str]
    precisions: ClassVar[tuple[str, ...]] = ("fp32",)  # those that it computes in, highest first
    int8_targets: ClassVar[tuple[str, ...]] = ()  # the forms of INT8 that it runs, best first
    file_suffixes: ClassVar[tuple[str, ...]] = ()  # of its own files, if it builds any
    is_optional: ClassVar[bool] = False  # `auto` passes over it if it cannot run a model right
    runs_in_flight = 1  # how many a stream should start before it waits for one
    enlarges_scores = True  # for a resized frame; False if it has only the small mask
    keeps_scores = False  # for `Run.scores`; that costs memory, and on a GPU a copy
    spec: ModelSpec
    description: str  # the library, its version and the device
    limits: SizeLimits | None = None  # None: any shape
    _closed = False

    @classmethod
    def needs(cls, device: int) -> list[Callable[[], object]]:
        """A call for each library or device that it needs, which raises SetupError without it."""
        return []

    @classmethod
    def precisions_here(cls) -> tuple[str, ...]:
        """Those of `precisions` that this machine has the hardware for."""
        return cls.precisions

    @classmethod
    def is_preferred(cls, model: ModelFile, options: EngineOptions) -> bool:
        """If not, `auto` tries it only after the others."""
        return True

    @classmethod
    def open(cls, model: ModelFile, options: EngineOptions) -> "Engine":
        raise NotImplementedError

    @classmethod
    def read_file(cls, path: Path) -> EngineFile:
        raise NotImplementedError

    @classmethod
    def open_file(cls, path: Path, options: EngineOptions) -> "Engine":
        raise NotImplementedError

    @classmethod
    def build(cls, model: ModelFile, output: Path | None, options: EngineOptions) -> Built:
        """Write the engine's own file. With none to write, check that it passes the probes."""
        if output or options.size_range != ANY_SIZE:
            raise InputError(
                f"the {cls.name} engine has no file and no size range; drop those options"
            )
        cls.check_takes(model.spec, options.precision)
        cls.require(options.device)
        with cls.open(model, replace(options, check_probes=False)) as engine:
            if faults := engine.probe(model.probes).faults:
                raise CheckFailedError(
                    f"{model.name} fails its probes on {engine.description}: "
                    f"{'; '.join(faults)}; export it again"
                )
            return Built(f"{engine.description}, {engine.spec.precision}", None, probed=True)

    @classmethod
    def require(cls, device: int = 0, *, quick: bool = False) -> None:
        """Fail with one error that names all that the engine lacks here.

        `quick` stops at the first, so that a machine with no GPU never imports a GPU library.
        """
        missing = []
        for need in cls.needs(device):
            try:
                need()
            except SetupError as error:
                missing.append(str(error))
                if quick:
                    break
        if missing:
            raise SetupError(f"the {cls.name} engine cannot run: {'. Also, '.join(missing)}")

    @classmethod
    def takes(cls, spec: ModelSpec, precision: str | None = None) -> bool:
        """TensorRT accepts the `cpu` form of INT8 without an error, and gets it wrong."""
        if precision == "bf16" and precision not in cls.precisions:  # the others are in the graph
            return False
        return spec.precision != "int8" or spec.target in cls.int8_targets

    @classmethod
    def check_takes(cls, spec: ModelSpec, precision: str | None = None) -> None:
        if not cls.takes(spec):
            remedy = f"--target {cls.int8_targets[0]}" if cls.int8_targets else "--precision fp16"
            raise InputError(
                f"this model is INT8 for {spec.target}, which the {cls.name} engine cannot run; "
                f"export it with {remedy}, or use the {spec.target} engine"
            )
        if not cls.takes(spec, precision):
            raise InputError(f"the {cls.name} engine has no {precision}; use the openvino engine")

    def start(self, images: Pixels, *, bgr: bool = False, overlap: bool = False) -> Run:
        """Begin a batch. The caller may reuse `images` at once.

        `overlap` says that more will be started before this one is waited for.
        """
        self._check(images.shape)
        if self.spec.raw:
            rgb = own_rgb(images, bgr)
            scores = self.scores(rgb)
            kept = scores[..., ::SCORE_STEP, ::SCORE_STEP].copy() if self.keeps_scores else None
            return FinishedRun(scores.argmax(axis=1).astype(np.uint8), rgb, scores=kept)
        return self._start(images, bgr, overlap)

    def resizes(self, size: Size) -> bool:
        """Whether `start_resized` takes an image of this size."""
        return False

    def start_resized(self, image: Pixels, run_size: Size, *, bgr: bool, overlap: bool) -> Run:
        """Begin one HxWx3 image at another size. The results have the image's own."""
        raise NotImplementedError

    def start_on_device(
        self, frame: Any, bgr: bool, overlap: bool, run_size_of: Callable[[Size], Size]
    ) -> Run:
        """Begin one HxWx3 frame that is already on the GPU."""
        raise InputError(
            f"the frame is on a GPU, but the engine is {self.name}; copy it to a NumPy array, "
            "or use the trt or cuda engine"
        )

    def copy_on_device(self, frame: Any) -> Any:
        """A finished copy of a GPU frame. An engine that will refuse the frame needs none."""
        return frame

    def masks(self, images: Pixels) -> Pixels:
        """Run a batch of any length, in as many parts as the engine needs."""
        parts = [self.start(part).masks() for part in self._parts(images)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def scores(self, images: Pixels) -> Floats:
        """NxCxHxW scores of RGB images, from a raw graph."""
        if not self.spec.raw:
            raise InputError("this model gives masks, not scores; export it with --raw")
        batches = self._parts(images)
        self._check(batches[0].shape)
        parts = [
            self._logits(normalise(pad(part, self.spec.padding), self.spec)) for part in batches
        ]
        scores = parts[0] if len(parts) == 1 else np.concatenate(parts)
        check_finite(scores)
        return scores[:, :, : images.shape[1], : images.shape[2]]

    def probe(self, probes: Probes) -> Parity:
        parity = Parity(self.spec)
        parity.add(probes.answer, self.masks(probes.images))
        return parity

    def require_probes(self, probes: Probes, model_name: str) -> None:
        """Close the engine, and fail, unless it gives PyTorch's answers."""
        try:
            if faults := self.probe(probes).faults:
                is_rounded = self.spec.precision in ("fp16", "bf16")
                raise CheckFailedError(
                    f"{model_name} fails its probes on {self.description}: {'; '.join(faults)}. "
                    "If `fcnkit verify --engine cpu` passes on the .onnx, "
                    f"{'use fp32' if is_rounded else 'try another engine'}; if not, export again"
                )
        except BaseException:
            self.close()
            raise

    def warming_up(self) -> AbstractContextManager[None]:
        """Inside it, a run first does all that would make later runs of its shape faster."""
        return nullcontext()

    def close(self) -> None:
        """Free everything. Results already returned stay valid."""
        self._closed = True

    def __enter__(self: _Engine) -> _Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _start(self, images: Pixels, bgr: bool, overlap: bool) -> Run:
        """Pad, run the default graph, and crop."""

    def _logits(self, normalised: Floats) -> Floats:
        """Run a raw graph."""
        raise NotImplementedError

    def _parts(self, images: Pixels) -> list[Pixels]:
        step = self.limits.max_batch if self.limits else 1 if self.spec.fixed_batch else len(images)
        return [images[first : first + step] for first in range(0, len(images), step)]

    def _check(self, shape: tuple[int, ...]) -> None:
        self._check_open()
        batch, size = shape[0], Size(*shape[1:3])
        check_run_size(batch, size)
        if self.spec.fixed_size and size != self.spec.fixed_size:
            raise InputError(
                f"the size is {size}, and this model runs only at {Size(*self.spec.fixed_size)}"
            )
        if self.limits:
            self.limits.check(batch, size)

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("this Segmenter is closed; open a new one")


def without_padding(scores: Floats, size: Size) -> Floats:
    """Of coarse scores, those that lie on an image of this size."""
    stride = size.padded().width // scores.shape[-1]
    rows, columns = (max(round(side / stride), 1) for side in size)
    return scores[..., :rows, :columns]


def check_finite(scores: Floats) -> None:
    """Argmax would turn NaN into class 0 without a word."""
    if not np.isfinite([scores.min(), scores.max()]).all():
        raise CheckFailedError(
            "the model's scores are not finite, so its masks would mean nothing; "
            "its weights are damaged: train or export it again"
        )
