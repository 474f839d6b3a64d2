"""Summarise and compare the scores of several seeds, in numbers and in words."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, median
from typing import Any

import numpy as np
import scipy  # it imports scipy.stats, which is slow, only on first use

from qtool.errors import InputError
from qtool.experiments.jobs import Outcome, has_a_goal
from qtool.plugin import Environment, registry
from qtool.runs.formatting import number

CONFIDENCE = 0.95
FEWEST_SEEDS = 5
"""With fewer seeds, even the range of all scores misses the true median over 10% of the time."""
ENOUGH_SEEDS = 10
"""With this many seeds, the interval's coverage is close to the stated 95%."""
_RESAMPLES = 10_000
_MOST_PERMUTED = 200
_MOST_COMPARED_IN_ALL_PAIRS = 6


def interval(scores: Sequence[float], resamples: int = _RESAMPLES) -> tuple[float, float] | None:
    """Return the percentile bootstrap interval of the IQM, or None for a single score."""
    if len(scores) < 2:
        return None
    with warnings.catch_warnings(action="ignore"):  # SciPy warns if all scores are equal
        found = scipy.stats.bootstrap(
            (np.sort(scores),),
            lambda drawn, axis: scipy.stats.trim_mean(drawn, 0.25, axis=axis),
            confidence_level=CONFIDENCE,
            n_resamples=resamples,
            batch=max(10**6 // len(scores), 1),
            method="percentile",
            rng=0,
        )
    return float(found.confidence_interval.low), float(found.confidence_interval.high)


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The statistics of one recipe's runs. A statistic is None if there is no data for it."""

    name: str
    seeds: list[int]
    """The seeds of the runs that have a score."""
    scores: list[float]
    mean: float | None
    iqm: float | None
    """The interquartile mean, without the lowest and the highest quarter of the scores."""
    interval: tuple[float, float] | None
    solved: float | None
    """The share of the ended runs, failed ones included, that met the recipe's goal, if any."""
    steps_to_solve: float | None
    """The median over the runs, in which an unsolved run counts as infinite."""
    episodes_to_solve: float | None
    failed: int
    unfinished: int
    too_few_seeds: bool
    info: dict[str, float]
    """The mean of each `info` number, over the runs that have it."""
    cut_off: float
    """The share of the scored episodes that a time limit cut off."""
    changed: list[int]
    """The seeds of the scored runs whose settings `qtool resume` has changed."""


def summarise(
    name: str, outcomes: dict[int, Outcome], *, has_goal: bool, unfinished: int = 0
) -> Summary:
    scores = {seed: o.score for seed, o in sorted(outcomes.items()) if o.score is not None}
    values, runs = list(scores.values()), list(outcomes.values())
    return Summary(
        name=name,
        seeds=list(scores),
        scores=values,
        mean=fmean(values) if values else None,
        iqm=float(scipy.stats.trim_mean(values, 0.25)) if values else None,
        interval=interval(values),
        solved=fmean(o.solved_at_step is not None for o in runs) if has_goal and runs else None,
        steps_to_solve=_median_to_solve([o.solved_at_step for o in runs]),
        episodes_to_solve=_median_to_solve([o.solved_at_episode for o in runs]),
        failed=sum(o.error is not None for o in runs),
        unfinished=unfinished,
        too_few_seeds=len(values) < FEWEST_SEEDS,
        info=mean_info(runs),
        cut_off=sum(o.cut_off for o in runs) / max(sum(len(o.returns) for o in runs), 1),
        changed=[seed for seed in scores if outcomes[seed].changes],
    )


def mean_info(runs: Sequence[Outcome]) -> dict[str, float]:
    names = dict.fromkeys(name for run in runs for name in run.info)
    return {name: fmean(run.info[name] for run in runs if name in run.info) for name in names}


def _median_to_solve(counts: list[int | None]) -> float | None:
    middle = median([math.inf if count is None else count for count in counts] or [math.inf])
    return None if math.isinf(middle) else middle


@dataclass(frozen=True)
class Comparison:
    first: str
    second: str
    probability: float
    """The chance that a run of `first` scores above a run of `second`. A tie counts half."""
    p_value: float
    """The two-sided Mann-Whitney p-value, before any correction."""
    is_clear: bool
    """Whether the difference is significant at 5% after the Benjamini-Hochberg correction."""


def compare(groups: Sequence[Sequence[Summary]]) -> list[Comparison]:
    """Compare all pairs within each group or, in a large group, the best with each other one."""
    pairs: list[tuple[Summary, Summary]] = []
    possible = 0
    for group in groups:
        ranked = sorted((s for s in group if s.scores), key=lambda s: -(s.iqm or 0))
        possible += math.comb(len(ranked), 2)
        is_few = len(ranked) <= _MOST_COMPARED_IN_ALL_PAIRS
        pairs += combinations(ranked, 2) if is_few else [(ranked[0], s) for s in ranked[1:]]
    tests = [_rank_test(first.scores, second.scores) for first, second in pairs]
    # The best recipe was picked after seeing the scores, so correct for the untested pairs too.
    p_values = [p for _, p in tests] + [1.0] * (possible - len(tests))
    corrected = scipy.stats.false_discovery_control(p_values)[: len(tests)] if tests else []
    return [
        Comparison(first.name, second.name, *test, is_clear=bool(level < 1 - CONFIDENCE))
        for (first, second), test, level in zip(pairs, tests, corrected, strict=True)
    ]


def _rank_test(first: list[float], second: list[float]) -> tuple[float, float]:
    both = np.array(first + second)
    wins, p_value = scipy.stats.mannwhitneyu(first, second)
    # With ties, SciPy's normal approximation gives false positives on few seeds.
    if min(len(first), len(second)) == 1:
        (alone,) = min(first, second, key=len)
        p_value = min(2 * np.mean(both <= alone), 2 * np.mean(both >= alone), 1)
    elif len(set(both)) < len(both) <= _MOST_PERMUTED:
        p_value = scipy.stats.mannwhitneyu(
            first, second, method=scipy.stats.PermutationMethod(rng=0)
        ).pvalue
    return float(wins) / (len(first) * len(second)), float(np.nan_to_num(p_value, nan=1))


@dataclass(frozen=True)
class Results:
    recipes: list[Summary]
    comparisons: list[Comparison]


def results_of(variants: dict[str, tuple[dict[str, Any], dict[int, Outcome], int]]) -> Results:
    """Summarise each recipe, and compare those that share an environment.

    `variants` maps a recipe's name to its tables, its outcomes by seed and its number of runs.
    """
    summaries, by_environment = [], dict[str, list[Summary]]()
    for name, (tables, outcomes, runs) in variants.items():
        has_goal, unfinished = has_a_goal(tables), runs - len(outcomes)
        summaries.append(summarise(name, outcomes, has_goal=has_goal, unfinished=unfinished))
        env = tables["env"] | tables["eval"].get("env", {})
        by_environment.setdefault(environment_of(env), []).append(summaries[-1])
    return Results(summaries, compare(list(by_environment.values())))


def environment_of(env: dict[str, Any]) -> str:
    """Name the environment of an [env] table. A user's file is not imported for that."""
    with suppress(InputError):
        return registry.find("environments", str(env.get("kind"))).plugin.task_name(env)
    return Environment.task_name(env)


def table_of(results: Results) -> list[list[str]]:
    """Return a row of headings and a row per recipe, without the columns that are all empty."""
    rows = [_cells(summary) for summary in results.recipes]
    used = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return [used, *([row[heading] or "-" for heading in used] for row in rows)]


def _cells(summary: Summary) -> dict[str, str]:
    def cell(value: float | None) -> str:
        return "" if value is None else number(value)

    return {
        "recipe": summary.name,
        "seeds": str(len(summary.scores)),
        "mean": cell(summary.mean),
        "IQM": cell(summary.iqm),
        "95% interval": " to ".join(map(number, summary.interval or ())),
        "solved": "" if summary.solved is None else f"{summary.solved:.0%}",
        "steps": cell(summary.steps_to_solve),
        "episodes": cell(summary.episodes_to_solve),
        "cut off": _percent(summary.cut_off) if summary.cut_off else "",
        "failed": str(summary.failed or ""),
    }


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def legend_of(results: Results) -> str:
    legend = "A score is a fresh evaluation of best.keras. The interval is that of the IQM."
    if any(summary.steps_to_solve for summary in results.recipes):
        legend += " Steps and episodes are the medians until solved."
    if any(summary.cut_off for summary in results.recipes):
        legend += " Cut off is the share of the scored episodes that a time limit ended."
    return legend


def cautions(summary: Summary) -> Iterator[str]:
    if seeds := ", ".join(map(str, summary.changed)):
        yield (
            f"{summary.name}: `qtool resume` gave seed {seeds} other settings than the recipe's, "
            "so the runs differ in more than the seed."
        )


def verdicts(results: Results) -> Iterator[str]:
    seeds = {summary.name: len(summary.scores) for summary in results.recipes}
    for found in results.comparisons:
        first, second, p = found.first, found.second, f"p = {found.p_value:.2g}"
        among = f", among {len(results.comparisons)} comparisons" * (found.p_value < 1 - CONFIDENCE)
        yield (
            f"{first} beats {second} with probability {found.probability:.2f}: a clear difference "
            f"({p})."
            if found.is_clear
            else f"{first} won {found.probability:.0%} of the pairs of runs against {second}. "
            f"With {seeds[first]} and {seeds[second]} seeds, that could be chance ({p}{among})."
        )
    for summary in results.recipes:
        yield from cautions(summary)
    if any(summary.too_few_seeds and summary.scores for summary in results.recipes):
        yield (
            f"Under {FEWEST_SEEDS} seeds are too few to tell how good a recipe is: the interval "
            f"misses far more often than 1 time in 20. Aim for {ENOUGH_SEEDS}."
        )
    elif any(0 < len(summary.scores) < ENOUGH_SEEDS for summary in results.recipes):
        yield f"With under {ENOUGH_SEEDS} seeds the interval is somewhat too narrow."
    if unfinished := sum(summary.unfinished for summary in results.recipes):
        yield f"Unfinished runs: {unfinished:,}. The runs that end first are often the best ones."
    if any(summary.failed for summary in results.recipes):
        yield "Failed runs have no score, so their recipe may look better than it is."
