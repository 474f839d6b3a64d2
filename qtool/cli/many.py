"""What `experiment` and `tune` share: their flags, their live table, and how they end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from qtool.experiments.crew import Crew
from qtool.experiments.jobs import Job, Outcome
from qtool.experiments.planning import MAX_JOBS
from qtool.runs.formatting import number
from qtool.runs.signals import SIGNALS

MOST_LIVE_ROWS = 8

Out = Annotated[
    Path, typer.Option(metavar="DIR", help="Where it all goes. The same command takes it up again.")
]
Jobs = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=MAX_JOBS,
        metavar="N",
        help="Runs at once. Default: one per core, as memory allows.",
    ),
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]
Send = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="A file or folder that the workers need beside your code."),
]
Episodes = Annotated[
    int | None,
    typer.Option(
        min=1, max=1_000_000, metavar="N", help="Of a run's score. Default: 100; 20 in real time."
    ),
]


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
    console: Console, crew: Crew, overview: Callable[[], RenderableType]
) -> Iterator[Callable[[], None]]:
    """A function that draws the overview anew, above the runs that are under way."""
    if not console.is_terminal or console.is_dumb_terminal:
        yield lambda: None
        return
    with Live(console=console, auto_refresh=False, transient=True) as live:
        yield lambda: live.update(Group(overview(), _under_way(crew)), refresh=True)


def _under_way(crew: Crew) -> RenderableType:
    runs = list(crew.under_way.values())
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
        ["saving" if crew.stop_reason else "under way", "", "steps", "mean return"], rows
    )


class RunLines:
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


def exit_if_stopped(lines: RunLines, crew: Crew) -> None:
    if crew.stop_reason:
        lines.say(("Stopped and saved. ", "bold"), "The same command goes on from here.")
        raise typer.Exit(128 + SIGNALS[crew.stop_reason])
