"""Our entrants: what `tune --max-ms` makes of `train`'s models, over a ladder of budgets."""

import argparse
import logging
import math
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.frontier import FRONTIER
from benchmarks.frontier.ratios import OURS, OURS_UNLABELLED
from benchmarks.model_table import trained
from fcnkit.data.options import DataOptions
from fcnkit.workflows.tune.budgets import TimeBudget
from fcnkit.workflows.tune.run import Target, Tuner

BUDGETS = [2 ** (-step / 2) for step in range(-1, 10)]  # as shares of the plain export's time
TRAINED_FOR = (1 / 3, 1 / 8)  # the shares for which the default network is trained again


def enter(checkpoint: Path, data: Path, folder: Path, minutes: float) -> None:
    """One file for each model that wins a budget. With no `minutes`, `tune` trains nothing."""
    tuner = Tuner(checkpoint, DataOptions(data), Target())
    with TemporaryDirectory() as scratch:
        output = Path(scratch, "tuned.onnx")
        plain = tuner.tune(TimeBudget(1e9), 0, output).trials[0].milliseconds
        for share in TRAINED_FOR if minutes else ():
            tuner.tune(TimeBudget(share * plain), time.monotonic() + 60 * minutes, output)
        tuner.retraining = None
        folder.mkdir(parents=True, exist_ok=True)
        for share in BUDGETS:
            if chosen := tuner.tune(TimeBudget(share * plain), math.inf, output).chosen:
                backbone = checkpoint.stem.removeprefix(f"{data.name}-").split("-")[0]
                name = str(chosen.settings).replace("original", backbone)
                shutil.copy(output, folder / f"{name}.onnx")
            for file in Path(scratch).iterdir():
                file.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--backbones", nargs="+", default=["dinov2", "mobilenetv3"])
    parser.add_argument("--unlabelled", type=Path, help="train with these too, and enter apart")
    parser.add_argument("--minutes", type=float, default=10, help="for each budget with training")
    given = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fcnkit").setLevel(logging.INFO)
    for root in given.data:
        entrants = FRONTIER / root.name / (OURS_UNLABELLED if given.unlabelled else OURS)
        for network in given.backbones:
            if not (done := entrants / f"{network}.done").exists():
                trains = network == "dinov2" and not given.unlabelled
                model = trained(root, network, 0, given.unlabelled)
                enter(model, root, entrants, given.minutes if trains else 0)
                done.touch()
