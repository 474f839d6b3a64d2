"""`qtool experiment` and `qtool report`, and the progress display that `qtool tune` shares."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from os.path import expanduser
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

import typer
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from qtool.cli import flags
from qtool.cli.output import command, command_line
from qtool.errors import InputError
from qtool.experiments import planning, statistics
from qtool.experiments.executor import Executor
from qtool.experiments.experiment import Experiment, read_variants
from qtool.experiments.jobs import (
    EXPERIMENT,
    Job,
    Outcome,
    check_folder_is_for,
)
from qtool.extras import require_packages
from qtool.runs.folder import RunFolder
from qtool.runs.formatting import number
from qtool.runs.signals import SIGNALS

_PACKAGES = ("matplotlib", "pandas", "jinja2")
MOST_LIVE_ROWS = 8


def experiment(
    recipes: Annotated[
        list[str],
        typer.Argument(
            metavar="RECIPE...",
            help="TOML files, or shipped recipes.",
            autocompletion=flags.complete_recipe,
        ),
    ],
    seeds: Annotated[int, typer.Option(metavar="N", help="The recipe's seed and those after it.")],
    out: flags.Out,
    set_: flags.Set = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="Make a recipe of each value, to compare them.",
            autocompletion=flags.complete_assignment,
        ),
    ] = None,
    episodes: flags.Episodes = None,
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
    send: flags.Send = None,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Train recipes on many seeds, and say which is better."""
    with command(as_json=as_json) as output:
        folder, lines = Path(expanduser(out)), RunPrinter(output.console)
        variants = read_variants(recipes, flags.overrides(set_, {"backend": backend}), vary or [])
        if (runs := len(variants) * seeds) > planning.MAX_RUNS:
            raise InputError(f"That makes {runs:,} runs, and the limit is {planning.MAX_RUNS:,}.")
        for variant in variants:
            planning.seeds_of(variant, seeds)
        check_folder_is_for(EXPERIMENT, folder)
        executor = planning.make_executor(
            variants, runs=runs, jobs=jobs, scheduler=scheduler, send=send or []
        )
        with closing(executor), RunFolder(folder).locked():
            plan = Experiment(folder, variants, seeds, episodes)
            plan.warn_of_changed_code()
            waiting = [job for job in plan.in_order() if job.folder not in plan.outcomes]
            kept = f", {len(plan.outcomes):,} of them finished" if plan.outcomes else ""
            lines.say(
                (
                    f"{runs:,} {'run' if runs == 1 else 'runs'}{kept}, {executor.size} at a time",
                    "bold",
                )
            )
            with live_table(output.console, executor, partial(_overview, plan)) as draw:
                for job, outcome in executor.work(executor.tasks_for(waiting), draw):
                    if outcome:
                        plan.outcomes[job.folder] = outcome
                        lines.tell(job, outcome)
        plan.warn_of_changed_code()
        results = plan.results()
        headings, *rows = statistics.table_of(results)
        output.console.print(text_table(headings, rows))
        output.console.print(statistics.legend_of(results), style="dim", markup=False)
        for verdict in statistics.verdicts(results):
            lines.say(verdict)
        output.json({"out": str(folder), "episodes": plan.episodes, **asdict(results)})
        exit_if_stopped(lines, executor)
        lines.say(("Next  ", "dim"), (command_line("report", folder), "bold cyan"))
        if any(summary.failed for summary in results.recipes):
            raise typer.Exit(1)


