"""Plots, through Matplotlib."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fcnkit.core.errors import require
from fcnkit.core.files import atomic_write


class Point(NamedTuple):
    label: str
    milliseconds: float
    miou: float
    kind: str  # a key of _STYLES


_STYLES = {"chosen": "*g", "within the budget": "ob", "over the budget": "xr"}


def figures() -> Any:
    return require("matplotlib.figure", extra="train", purpose="Plotting")


def plot_trade_off(
    points: Sequence[Point], least_miou: float | None, most_ms: float | None, path: Path
) -> None:
    figure = figures().Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    if least_miou is not None:
        axes.axhline(100 * least_miou, color="grey", linestyle="--", label="the least mIoU allowed")
    if most_ms is not None:
        axes.axvline(most_ms, color="grey", linestyle="--", label="the most time allowed")
    for kind, style in _STYLES.items():
        places = [(each.milliseconds, 100 * each.miou) for each in points if each.kind == kind]
        if places:
            axes.plot(*zip(*places, strict=True), style, markersize=9, label=kind)
    for point in points:
        place = (point.milliseconds, 100 * point.miou)
        axes.annotate(point.label, place, (6, 3), textcoords="offset points", fontsize=8)
    axes.set(xlabel="latency (ms an image)", ylabel="mIoU (%)")
    axes.set_xlim(0, 1.15 * max(most_ms or 0, *(point.milliseconds for point in points)))
    axes.legend()
    with atomic_write(path, "plot") as file:
        figure.savefig(file, format="png", dpi=110)
