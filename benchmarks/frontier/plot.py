"""The race as one picture, with a panel for each set."""

import io
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter
from PIL import Image

from benchmarks.frontier.peers import FAMILIES
from benchmarks.frontier.ratios import AIM, OURS, OURS_UNLABELLED, Point, frontier, matches
from fcnkit.core.files import SCRATCH, atomic_write

_PEER_STYLES = {"lraspp": ("s", "#56b4e9"), "fpn": ("^", "#999999"), "dinov2": ("D", "#cc79a7")}
_OUR_COLOUR = "#007a57"
_RINGS = {
    "ahead": (f"we are under {AIM}x as fast", {"edgecolors": "#e69f00", "linestyles": "--"}),
    "lost": ("we are slower, or less accurate", {"edgecolors": "#d00000"}),
}


def _places(points: list[Point]) -> tuple[list[float], list[float]]:
    return [point.ms for point in points], [100 * point.miou for point in points]


def _draw_panel(axes: Axes, name: str, points: list[Point]) -> None:
    def best_of(group: str) -> tuple[list[float], list[float]]:
        return _places(frontier(point for point in points if point.group == group))

    results = matches(points, OURS)
    for group, (marker, colour) in _PEER_STYLES.items():
        label = FAMILIES[group].title
        axes.plot(*best_of(group), marker=marker, color=colour, ms=4.5, lw=1, label=label)
    # In steps: a slanted line would pass above peers that none of our models beats.
    ours = {"color": _OUR_COLOUR, "marker": "o", "drawstyle": "steps-post"}
    axes.plot(*best_of(OURS), **ours, lw=2, label="fcnkit")
    axes.plot(
        *best_of(OURS_UNLABELLED),
        **ours,
        ls=":",
        mfc="white",
        label="fcnkit with unlabelled images",
    )
    for verdict, (label, style) in _RINGS.items():
        ringed = [match.peer for match in results if match.verdict == verdict]
        axes.scatter(*_places(ringed), s=150, facecolors="none", label=label, zorder=3, **style)
    won = sum(match.verdict == "won" for match in results)
    axes.set_title(f"{name}\n{AIM}x as fast at {won} of {len(results)} peer points", size=10)
    axes.set(xscale="log", xlabel="ms, image in to mask out")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="#eeeeee")
    axes.spines[["top", "right"]].set_visible(False)


def plot(sets: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(sets), squeeze=False)[0]
    for axes, (name, points) in zip(panels, sets.items(), strict=True):
        _draw_panel(axes, name, points)
    panels[0].set_ylabel("mIoU on val (%)")
    legend = {  # only what some panel shows
        label: handle
        for axes in panels
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        if len(handle.get_xdata() if isinstance(handle, Line2D) else handle.get_offsets())
    }
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png")
    with atomic_write(path, SCRATCH) as file:  # with a palette, it is a third of the size
        Image.open(drawn).convert("RGB").quantize(256).save(file, "png", optimize=True)
