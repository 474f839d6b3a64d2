"""Writing the figures, their data and report.html."""

import base64
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd

from qtool.errors import InputError
from qtool.experiments import statistics
from qtool.experiments.statistics import Results, results_of
from qtool.recipe.inline import inline_toml
from qtool.recipe.recipe import differences
from qtool.reports import curves, plots
from qtool.reports.logs import Group
from qtool.reports.plots import Plot
from qtool.runs.atomic import WriteError, replacing, writing

_DOTS_PER_INCH = 200
_CSS_PIXELS_PER_INCH = 92
_FORMULA = re.compile(r"^(?=[=+\-@\t\r])")


def write_report(
    groups: Sequence[Group], folder: Path, *, file_format: str, window: int | None
) -> tuple[Path, int]:
    """The page, and how many figures it has."""
    results = results_of({g.name: (g.tables, g.outcomes, len(g.seeds)) for g in groups})
    if has_trials := any(group.is_of_a_study for group in groups):
        results = replace(results, comparisons=[])
    runs = [run for group in groups for run in group.runs]
    window = window or curves.usual_window(runs)
    drawn, sections = _those_to_draw(groups, results, window), dict[str, list[dict[str, Any]]]()
    differing = _differing(groups)
    try:
        with writing(figures := folder / "figures"):
            figures.mkdir(exist_ok=True)
        with matplotlib.rc_context(plots.STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            for plot in _plots(drawn, results, window):
                sections.setdefault(plot.section, []).append(_save(plot, figures, file_format))
        _write_csv(pd.DataFrame(differing[1:], columns=differing[0]), figures / "differences.csv")
        template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
        html = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
            title=folder.resolve().name,
            groups=groups,
            runs=runs,
            has_trials=has_trials,
            drawn=len(drawn),
            scores=statistics.table_of(results) if any(g.outcomes for g in groups) else None,
            legend=statistics.legend_of(results),
            verdicts=list(statistics.verdicts(results)),
            differing=_upright(differing),
            sections=sections,
            window=window,
            band=curves.BAND,
        )
        with replacing(page := folder / "report.html") as partial:
            partial.write_text(html, encoding="utf-8", errors="replace")
    except WriteError as error:
        raise InputError(f"{error} The report goes into the first DIR.") from error
    return page, sum(map(len, sections.values()))


def _those_to_draw(groups: Sequence[Group], results: Results, window: int) -> list[Group]:
    """As many as there are colours: those of the best scores, or else training returns."""

    def merit(index: int) -> tuple[bool, float]:
        iqm, runs = results.recipes[index].iqm, groups[index].runs
        last = pd.Series([run.episodes["return"].tail(window).mean() for run in runs], dtype=float)
        return iqm is not None, iqm if iqm is not None else max(-1e308, last.mean())

    best = sorted(range(len(groups)), key=merit)[-len(plots.COLOURS) :]
    return [groups[index] for index in sorted(best)]


def _plots(groups: Sequence[Group], results: Results, window: int) -> Iterator[Plot]:
    return chain(
        plots.scores(groups, {summary.name: summary for summary in results.recipes}),
        plots.by_every_axis(groups, window),
        plots.each_seed(groups, window),
        plots.within_a_run(groups, window),
        plots.values(groups, window),
        plots.maps(groups, window),
    )


def _save(plot: Plot, folder: Path, file_format: str) -> dict[str, Any]:
    """What the page needs of it."""
    plot.figure.savefig(png := io.BytesIO(), format="png", dpi=_DOTS_PER_INCH)
    with replacing(folder / f"{plot.name}.{file_format}") as partial:
        if file_format == "png":
            partial.write_bytes(png.getvalue())
        else:
            plot.figure.savefig(partial, dpi=_DOTS_PER_INCH)
    first = [name for name in ("recipe", "seed") if name in plot.data]
    _write_csv(plot.data[[*first, *plot.data.columns.drop(first)]], folder / f"{plot.name}.csv")
    width = round(plot.figure.get_figwidth() * _CSS_PIXELS_PER_INCH)
    return {"name": plot.name, "png": base64.b64encode(png.getvalue()).decode(), "width": width}


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    """A name that a spreadsheet would take for a formula gets the apostrophe that makes it text."""
    table = table.assign(recipe=table["recipe"].astype(str).str.replace(_FORMULA, "'", regex=True))
    with replacing(path) as partial:
        table.to_csv(
            partial, index=False, float_format="%.8g", lineterminator="\n", errors="replace"
        )


def _upright(table: list[list[str]]) -> list[list[str]]:
    """A page has more room downwards."""
    return table if len(table) >= len(table[0]) else [list(row) for row in zip(*table, strict=True)]


def _differing(groups: Sequence[Group]) -> list[list[str]]:
    """Headings, and a row for each recipe, of the keys in which any two differ."""
    first = groups[0].tables
    keys = list(dict.fromkeys(key for group in groups for key in differences(first, group.tables)))

    def cell(tables: Any, key: str) -> str:
        for part in key.split("."):
            if not (isinstance(tables, dict) and part in tables):
                return ""
            tables = tables[part]
        return inline_toml(tables)

    return [["recipe", *keys], *([g.name, *(cell(g.tables, key) for key in keys)] for g in groups)]
