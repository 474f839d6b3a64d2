"""What the figures share: their look, and the record that carries one."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from qtool.reports.finding import Group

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


@dataclass(frozen=True, kw_only=True)
class Plate:
    name: str
    """Of its files."""
    section: str
    figure: Figure
    data: pd.DataFrame


def single(extra_height: float = 0) -> tuple[Figure, Any]:
    figure = Figure((_WIDTH, _HEIGHT + extra_height), layout="constrained")
    return figure, figure.subplots()


def panels(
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


def label(axes: Any, axis: str, quantity: str) -> None:
    axes.set(xlabel=AXES[axis], ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if axes.get_xlim()[1] >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def folded(name: str, width: int = 48) -> str:
    printable = "".join(c if c.isprintable() else "?" for c in name)
    return textwrap.fill(printable, width, max_lines=3, placeholder="…")


def coloured(groups: Sequence[Group]) -> Iterator[tuple[Group, str]]:
    return zip(groups, COLOURS, strict=False)
