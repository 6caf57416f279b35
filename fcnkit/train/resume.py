"""The resume file: all that a run needs to go on, rewritten after each epoch."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fcnkit.core.errors import InputError, ModelError
from fcnkit.core.files import SCRATCH
from fcnkit.core.spec import check_format
from fcnkit.models.tensor_file import read_tensors, write_tensors
from fcnkit.train.loop import Trainer

RESUME_FORMAT = 1


@dataclass
class Progress:
    settings: dict[str, str]  # all that decides the result, by the name that the user knows it by
    history: list[dict[str, float]] = field(default_factory=list)  # a record for each epoch done

    def save(self, trainer: Trainer, path: Path) -> None:
        write_tensors(
            {"format": RESUME_FORMAT, **asdict(self), "state": trainer.state()}, path, SCRATCH
        )

    def restore(self, trainer: Trainer, stored: Any, path: Path) -> None:
        check_format(stored, RESUME_FORMAT, path)
        try:
            for name, value in self.settings.items():
                if stored["settings"][name] != value:
                    raise InputError(
                        f"{name} was {stored['settings'][name]} when {path} was written, and is "
                        f"now {value}; repeat the first command, or delete that file to start anew"
                    )
            trainer.restore(stored["state"])
            self.history = list(stored["history"])
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ModelError(f"{path} is damaged ({error!r}); delete it to start anew") from error


def resume_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


def check_can_start(output: Path, resume: bool) -> None:
    path = resume_path(output)
    if path.exists() and not resume:
        raise InputError(
            f"{path} holds an unfinished run; add --resume to go on with it, or delete that file "
            "to start anew"
        )
    if resume and output.exists() and not path.exists():
        raise InputError(
            f"{output} is finished, and no later run has finished an epoch, so there is nothing to "
            "resume; drop --resume"
        )


def stored_progress(output: Path) -> Any:
    """None if no epoch was finished."""
    return read_tensors(resume_path(output)) if resume_path(output).exists() else None
