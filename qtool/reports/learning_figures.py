"""Figures of how training went."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from qtool.experiments.statistics import Summary
from qtool.reports import curves, drawing
from qtool.reports.drawing import Plate, coloured, folded
from qtool.reports.finding import Group

_METRICS = {  # the name of its files, and of its axis
    "return": ("return", "training return"),
    "evaluation": ("evaluation", "evaluation return"),
    "loss": ("loss", "loss"),
    "epsilon": ("epsilon", "ε"),
    "mean_q": ("q", "mean Q of the samples"),
}
_MARKERS = {"solved": "o", "finished": "s", "failed": "X", "unfinished": ">"}
_INCHES_PER_LINE = 0.17


def scores(groups: Sequence[Group], summaries: dict[str, Summary]) -> Iterator[Plate]:
    scored = [
        (summaries[g.name], colour) for g, colour in coloured(groups) if summaries[g.name].scores
    ]
    if not scored:
        return
    figure, axes = drawing.single(0.45 * len(scored) - 2)
    figure.set_figwidth(7)
    for row, (summary, colour) in enumerate(scored):
        spread = np.linspace(0.12, 0.32, len(summary.scores))
        axes.plot(summary.scores, row + spread, "o", color=colour, markersize=3.5, alpha=0.5)
        axes.plot(
            summary.interval or (), [row] * len(summary.interval or ()), color=colour, linewidth=3
        )
        axes.plot(summary.iqm, row, "|", color="black", markersize=11, markeredgewidth=2)
    axes.set_yticks(range(len(scored)), [folded(summary.name, 36) for summary, _ in scored])
    axes.set(xlabel="score", ylim=(len(scored) - 0.4, -0.5))
    axes.grid(False, axis="y")
    rows = [(s.name, *run) for s, _ in scored for run in zip(s.seeds, s.scores, strict=True)]
    data = pd.DataFrame(rows, columns=["recipe", "seed", "score"])
    yield Plate(name="scores", section="scores", figure=figure, data=data)


def by_every_axis(groups: Sequence[Group], window: int) -> Iterator[Plate]:
    for metric, (name, quantity) in _METRICS.items():
        for axis in drawing.AXES:
            bands = [
                (group, colour, band)
                for group, colour in coloured(groups)
                if len(band := curves.across_seeds(group.runs, metric, axis, window))
            ]
            if bands:
                figure, axes = _bands(bands, axis)
                drawing.label(axes, axis, quantity)
                data = pd.concat(band.assign(recipe=group.name) for group, _, band in bands)
                if metric == "loss" and 0 < 30 * data["low"].min() < data["high"].max():
                    axes.set_yscale("log")
                    axes.yaxis.set_major_formatter("{x:g}")
                plural = axis.removesuffix("s")
                yield Plate(name=f"{name}-by-{plural}s", section=name, figure=figure, data=data)


def _bands(bands: list[tuple[Group, str, pd.DataFrame]], axis: str) -> tuple[Any, Any]:
    names = [folded(group.name) for group, _, _ in bands]
    figure, axes = drawing.single(_INCHES_PER_LINE * sum(name.count("\n") + 1 for name in names))
    for group, colour, band in bands:
        axes.fill_between(
            band[axis], band["low"], band["high"], color=colour, alpha=0.15, linewidth=0
        )
        is_mostly_going = 2 * band["runs_going"] >= len(group.runs)
        axes.plot(
            band[axis],
            band["mean"].where(is_mostly_going),
            color=colour,
            marker="o" * (len(band) == 1),
        )
        axes.plot(band[axis], band["mean"], color=colour, linestyle=":")
    handles = [Line2D([], [], color=colour) for _, colour, _ in bands]
    figure.legend(handles, names, loc="outside lower center")
    return figure, axes


def each_seed(groups: Sequence[Group], window: int) -> Iterator[Plate]:
    played = [(g, colour) for g, colour in coloured(groups) if any(len(r.episodes) for r in g.runs)]
    if not played:
        return
    (figure, panels), tables = drawing.panels(len(played), shared=True), []
    for (group, colour), axes in zip(played, panels, strict=True):
        faintness = max(len(group.runs) ** -0.35, 0.2)
        for run in (run for run in group.runs if len(run.episodes)):
            line = curves.thinned(curves.curve(run, "return", "step", window).reset_index())
            axes.plot(line["step"], line["mean"], color=colour, linewidth=1, alpha=faintness)
            end = max([line["step"].iloc[-1], *run.progress["step"].tail(1)]), line["mean"].iloc[-1]
            axes.plot(*end, **_marker(run.ending, colour))
            tables.append(line.assign(recipe=group.name, seed=run.seed, ending=run.ending))
        axes.set_title(folded(group.name))
    for axes in panels:
        drawing.label(axes, "step", "training return")
    endings = list(dict.fromkeys(table["ending"].iloc[0] for table in tables))
    handles = [Line2D([], [], **_marker(ending, "grey")) for ending in endings]
    figure.legend(handles, endings, loc="outside lower center", ncols=len(endings))
    yield Plate(name="seeds", section="seeds", figure=figure, data=pd.concat(tables))


def _marker(ending: str, colour: str) -> dict[str, Any]:
    face = colour if ending in ("solved", "failed") else "white"
    look = {"markerfacecolor": face, "markeredgecolor": "black", "markeredgewidth": 0.7}
    return {"marker": _MARKERS[ending], "markersize": 5, "linestyle": "", "zorder": 3, **look}


def within_a_run(groups: Sequence[Group], window: int) -> Iterator[Plate]:
    runs = [(g, colour, curves.typical(g.runs, window)) for g, colour in coloured(groups) if g.runs]
    if not (runs := [(group, colour, run) for group, colour, run in runs if len(run.episodes)]):
        return
    (figure, panels), tables = drawing.panels(len(runs)), []
    for (group, colour, run), axes in zip(runs, panels, strict=True):
        band = curves.thinned(curves.within_a_run(run, window))
        axes.fill_between(
            band["episode"], band["low"], band["high"], color=colour, alpha=0.2, linewidth=0
        )
        axes.plot(band["episode"], band["mean"], color=colour)
        axes.set_title(folded(f"{group.name}, seed {run.seed}"))
        drawing.label(axes, "episode", "training return")
        tables.append(band.assign(recipe=group.name, seed=run.seed))
    yield Plate(name="within-a-run", section="within", figure=figure, data=pd.concat(tables))
