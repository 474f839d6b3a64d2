"""An experiment's results in words, the same for the terminal and for the report."""

from collections.abc import Iterator

from qtool.experiments.experiment import Results
from qtool.experiments.statistics import ENOUGH_SEEDS, FEWEST_SEEDS, Summary
from qtool.runs.formatting import number

HEADINGS = (
    "recipe",
    "seeds",
    "mean",
    "IQM",
    "95% interval",
    "solved",
    "steps",
    "episodes",
    "failed",
)


def table_of(results: Results) -> list[list[str]]:
    """Headings and rows, without the columns that no recipe has anything in."""
    rows = [list(HEADINGS), *map(_cells, results.recipes)]
    used = [index for index in range(len(HEADINGS)) if any(row[index] for row in rows[1:])]
    return [[row[index] or "-" for index in used] for row in rows]


def _cells(summary: Summary) -> list[str]:
    def figure(value: float | None) -> str:
        return "" if value is None else number(value)

    return [
        summary.name,
        str(len(summary.scores)),
        figure(summary.mean),
        figure(summary.iqm),
        " to ".join(map(number, summary.interval or ())),
        "" if summary.solved is None else f"{summary.solved:.0%}",
        figure(summary.steps_to_solve),
        figure(summary.episodes_to_solve),
        str(summary.failed or ""),
    ]


def legend_of(results: Results) -> str:
    legend = "A score is a fresh evaluation of best.keras. The interval is the IQM's."
    if any(summary.steps_to_solve for summary in results.recipes):
        legend += " Steps and episodes are the medians until solved."
    return legend


def verdicts(results: Results) -> Iterator[str]:
    for comparison in results.comparisons:
        verdict = "a clear difference" if comparison.is_clear else "too few seeds to tell"
        yield (
            f"{comparison.first} beats {comparison.second} with probability "
            f"{comparison.probability:.2f}: {verdict} (p = {comparison.p_value:.2g})."
        )
    if any(summary.too_few_seeds and summary.scores for summary in results.recipes):
        yield (
            f"Under {FEWEST_SEEDS} seeds are too few to tell how good a recipe is: the interval "
            f"misses far more often than 1 time in 20. Aim for {ENOUGH_SEEDS}."
        )
    elif any(0 < len(summary.scores) < ENOUGH_SEEDS for summary in results.recipes):
        yield f"With under {ENOUGH_SEEDS} seeds the interval is somewhat too narrow."
    if unfinished := sum(summary.unfinished for summary in results.recipes):
        yield f"Runs not over yet: {unfinished:,}. Those that end first are often the best."
    if any(summary.failed for summary in results.recipes):
        yield "Failed runs have no score, which may flatter their recipe."