def _overview(plan: Experiment) -> RenderableType:
    rows = []
    for name, jobs in list(plan.jobs.items())[:MOST_LIVE_ROWS]:
        outcomes = plan.outcomes_of(name).values()
        scores = [outcome.score for outcome in outcomes if outcome.score is not None]
        mean = number(fmean(scores)) if scores else "-"
        rows.append([name, f"{len(scores)} of {len(jobs)}", mean, str(len(outcomes) - len(scores))])
    rows += [[f"and {len(plan.jobs) - len(rows):,} more"]] * (len(plan.jobs) > len(rows))
    return text_table(["recipe", "finished", "mean score", "failed"], rows)


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Runs, experiments, or folders that hold some."),
    ],
    file_format: Annotated[
        Literal["png", "svg", "pdf"], typer.Option("--format", help="Of the figures' files.")
    ] = "png",
    window: Annotated[
        int | None,
        typer.Option(min=1, max=1_000_000, metavar="N", help="The episodes of a moving mean."),
    ] = None,
) -> None:
    """Draw figures and one `report.html`, in the first DIR."""
    with command(as_json=False) as output:
        require_packages("`qtool report`", {name: name for name in _PACKAGES})
        from qtool.reports.logs import find_groups

        places = [Path(expanduser(folder)) for folder in folders]
        groups = find_groups(places)
        with output.console.status("Drawing"):
            from qtool.reports.page import write_report

            page, figures = write_report(groups, places[0], file_format=file_format, window=window)
        runs = sum(len(group.runs) for group in groups)
        for line in (
            Text(f"{figures} figures of {runs:,} {'run' if runs == 1 else 'runs'}", style="bold"),
            Text.assemble(
                ("Files  ", "dim"), f"{page.with_name('figures')} (each with its data as CSV)"
            ),
            Text.assemble(("Open   ", "dim"), (str(page), "bold cyan")),
        ):
            output.console.print(line, soft_wrap=True)


def text_table(headings: Sequence[str], rows: Iterable[Sequence[RenderableType]]) -> Table:
    """The first column is a name, which is what folds on a narrow terminal."""
    table = Table(box=box.SIMPLE_HEAD, header_style="dim", pad_edge=False, collapse_padding=True)
    table.add_column(Text(headings[0]), overflow="fold", style="bold")
    for heading in headings[1:]:
        table.add_column(Text(heading), justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


@contextmanager
def live_table(
    console: Console, executor: Executor, overview: Callable[[], RenderableType]
) -> Iterator[Callable[[], None]]:
    """A function that draws the overview anew, above the runs that are under way."""
    if not console.is_terminal or console.is_dumb_terminal:
        yield lambda: None
        return
    with Live(console=console, auto_refresh=False, transient=True) as live:
        yield lambda: live.update(Group(overview(), _running(executor)), refresh=True)


def _running(executor: Executor) -> RenderableType:
    runs = list(executor.running.values())
    rows: list[list[RenderableType]] = [
        [
            f"{job.name}, seed {job.seed}",
            ProgressBar(total=1, completed=seen.done, width=16, complete_style="cyan"),
            f"{seen.steps:,}" if seen.steps else "starting",
            "-" if seen.mean_return is None else number(seen.mean_return),
        ]
        for job, seen in runs[:MOST_LIVE_ROWS]
    ]
    rows += [[f"and {len(runs) - len(rows):,} more"]] * (len(runs) > len(rows))
    return text_table(
        ["saving" if executor.stop_reason else "under way", "", "steps", "mean return"], rows
    )


class RunPrinter:
    """A line for each run that ends. A warning that every seed gives is shown once."""

    def __init__(self, console: Console) -> None:
        self._console, self._warned = console, set[str]()

    def tell(self, job: Job, outcome: Outcome) -> None:
        label = f"{job.name}, seed {job.seed}"
        if outcome.score is None:
            self.say((f"{label} failed: ", "bold red"), f"{outcome.error}\n  See {job.folder}")
        else:
            solved = f", solved at {outcome.solved_at_step:,}" if outcome.solved_at_step else ""
            self.say(
                f"{label}: score {number(outcome.score)} after {outcome.steps:,} steps{solved}"
            )
        for warning in outcome.warnings:
            if (kind := warning.translate(dict.fromkeys(b"0123456789"))) not in self._warned:
                self._warned.add(kind)
                self.say(("warning: ", "bold yellow"), f"{label}: {warning}")

    def say(self, *parts: str | tuple[str, str]) -> None:
        self._console.print(Text.assemble(*parts), soft_wrap=True)


def exit_if_stopped(lines: RunPrinter, executor: Executor) -> None:
    if executor.stop_reason:
        lines.say(("Stopped and saved. ", "bold"), "The same command goes on from here.")
        raise typer.Exit(128 + SIGNALS[executor.stop_reason])
