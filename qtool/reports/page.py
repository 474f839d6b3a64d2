"""Write the figures, their data and report.html."""

import base64
import io
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd

from qtool.errors import InputError, warn
from qtool.experiments import statistics
from qtool.experiments.keeping import write_files
from qtool.experiments.statistics import Results, results_of
from qtool.recipe.inline import inline_toml
from qtool.recipe.recipe import differences
from qtool.recipe.sources import value_at
from qtool.reports import curves, notes, plots
from qtool.reports.logs import Group
from qtool.reports.plots import Plot
from qtool.runs.atomic import WriteError

_PAGE = "report.html"
_DOTS_PER_INCH = 200
_CSS_PIXELS_PER_INCH = 92
_FORMULA = re.compile(r"^(?=[=+\-@\t\r])")


def write_report(
    groups: Sequence[Group], folder: Path, *, file_format: str, window: int | None
) -> tuple[Path, int]:
    """Write the report into `folder`. Return the page's path and the number of figures."""
    results = results_of(
        {g.name: (g.tables, g.outcomes, len(g.seeds - g.stale_seeds)) for g in groups}
    )
    if has_trials := any(group.is_of_a_study for group in groups):
        results = replace(results, comparisons=[])
    runs = [run for group in groups for run in group.runs]
    window = window or curves.default_window(runs)
    drawn, sections = _best_groups(groups, results, window), dict[str, list[dict[str, Any]]]()
    differing = _differing(groups)
    is_wide = len(differing[0]) > len(differing)  # then it is transposed, to fit the page
    files = {"figures/differences.csv": _csv(pd.DataFrame(differing[1:], columns=differing[0]))}
    with matplotlib.rc_context(plots.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for plot in chain(
            plots.scores(drawn, {summary.name: summary for summary in results.recipes}),
            plots.learning_curves(drawn, window),
            plots.own_metrics(drawn, window),
            plots.each_seed(drawn, window),
            plots.median_runs(drawn, window),
        ):
            section = sections.setdefault(plot.name.partition("-by-")[0], [])
            section.append(_render(plot, file_format, files))
    for message in (stale := list(notes.stale_scores(groups))):
        warn(message)
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    html = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        title=folder.resolve().name,
        groups=groups,
        runs=runs,
        environments=notes.environments(groups),
        stale=stale,
        diagnoses=list(notes.diagnoses(groups)),
        units=notes.units_of_values(drawn),
        has_trials=has_trials,
        drawn=len(drawn),
        scores=statistics.table_of(results) if any(g.outcomes for g in groups) else None,
        legend=statistics.legend_of(results),
        verdicts=list(statistics.verdicts(results)),
        differing=list(zip(*differing, strict=True)) if is_wide else differing,
        sections=sections,
        window=window,
        band=curves.BAND,
        max_panels=plots.MAX_PANELS,
    )
    try:
        write_files(folder, files | {_PAGE: html.encode(errors="replace")})
    except WriteError as error:
        raise InputError(f"{error} The report goes into the first DIR.") from error
    return folder / _PAGE, sum(map(len, sections.values()))


def _best_groups(groups: Sequence[Group], results: Results, window: int) -> list[Group]:
    """Give each colour to one of the best recipes, by objective, score or training return."""

    def merit(index: int) -> tuple[float, bool, float]:
        iqm, runs = results.recipes[index].iqm, groups[index].runs
        last = pd.Series([run.last_return(window) for run in runs], dtype=float)
        score = iqm if iqm is not None else max(-1e308, last.mean())
        return groups[index].merit, iqm is not None, score

    best = sorted(range(len(groups)), key=merit)[-len(plots.COLOURS) :]
    return [replace(groups[i], colour=c) for i, c in zip(sorted(best), plots.COLOURS, strict=False)]


def _render(plot: Plot, file_format: str, files: dict[str, bytes]) -> dict[str, Any]:
    """Add a figure and its data to `files`. Return what the page needs to embed it."""
    images = {kind: io.BytesIO() for kind in ("png", file_format)}
    for kind, image in images.items():
        plot.figure.savefig(image, format=kind, dpi=_DOTS_PER_INCH)
    first = [name for name in ("metric", "recipe", "seed") if name in plot.data]
    files[f"figures/{plot.name}.{file_format}"] = images[file_format].getvalue()
    files[f"figures/{plot.name}.csv"] = _csv(plot.data[[*first, *plot.data.columns.drop(first)]])
    png = images["png"]
    width = round(plot.figure.get_figwidth() * _CSS_PIXELS_PER_INCH)
    return {"name": plot.name, "png": base64.b64encode(png.getvalue()).decode(), "width": width}


def _csv(table: pd.DataFrame) -> bytes:
    """Format a table. A name that a spreadsheet would run as a formula gets an apostrophe."""
    names = table.filter(["metric", "recipe"]).astype(str)
    table = table.assign(**{k: names[k].str.replace(_FORMULA, "'", regex=True) for k in names})
    return table.to_csv(index=False, float_format="%.8g", lineterminator="\n").encode(
        errors="replace"
    )


def _differing(groups: Sequence[Group]) -> list[list[str]]:
    """Tabulate the settings in which the recipes differ: headings, then a row per recipe."""
    first = groups[0].tables
    keys = list(dict.fromkeys(key for group in groups for key in differences(first, group.tables)))

    def cell(tables: dict[str, Any], key: str) -> str:
        return "" if (value := value_at(tables, key)) is None else inline_toml(value)

    return [["recipe", *keys], *([g.name, *(cell(g.tables, key) for key in keys)] for g in groups)]
