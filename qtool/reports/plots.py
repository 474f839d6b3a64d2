"""The report's figures. Each comes with the table of data that it shows."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from qtool.experiments.statistics import Summary
from qtool.plugin.replay import Replay
from qtool.reports import curves
from qtool.reports.logs import Group, RunLogs
from qtool.reports.notes import shaping_keys
from qtool.runs.glossary import CORE

COLOURS = (  # colour-blind readers can tell the first seven apart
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
_METRICS = {  # each figure's file name, with its metric and its axis label
    "return": (curves.RETURN, "training return"),
    "evaluation": (("evaluations", "mean"), "evaluation return"),
    "loss": (("progress", "loss"), "loss"),
    "epsilon": (("progress", "epsilon"), "ε"),
    "q": (("progress", "mean_q"), "mean Q of the samples"),
}
_STANDARD_COLUMNS = {*CORE, *Replay.glossary, "episode", "epsilon", "mean_q"}
_OWN_METRICS = {"info": "episodes", "evaluation-info": "evaluations", "metrics": "progress"}
"""The file name of each figure of the user's own metrics, with the log that it reads."""
MAX_PANELS = 64
_MARKERS = {"solved": "o", "finished": "s", "failed": "X", "unfinished": ">"}
_INCHES_PER_LINE = 0.17
_MOST_LABELLED_CELLS = 100
_STAGES = 5

Panels = tuple[Figure, list[Any]]


@dataclass(frozen=True)
class Plot:
    name: str
    """The name of its files. The part before "-by-" is its section of the page."""
    figure: Figure
    data: pd.DataFrame


def _panels(count: int, columns: int = 3, scale: float = 1, shared: bool = False) -> Panels:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure((_WIDTH * scale * columns, _HEIGHT * scale * rows), layout="constrained")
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


def scores(groups: Sequence[Group], summaries: dict[str, Summary]) -> Iterator[Plot]:
    if not (scored := [(summaries[g.name], g.colour) for g in groups if summaries[g.name].scores]):
        return
    figure, (axes,) = _panels(1)
    figure.set_size_inches(7, 0.9 + 0.45 * len(scored))
    for row, (summary, colour) in enumerate(scored):
        spread = np.linspace(0.12, 0.32, len(summary.scores))
        axes.plot(summary.scores, row + spread, "o", color=colour, markersize=3.5, alpha=0.5)
        if summary.interval:
            axes.plot(summary.interval, [row, row], color=colour, linewidth=3)
        axes.plot(summary.iqm, row, "|", color="black", markersize=11, markeredgewidth=2)
    if _draw_baselines(axes.axvline, groups):
        axes.set_title("dashed: random play", loc="right", size="small")
    axes.set_yticks(range(len(scored)), [_wrapped(summary.name, 36) for summary, _ in scored])
    axes.set(xlabel="score", ylim=(len(scored) - 0.4, -0.5))
    axes.grid(False, axis="y")
    rows = [(s.name, *run) for s, _ in scored for run in zip(s.seeds, s.scores, strict=True)]
    yield Plot("scores", figure, pd.DataFrame(rows, columns=["recipe", "seed", "score"]))


def learning_curves(groups: Sequence[Group], window: int) -> Iterator[Plot]:
    is_offline = all(group.tables["train"].get("offline") for group in groups)
    for (name, (metric, quantity)), axis in product(_METRICS.items(), AXES):
        if is_offline and axis == "episode":
            continue
        if len(data := _bands(groups, metric, axis, window)):
            figure, (axes,) = _panels(1)
            _draw_bands(axes, groups, data, axis, quantity)
            # Random play is scored in [eval.env], so it may say nothing about training.
            alike = [g for g in groups if name == "evaluation" or not g.tables["eval"].get("env")]
            if name in ("return", "evaluation") and _draw_baselines(axes.axhline, alike):
                axes.set_title("dashed: random play", loc="right", size="small")
            _add_legend(figure, groups, data)
            if name == "loss" and 0 < 30 * data["low"].min() < data["high"].max():
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")
            yield Plot(f"{name}-by-{axis.removesuffix('s')}s", figure, data)


