"""`qtool recipes`."""

import re
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from qtool.cli import flags
from qtool.cli.output import command
from qtool.errors import InputError, suggest
from qtool.recipe.sources import shipped_recipes


def recipes(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME",
            help="Print this one, to read or to copy.",
            autocompletion=lambda: list(shipped_recipes()),
        ),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """List the shipped recipes, or print one."""
    with command(as_json=as_json) as output:
        shipped = shipped_recipes()
        if name is not None and name not in shipped:
            raise InputError(f"No shipped recipe is called `{name}`. {suggest(name, shipped)}")
        listed = [
            {"name": own, "summary": _summary(path), "path": str(path)}
            for own, path in shipped.items()
            if name in (None, own)
        ]
        if as_json:
            output.json(listed)
        elif name:
            typer.echo(shipped[name].read_bytes(), nl=False)  # as UTF-8, wherever it is sent
        else:
            table = Table.grid(padding=(0, 2))
            table.add_column(style="bold cyan", no_wrap=True)
            table.add_column(overflow="fold")
            for recipe in listed:
                table.add_row(recipe["name"], Text(recipe["summary"]))
            output.console.print(table, "")
            output.console.print(
                "`qtool train NAME` trains one, and `qtool recipes NAME` prints it."
            )


def _summary(path: Path) -> str:
    """The first sentence of its comment."""
    lines = takewhile(lambda line: line.startswith("# "), path.read_text("utf-8").splitlines())
    return re.split(r"(?<=\.) (?=[A-Z])", " ".join(line[2:] for line in lines))[0]
