"""The numbers of the figures, as tables."""

from collections.abc import Sequence
from statistics import median

import numpy as np
import pandas as pd

from qtool.reports.logs import RunLogs

POINTS = 300
BAND = (10, 90)
"""Percentiles."""
_STAGES = 5


def usual_window(runs: Sequence[RunLogs]) -> int:
    """The recipes' own, unless that would flatten most of a short run."""
    own = min(run.tables["train"].get("window_episodes", 100) for run in runs)
    return min(own, max(int(median(len(run.episodes) for run in runs)) // 10, 1))


def within_a_run(run: RunLogs, window: int) -> pd.DataFrame:
    """The mean and the band of the returns in the window that ends at each episode."""
    moving = run.episodes["return"].rolling(window, min_periods=1)
    low, high = (moving.quantile(percent / 100) for percent in BAND)
    return run.episodes[["step", "episode", "seconds"]].assign(
        mean=moving.mean(), low=low, high=high
    )


def curve(run: RunLogs, metric: str, axis: str, window: int) -> pd.Series:
    """A metric by an axis, which is the index. Of equal places on the axis, the last counts."""
    if metric == "return":
        log = run.episodes.assign(mean=run.episodes["return"].rolling(window, min_periods=1).mean())
    else:
        log = run.evaluations if metric == "evaluation" else run.progress
    column = "mean" if metric in ("return", "evaluation") else metric
    if column not in log:
        return pd.Series(dtype=float)
    return log.dropna(subset=column).groupby(axis)[column].last()


def across_seeds(runs: Sequence[RunLogs], metric: str, axis: str, window: int) -> pd.DataFrame:
    """Their mean and their band. A run that has ended keeps its last value: were it dropped, the
    runs that stop once they are good would leave a curve of the worst."""
    curves = [(found, run) for run in runs if len(found := curve(run, metric, axis, window))]
    if not curves:
        return pd.DataFrame()
    ends = np.array([found.index[-1] for found, _ in curves])
    places = np.unique(np.concatenate([found.index for found, _ in curves]))
    if len(places) > POINTS:
        places = np.linspace(places[0], places[-1], POINTS)
    values = pd.DataFrame(
        np.interp(places, found.index, found, np.nan, None if run.has_ended else np.nan)
        for found, run in curves
    )
    low, high = (values.quantile(percent / 100) for percent in BAND)
    going = (places[:, None] <= ends).sum(axis=1)
    columns = {"mean": values.mean(), "low": low, "high": high, "runs": values.count()}
    return pd.DataFrame({axis: places, **columns, "runs_going": going})


def thinned(table: pd.DataFrame) -> pd.DataFrame:
    """At most POINTS rows, with the first and the last."""
    return table.iloc[np.linspace(0, len(table) - 1, min(len(table), POINTS)).round().astype(int)]


def typical(runs: Sequence[RunLogs], window: int) -> RunLogs:
    """The middle one by its last training returns."""
    played = [run for run in runs if len(run.episodes)] or runs
    ranked = sorted(played, key=lambda run: run.episodes["return"].tail(window).mean())
    return ranked[len(ranked) // 2]


def values_at_stages(run: RunLogs) -> pd.DataFrame:
    steps = run.values["step"].unique()
    chosen = steps[np.linspace(0, len(steps) - 1, min(len(steps), _STAGES)).round().astype(int)]
    return run.values[run.values["step"].isin(chosen)]