def _draw_baselines(draw_line: Any, groups: Sequence[Group]) -> list[Line2D]:
    return [
        draw_line(group.random_return, color=group.colour, linestyle="--", linewidth=0.8)
        for group in groups
        if group.random_return is not None
    ]


def own_metrics(groups: Sequence[Group], window: int) -> Iterator[Plot]:
    """Draw the `info` numbers, and the metrics of callbacks and plugins, in one panel each."""
    for name, log in _OWN_METRICS.items():
        columns = {column for g in groups for run in g.runs for column in getattr(run, log)}
        info = {column for column in columns if column.startswith("info.")}
        own = columns - info - _STANDARD_COLUMNS if log == "progress" else info
        found = ((column, _bands(groups, (log, column), "step", window)) for column in sorted(own))
        if not (tables := {column: table for column, table in found if len(table)}):
            continue
        figure, grid = _panels(min(len(tables), MAX_PANELS), 4, 0.75 if len(tables) > 3 else 1)
        for (column, table), axes in zip(tables.items(), grid, strict=False):
            _draw_bands(axes, groups, table, "step", "")
            axes.set_title(_wrapped(column, 32))
        data = pd.concat(table.assign(metric=column) for column, table in tables.items())
        _add_legend(figure, groups, data)
        yield Plot(f"{name}-by-steps", figure, data)


def _bands(groups: Sequence[Group], metric: curves.Metric, axis: str, window: int) -> pd.DataFrame:
    return pd.concat(
        curves.across_seeds(g.runs, metric, axis, window).assign(recipe=g.name) for g in groups
    )


def _draw_bands(axes: Any, groups: Sequence[Group], data: Any, axis: str, quantity: str) -> None:
    for group in groups:
        band, colour = data[data["recipe"] == group.name], group.colour
        axes.fill_between(band[axis], band["low"], band["high"], color=colour, alpha=0.15, lw=0)
        solid = band["mean"].where(2 * band["runs_going"] >= band["runs"].max())
        axes.plot(band[axis], solid, color=colour, marker="o" * (len(band) == 1))
        axes.plot(band[axis], band["mean"], color=colour, linestyle=":")
    low, high = axes.get_ylim()
    if high - low < 1e-9 * abs(high):  # a constant: do not magnify its rounding errors
        axes.set_ylim(low - abs(low) / 20, high + abs(high) / 20)
    _label(axes, axis, quantity)
    if axis == "step" and any(offline := [g.tables["train"].get("offline") for g in groups]):
        axes.set_xlabel("updates" if all(offline) else "environment steps, or offline updates")


def _add_legend(figure: Figure, groups: Sequence[Group], data: pd.DataFrame) -> None:
    shown = [group for group in groups if group.name in data["recipe"].to_numpy()]
    names = [_wrapped(group.name) for group in shown]
    lines = sum(name.count("\n") + 1 for name in names)
    figure.set_figheight(figure.get_figheight() + _INCHES_PER_LINE * lines)
    figure.legend(
        [Line2D([], [], color=g.colour) for g in shown], names, loc="outside lower center"
    )


def each_seed(groups: Sequence[Group], window: int) -> Iterator[Plot]:
    if not (played := [group for group in groups if any(len(r.episodes) for r in group.runs)]):
        return
    (figure, grid), tables = _panels(len(played), shared=True), []
    for group, axes in zip(played, grid, strict=True):
        opacity = max(len(group.runs) ** -0.35, 0.2)
        for run in (run for run in group.runs if len(run.episodes)):
            line = curves.thinned(curves.curve(run, curves.RETURN, "step", window).reset_index())
            axes.plot(line["step"], line["mean"], color=group.colour, linewidth=1, alpha=opacity)
            end = max([line["step"].iloc[-1], *run.progress["step"].tail(1)]), line["mean"].iloc[-1]
            axes.plot(*end, **_marker(run.ending, group.colour))
            tables.append(line.assign(recipe=group.name, seed=run.seed, ending=run.ending))
        axes.set_title(_wrapped(group.name))
    for axes in grid:
        _label(axes, "step", "training return")
    endings = list(dict.fromkeys(table["ending"].iloc[0] for table in tables))
    handles = [Line2D([], [], **_marker(ending, "grey")) for ending in endings]
    figure.legend(handles, endings, loc="outside lower center", ncols=len(endings))
    yield Plot("seeds", figure, pd.concat(tables))


