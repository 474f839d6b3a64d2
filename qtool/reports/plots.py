"""The report's figures. Each comes with the table of data that it shows."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from qtool.experiments.statistics import Summary
from qtool.reports import curves
from qtool.reports.logs import Group, RunLogs

COLOURS = (  # the first seven stay apart for readers who are colour-blind
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333"),
    *("#8c564b", "#9467bd", "#999933"),
)
STYLE: Any = {
    "text.parse_math": False,  # a name may have a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": "medium",
    "grid.alpha": 0.25,
    "font.size": 9,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "svg.hashsalt": "qtool",
}
AXES = {"step": "environment steps", "episode": "episodes", "seconds": "seconds"}
_WIDTH, _HEIGHT = 4.2, 2.9
_PANELS_IN_A_ROW = 3
_METRICS = {  # the name of its files, and of its axis
    "return": ("return", "training return"),
    "evaluation": ("evaluation", "evaluation return"),
    "loss": ("loss", "loss"),
    "epsilon": ("epsilon", "ε"),
    "mean_q": ("q", "mean Q of the samples"),
}
_MARKERS = {"solved": "o", "finished": "s", "failed": "X", "unfinished": ">"}
_INCHES_PER_LINE = 0.17
_MOST_LABELLED_CELLS = 100


@dataclass(frozen=True, kw_only=True)
class Plot:
    name: str
    """Of its files."""
    section: str
    figure: Figure
    data: pd.DataFrame


def _single(extra_height: float = 0) -> tuple[Figure, Any]:
    figure = Figure((_WIDTH, _HEIGHT + extra_height), layout="constrained")
    return figure, figure.subplots()


def _panels(
    count: int, *, columns: int = _PANELS_IN_A_ROW, shared: bool = False
) -> tuple[Figure, list[Any]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure((_WIDTH * columns, _HEIGHT * rows), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, sharex=shared, sharey=shared)
    for axes in grid.flat:
        axes.tick_params(labelbottom=True, labelleft=True)
    for unused in grid.flat[count:]:
        unused.remove()
    return figure, list(grid.flat[:count])


def _label(axes: Any, axis: str, quantity: str) -> None:
    axes.set(xlabel=AXES[axis], ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if axes.get_xlim()[1] >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _wrapped(name: str, width: int = 48) -> str:
    printable = "".join(c if c.isprintable() else "?" for c in name)
    return textwrap.fill(printable, width, max_lines=3, placeholder="…")


def _coloured(groups: Sequence[Group]) -> Iterator[tuple[Group, str]]:
    return zip(groups, COLOURS, strict=False)


def scores(groups: Sequence[Group], summaries: dict[str, Summary]) -> Iterator[Plot]:
    scored = [
        (summaries[g.name], colour) for g, colour in _coloured(groups) if summaries[g.name].scores
    ]
    if not scored:
        return
    figure, axes = _single(0.45 * len(scored) - 2)
    figure.set_figwidth(7)
    for row, (summary, colour) in enumerate(scored):
        spread = np.linspace(0.12, 0.32, len(summary.scores))
        axes.plot(summary.scores, row + spread, "o", color=colour, markersize=3.5, alpha=0.5)
        axes.plot(
            summary.interval or (), [row] * len(summary.interval or ()), color=colour, linewidth=3
        )
        axes.plot(summary.iqm, row, "|", color="black", markersize=11, markeredgewidth=2)
    axes.set_yticks(range(len(scored)), [_wrapped(summary.name, 36) for summary, _ in scored])
    axes.set(xlabel="score", ylim=(len(scored) - 0.4, -0.5))
    axes.grid(False, axis="y")
    rows = [(s.name, *run) for s, _ in scored for run in zip(s.seeds, s.scores, strict=True)]
    data = pd.DataFrame(rows, columns=["recipe", "seed", "score"])
    yield Plot(name="scores", section="scores", figure=figure, data=data)


def by_every_axis(groups: Sequence[Group], window: int) -> Iterator[Plot]:
    for metric, (name, quantity) in _METRICS.items():
        for axis in AXES:
            bands = [
                (group, colour, band)
                for group, colour in _coloured(groups)
                if len(band := curves.across_seeds(group.runs, metric, axis, window))
            ]
            if bands:
                figure, axes = _bands(bands, axis)
                _label(axes, axis, quantity)
                data = pd.concat(band.assign(recipe=group.name) for group, _, band in bands)
                if metric == "loss" and 0 < 30 * data["low"].min() < data["high"].max():
                    axes.set_yscale("log")
                    axes.yaxis.set_major_formatter("{x:g}")
                plural = axis.removesuffix("s")
                yield Plot(name=f"{name}-by-{plural}s", section=name, figure=figure, data=data)


def _bands(bands: list[tuple[Group, str, pd.DataFrame]], axis: str) -> tuple[Any, Any]:
    names = [_wrapped(group.name) for group, _, _ in bands]
    figure, axes = _single(_INCHES_PER_LINE * sum(name.count("\n") + 1 for name in names))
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


def each_seed(groups: Sequence[Group], window: int) -> Iterator[Plot]:
    played = [
        (g, colour) for g, colour in _coloured(groups) if any(len(r.episodes) for r in g.runs)
    ]
    if not played:
        return
    (figure, grid), tables = _panels(len(played), shared=True), []
    for (group, colour), axes in zip(played, grid, strict=True):
        faintness = max(len(group.runs) ** -0.35, 0.2)
        for run in (run for run in group.runs if len(run.episodes)):
            line = curves.thinned(curves.curve(run, "return", "step", window).reset_index())
            axes.plot(line["step"], line["mean"], color=colour, linewidth=1, alpha=faintness)
            end = max([line["step"].iloc[-1], *run.progress["step"].tail(1)]), line["mean"].iloc[-1]
            axes.plot(*end, **_marker(run.ending, colour))
            tables.append(line.assign(recipe=group.name, seed=run.seed, ending=run.ending))
        axes.set_title(_wrapped(group.name))
    for axes in grid:
        _label(axes, "step", "training return")
    endings = list(dict.fromkeys(table["ending"].iloc[0] for table in tables))
    handles = [Line2D([], [], **_marker(ending, "grey")) for ending in endings]
    figure.legend(handles, endings, loc="outside lower center", ncols=len(endings))
    yield Plot(name="seeds", section="seeds", figure=figure, data=pd.concat(tables))


def _marker(ending: str, colour: str) -> dict[str, Any]:
    face = colour if ending in ("solved", "failed") else "white"
    look = {"markerfacecolor": face, "markeredgecolor": "black", "markeredgewidth": 0.7}
    return {"marker": _MARKERS[ending], "markersize": 5, "linestyle": "", "zorder": 3, **look}


def within_a_run(groups: Sequence[Group], window: int) -> Iterator[Plot]:
    runs = [
        (g, colour, curves.typical(g.runs, window)) for g, colour in _coloured(groups) if g.runs
    ]
    if not (runs := [(group, colour, run) for group, colour, run in runs if len(run.episodes)]):
        return
    (figure, grid), tables = _panels(len(runs)), []
    for (group, colour, run), axes in zip(runs, grid, strict=True):
        band = curves.thinned(curves.within_a_run(run, window))
        axes.fill_between(
            band["episode"], band["low"], band["high"], color=colour, alpha=0.2, linewidth=0
        )
        axes.plot(band["episode"], band["mean"], color=colour)
        axes.set_title(_wrapped(f"{group.name}, seed {run.seed}"))
        _label(axes, "episode", "training return")
        tables.append(band.assign(recipe=group.name, seed=run.seed))
    yield Plot(name="within-a-run", section="within", figure=figure, data=pd.concat(tables))


def _typical_runs(groups: Sequence[Group], log: str, window: int) -> list[tuple[Group, RunLogs]]:
    having = ((group, [run for run in group.runs if len(getattr(run, log))]) for group in groups)
    return [(group, curves.typical(runs, window)) for group, runs in having if runs]


def values(groups: Sequence[Group], window: int) -> Iterator[Plot]:
    if not (runs := _typical_runs(groups, "values", window)):
        return
    (figure, grid), tables = _panels(len(runs)), []
    for (group, run), axes in zip(runs, grid, strict=True):
        table = curves.values_at_stages(run)
        shades = colormaps["viridis"](np.linspace(0.85, 0, table["step"].nunique()))
        for (step, stage), shade in zip(table.groupby("step"), shades, strict=True):
            marker = "o" * (len(stage) == 1)
            axes.plot(
                stage["time"], stage["value"], color=shade, marker=marker, label=f"{step:,.0f}"
            )
        axes.legend(title="trained for", loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1)
        title = _wrapped(f"{group.name}, seed {run.seed}")
        axes.set(title=title, xlabel="step of the episode", ylabel="value, max Q")
        tables.append(table.assign(recipe=group.name, seed=run.seed))
    yield Plot(name="values", section="values", figure=figure, data=pd.concat(tables))


def maps(groups: Sequence[Group], window: int) -> Iterator[Plot]:
    if not (runs := _typical_runs(groups, "map", window)):
        return
    figure, grid = _panels(2 * len(runs), columns=2)
    for (group, run), left, right in zip(runs, grid[::2], grid[1::2], strict=True):
        figure.colorbar(_cells(left, run.map, "value", cmap="viridis"), label="value, max Q")
        actions = np.unique(run.map["action"]).astype(int)
        ranked = run.map.assign(rank=actions.searchsorted(run.map["action"]))
        palette = ListedColormap([colormaps["Set2"](action % 8) for action in actions])
        shown = _cells(right, ranked, "rank", cmap=palette, vmin=-0.5, vmax=len(actions) - 0.5)
        bar = figure.colorbar(shown, label="greedy action")
        bar.set_ticks(list(range(len(actions))), labels=list(map(str, actions)))
        if len(run.map) <= _MOST_LABELLED_CELLS:
            for x, y, value, action in run.map.itertuples(index=False):
                colour = "white" if value < run.map["value"].mean() else "black"
                left.text(x, y, f"{value:.2g}", ha="center", va="center", color=colour, size=7)
                right.text(x, y, str(action), ha="center", va="center")
        for axes in (left, right):
            axes.set_title(_wrapped(f"{group.name}, seed {run.seed}"))
    data = pd.concat(run.map.assign(recipe=group.name, seed=run.seed) for group, run in runs)
    yield Plot(name="map", section="map", figure=figure, data=data)


def _cells(axes: Any, cells: pd.DataFrame, column: str, **look: Any) -> Any:
    across, down = cells.columns[:2]
    grid = cells.pivot_table(index=down, columns=across, values=column)
    axes.grid(False)
    if down == "row":
        axes.invert_yaxis()
        axes.set(xlabel="column", ylabel="row")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
    else:
        axes.set(xlabel="first number of the state", ylabel="second number")
    return axes.pcolormesh(
        grid.columns, grid.index, grid, shading="nearest", rasterized=True, **look
    )
