"""The preprocessing that was saved with a model, and which of it the user's options replace."""

from dataclasses import dataclass, field

from fcnkit.core.errors import InputError
from fcnkit.core.sizes import Size
from fcnkit.core.spec import Normalisation
from fcnkit.importers.options import ImportOptions


@dataclass
class Preprocessing:
    file: str = ""  # that it was read from
    normalisation: Normalisation | None = None
    size: Size | None = None  # that every image is stretched to
    size_note: str = ""  # how that differs from what the file does
    resample: str | None = None
    reduces_labels: bool = False  # in the training masks 0 was void, and class 0 had the value 1
    # What the file does that fcnkit does not reproduce, as clauses.
    size_faults: list[str] = field(default_factory=list)
    value_faults: list[str] = field(default_factory=list)

    def check(self, options: ImportOptions, source: object) -> None:
        """Refuse what is not reproduced, unless the user has said what to do in its place."""
        faults, remedies = [], []
        if self.size_faults and not (options.resize or options.fallback):
            faults += self.size_faults
            remedies.append(
                f"--resize {self.size or 'HEIGHTxWIDTH'} to stretch each whole image to that size, "
                "or --resize none to run it at its own"
            )
        if self.value_faults and not (options.mean or options.fallback):
            faults += self.value_faults
            remedies.append("--mean and --std to state how training normalised the images")
        if faults:
            raise InputError(
                f"{self.file} in {source} {', and '.join(dict.fromkeys(faults))}; fcnkit does not "
                f"reproduce that. Give {'; and '.join(remedies)}"
            )

    def chosen_size(self, options: ImportOptions) -> tuple[Size | None, list[str]]:
        """The one size to run at, if there is one, and a note on where it came from."""
        size, origin = self.size, f"from {self.file}"
        if options.resize:
            is_none = options.resize.strip().lower() == "none"
            size, origin = None if is_none else Size.parse(options.resize), "as stated"
        elif options.fallback:
            exported = options.fallback.fixed_size
            if exported != size or self.size_faults:
                size, origin = exported and Size(*exported), "the export's, so not checked"
        if not size:
            return None, ["size: each image's own"] if self.file or options.resize else []
        note = f"size ({origin}): every image is stretched to {size.spelled_out()}"
        return size, [note + self.size_note]