def _marker(ending: str, colour: str) -> dict[str, Any]:
    face = colour if ending in ("solved", "failed") else "white"
    look = {"markerfacecolor": face, "markeredgecolor": "black", "markeredgewidth": 0.7}
    return {"marker": _MARKERS[ending], "markersize": 5, "linestyle": "", "zorder": 3, **look}


def median_runs(groups: Sequence[Group], window: int) -> Iterator[Plot]:
    """Draw three figures of each recipe's median run: its returns, its values and its policy."""
    for name, log, width, draw in (
        ("within-a-run", "episodes", 1, partial(_draw_returns, window)),
        ("values", "values", 1, _draw_values),
        ("map", "map", 2, _draw_map),
    ):
        having = ((g, [run for run in g.runs if len(getattr(run, log))]) for g in groups)
        if not (chosen := [(g, _median_run(runs, window)) for g, runs in having if runs]):
            continue
        (figure, grid), tables = _panels(width * len(chosen), columns=3 if width == 1 else 2), []
        for index, (group, run) in enumerate(chosen):
            for axes in (own := grid[index * width :][:width]):
                axes.set_title(_wrapped(f"{group.name}, seed {run.seed}"))
            tables.append(draw(run, group.colour, *own).assign(recipe=group.name, seed=run.seed))
        yield Plot(name, figure, pd.concat(tables))


def _median_run(runs: Sequence[RunLogs], window: int) -> RunLogs:
    """Return the run with the median final training return."""
    played = [run for run in runs if len(run.episodes)] or runs
    return sorted(played, key=lambda run: run.last_return(window))[len(played) // 2]


def _draw_returns(window: int, run: RunLogs, colour: str, axes: Any) -> pd.DataFrame:
    band = curves.thinned(curves.within_a_run(run, window))
    axes.fill_between(band["episode"], band["low"], band["high"], color=colour, alpha=0.2, lw=0)
    axes.plot(band["episode"], band["mean"], color=colour)
    _label(axes, "episode", "training return")
    return band


def _value_label(run: RunLogs) -> str:
    return f"max Q, in {'shaped' if shaping_keys(run.tables) else 'unscaled'} rewards"


def _draw_values(run: RunLogs, _: str, axes: Any) -> pd.DataFrame:
    stages = curves.thinned(run.values.drop_duplicates("step"), _STAGES)["step"]
    table = run.values[run.values["step"].isin(stages)]
    shades = colormaps["viridis"](np.linspace(0.85, 0, table["step"].nunique()))
    for (step, stage), shade in zip(table.groupby("step"), shades, strict=True):
        marker = "o" * (len(stage) == 1)
        axes.plot(stage["time"], stage["value"], color=shade, marker=marker, label=f"{step:,.0f}")
    axes.legend(title="trained for", loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1)
    axes.set(xlabel="step of the episode", ylabel=_value_label(run))
    return table


def _draw_map(run: RunLogs, _: str, left: Any, right: Any) -> pd.DataFrame:
    left.figure.colorbar(_cells(left, run.map, "value", cmap="viridis"), label=_value_label(run))
    actions = np.unique(run.map["action"]).astype(int)
    ranked = run.map.assign(rank=actions.searchsorted(run.map["action"]))
    palette = ListedColormap([colormaps["Set2"](action % 8) for action in actions])
    shown = _cells(right, ranked, "rank", cmap=palette, vmin=-0.5, vmax=len(actions) - 0.5)
    bar = right.figure.colorbar(shown, label="greedy action")
    bar.set_ticks(list(range(len(actions))), labels=list(map(str, actions)))
    if len(run.map) <= _MOST_LABELLED_CELLS:
        for x, y, value, action in run.map.itertuples(index=False):
            colour = "white" if value < run.map["value"].mean() else "black"
            left.text(x, y, f"{value:.2g}", ha="center", va="center", color=colour, size=7)
            right.text(x, y, str(action), ha="center", va="center")
    return run.map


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
    look |= {"shading": "nearest", "rasterized": True}
    return axes.pcolormesh(grid.columns, grid.index, grid, **look)
