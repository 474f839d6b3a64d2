"""Compute the tables of numbers that the figures show."""

from collections.abc import Sequence
from statistics import median

import numpy as np
import pandas as pd

from qtool.reports.logs import RunLogs

POINTS = 300
BAND = (10, 90)
"""The percentiles at the edges of a shaded band."""
_ENDED = ("solved", "finished")

Metric = tuple[str, str]
"""A log, by its name in `RunLogs`, and one of its columns."""
RETURN = ("episodes", "return")


def default_window(runs: Sequence[RunLogs]) -> int:
    """Return the recipes' `train.window_episodes`, but at most a tenth of the median run."""
    own = min(run.tables["train"].get("window_episodes", 100) for run in runs)
    return min(own, max(int(median(len(run.episodes) for run in runs)) // 10, 1))


def within_a_run(run: RunLogs, window: int) -> pd.DataFrame:
    """Return the moving mean and the moving percentiles of one run's returns."""
    moving = run.episodes["return"].rolling(window, min_periods=1)
    low, high = (moving.quantile(percent / 100) for percent in BAND)
    axes = run.episodes[["step", "episode", "seconds"]]
    return axes.assign(mean=moving.mean(), low=low, high=high)


def curve(run: RunLogs, metric: Metric, axis: str, window: int) -> pd.Series:
    """Return a metric indexed by an axis. A metric of episodes is smoothed over `window`."""
    log, column = getattr(run, metric[0]), metric[1]
    if column not in log:
        return pd.Series(dtype=float)
    values = pd.to_numeric(log[column], errors="coerce").where(np.isfinite)
    if metric[0] == "episodes":
        values = values.rolling(window, min_periods=1).mean()
    return values.groupby(log[axis]).last().dropna().rename("mean")


def across_seeds(runs: Sequence[RunLogs], metric: Metric, axis: str, window: int) -> pd.DataFrame:
    """Return the mean and the percentiles of a metric over several runs.

    A run that has ended keeps its last value. Otherwise runs that stop early because they are good
    would drop out, and the curve would show only the worst.
    """
    curves = [(found, run) for run in runs if len(found := curve(run, metric, axis, window))]
    if not curves:
        return pd.DataFrame()
    ends = np.array([found.index[-1] for found, _ in curves])
    points = np.unique(np.concatenate([found.index for found, _ in curves]))
    if len(points) > POINTS:
        points = np.linspace(points[0], points[-1], POINTS)
    values = pd.DataFrame(
        np.interp(points, found.index, found, np.nan, None if run.ending in _ENDED else np.nan)
        for found, run in curves
    )
    low, high = (values.quantile(percent / 100) for percent in BAND)
    going = (points[:, None] <= ends).sum(axis=1)
    columns = {"mean": values.mean(), "low": low, "high": high, "runs": values.count()}
    return pd.DataFrame({axis: points, **columns, "runs_going": going})


def thinned(table: pd.DataFrame, most: int = POINTS) -> pd.DataFrame:
    """Pick at most `most` evenly spaced rows, including the first and the last."""
    return table.iloc[np.linspace(0, len(table) - 1, min(len(table), most)).round().astype(int)]
