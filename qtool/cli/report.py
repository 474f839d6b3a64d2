"""`qtool report`."""

from os.path import expanduser
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.text import Text

from qtool.cli.output import command
from qtool.extras import require_packages

_PACKAGES = ("matplotlib", "pandas", "jinja2")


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
        from qtool.reports.finding import find_groups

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
