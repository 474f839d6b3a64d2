"""Figures of what an agent has learned."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from qtool.reports import curves, drawing
from qtool.reports.drawing import Plate, folded
from qtool.reports.finding import Group
from qtool.reports.logs import RunLogs

_MOST_LABELLED_CELLS = 100


def _typical_runs(groups: Sequence[Group], log: str, window: int) -> list[tuple[Group, RunLogs]]:
    having = ((group, [run for run in group.runs if len(getattr(run, log))]) for group in groups)
    return [(group, curves.typical(runs, window)) for group, runs in having if runs]


def values(groups: Sequence[Group], window: int) -> Iterator[Plate]:
    if not (runs := _typical_runs(groups, "values", window)):
        return
    (figure, panels), tables = drawing.panels(len(runs)), []
    for (group, run), axes in zip(runs, panels, strict=True):
        table = curves.values_at_stages(run)
        shades = colormaps["viridis"](np.linspace(0.85, 0, table["step"].nunique()))
        for (step, stage), shade in zip(table.groupby("step"), shades, strict=True):
            marker = "o" * (len(stage) == 1)
            axes.plot(
                stage["time"], stage["value"], color=shade, marker=marker, label=f"{step:,.0f}"
            )
        axes.legend(title="trained for", loc="center left", bbox_to_anchor=(1, 0.5), handlelength=1)
        title = folded(f"{group.name}, seed {run.seed}")
        axes.set(title=title, xlabel="step of the episode", ylabel="value, max Q")
        tables.append(table.assign(recipe=group.name, seed=run.seed))
    yield Plate(name="values", section="values", figure=figure, data=pd.concat(tables))


def maps(groups: Sequence[Group], window: int) -> Iterator[Plate]:
    if not (runs := _typical_runs(groups, "map", window)):
        return
    figure, panels = drawing.panels(2 * len(runs), columns=2)
    for (group, run), left, right in zip(runs, panels[::2], panels[1::2], strict=True):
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
            axes.set_title(folded(f"{group.name}, seed {run.seed}"))
    data = pd.concat(run.map.assign(recipe=group.name, seed=run.seed) for group, run in runs)
    yield Plate(name="map", section="map", figure=figure, data=data)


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
