"""An image and its labels."""

from dataclasses import dataclass
from pathlib import Path

from fcnkit.data.labels.drawing import Drawing


@dataclass(frozen=True)
class Layers:
    """Several mask files of one image."""

    files: tuple[Path, ...]
    values: tuple[int, ...] | None  # each one's class, if each shows where one class is

    def __str__(self) -> str:
        return " + ".join(map(str, self.files[:2])) + (" + ..." if self.files[2:] else "")


@dataclass(frozen=True)
class Pair:
    name: str  # the same wherever the data set is moved to
    image: Path
    mask: Path | Layers | Drawing

    @property
    def files(self) -> list[Path]:
        """The image comes first."""
        if isinstance(self.mask, Layers):
            return [self.image, *self.mask.files]
        return [self.image, self.mask.file if isinstance(self.mask, Drawing) else self.mask]
