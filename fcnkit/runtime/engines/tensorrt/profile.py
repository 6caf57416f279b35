"""The range of shapes that a TensorRT engine is built for."""

from dataclasses import dataclass

from fcnkit.core.errors import InputError
from fcnkit.core.sizes import GRID, Size, SizeLike
from fcnkit.core.spec import ModelSpec
from fcnkit.runtime.engines.base import ANY_SIZE, EngineOptions

DEFAULT_MIN, DEFAULT_OPT, DEFAULT_MAX = Size(GRID, GRID), Size(736, 1280), Size(1920, 1920)
MAX_BATCH = 256


@dataclass(frozen=True)
class Profile:
    """Sides are multiples of 32: TensorRT accepts other bounds, and then gets them wrong."""

    min_size: Size = DEFAULT_MIN
    opt_size: Size = DEFAULT_OPT
    max_size: Size = DEFAULT_MAX
    max_batch: int = 1

    @classmethod
    def of(
        cls,
        min_size: SizeLike | None = None,
        opt_size: SizeLike | None = None,
        max_size: SizeLike | None = None,
        max_batch: int | None = None,
    ) -> "Profile":
        """Round the given sizes up, as images are padded, and fit the defaults around them."""
        low, best, high = (_padded(size) for size in (min_size, opt_size, max_size))
        low = low or DEFAULT_MIN
        high = high or Size(*map(max, DEFAULT_MAX, low, best or low))
        best = best or Size(*map(max, low, map(min, DEFAULT_OPT, high)))
        if not all(a <= b <= c for a, b, c in zip(low, best, high, strict=True)):
            raise InputError(
                f"the sizes are min {low}, opt {best} and max {high} (HEIGHTxWIDTH); "
                "each side must grow, or stay, from min to opt to max"
            )
        max_batch = 1 if max_batch is None else max_batch
        if not isinstance(max_batch, int) or not 1 <= max_batch <= MAX_BATCH:
            raise InputError(f"the largest batch is {max_batch!r}; it must be 1 to {MAX_BATCH}")
        return cls(low, best, high, max_batch)

    @classmethod
    def asked(cls, options: EngineOptions) -> "Profile":
        """The user's range, or else the default with room for what is about to be run."""
        if options.size_range != ANY_SIZE:
            return cls.of(*options.size_range)
        sizes = list(options.run_sizes)
        if options.run_batch > 1:  # memory is reserved for the largest size times the batch
            return cls.covering(sizes, options.run_batch)
        return cls.of(max_size=Size(*map(max, zip(DEFAULT_MAX, *sizes, strict=True))))

    @classmethod
    def covering(cls, sizes: list[Size], max_batch: int = 1) -> "Profile":
        """The narrowest profile that takes these sizes, tuned for the first."""
        heights, widths = zip(*sizes, strict=True)
        return cls.of((min(heights), min(widths)), sizes[0], (max(heights), max(widths)), max_batch)

    def within(self, spec: ModelSpec) -> "Profile":
        """Narrowed to what a graph of fixed size or batch can run."""
        fixed = Size(*spec.fixed_size).padded() if spec.fixed_size else None
        low, best, high = (fixed or size for size in (self.min_size, self.opt_size, self.max_size))
        return Profile(low, best, high, 1 if spec.fixed_batch else self.max_batch)

    def takes(self, size: Size) -> bool:
        sides = zip(self.min_size, size.padded(), self.max_size, strict=True)
        return all(low <= side <= high for low, side, high in sides)

    def check(self, batch: int, size: Size) -> None:
        if batch > self.max_batch:
            raise InputError(
                f"the batch is {batch}, and this engine takes up to {self.max_batch}; "
                f"build it with --max-batch {batch}"
            )
        if not self.takes(size):
            low = Size(*map(min, self.min_size, size.padded()))
            high = Size(*map(max, self.max_size, size.padded()))
            raise InputError(
                f"the image is {size.spelled_out()}, and this engine takes {self.min_size} to "
                f"{self.max_size}; build it with --min-size {low} --max-size {high} (min_size= "
                "and max_size= in Python), or shrink a large image with --max-side"
            )

    def to_dict(self) -> dict[str, str | int]:
        """The arguments of `of`."""
        sizes = {name: str(getattr(self, name)) for name in ("min_size", "opt_size", "max_size")}
        return {**sizes, "max_batch": self.max_batch}

    def __str__(self) -> str:
        """As options of `fcnkit build`."""
        return " ".join(f"--{key.replace('_', '-')} {val}" for key, val in self.to_dict().items())


def _padded(size: SizeLike | None) -> Size | None:
    return None if size is None else Size.of(size).padded()
