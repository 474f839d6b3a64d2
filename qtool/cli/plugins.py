"""`qtool plugins`, and its commands for those who write one."""

from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from qtool.cli import flags
from qtool.cli.output import command
from qtool.cli.plugins_test import run_the_kit
from qtool.cli.shell import command_line
from qtool.extras import pip
from qtool.plugin.options import describe
from qtool.plugin.registry import CONTRACTS, Entry, installed
from qtool.recipe.inline import brief_toml
from qtool.recipe.kinds import TABLES
from qtool.scaffold.package import Package, read_categories

app = typer.Typer()


@app.callback(invoke_without_command=True)
def plugins(context: typer.Context, as_json: flags.Json = False) -> None:
    """List the plugins and their options; write and test your own."""
    if context.invoked_subcommand:
        return
    with command(as_json=as_json) as output:
        if as_json:
            output.json([_to_json(entry) for entry in installed()])
        else:
            _print(output.console)


@app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Of the package and its plugin.")],
    categories: Annotated[
        list[str] | None,
        typer.Option(
            "--category",
            metavar="CATEGORY",
            help=f"{', '.join(CONTRACTS)} or all; may be repeated. Default: exploration.",
            autocompletion=lambda: [*CONTRACTS, "all"],
        ),
    ] = None,
) -> None:
    """Write a small package in `./NAME` that installs and passes its tests."""
    with command(as_json=False) as output:
        package, folder = Package(name, read_categories(categories or ["exploration"])), Path(name)
        package.write(folder)
        source = folder / "src" / package.module
        output.console.print(Text(f"Wrote {folder}. Its code is in {source}. Next:", "bold"))
        for line in (
            pip("install", "-e", f"./{name}"),
            command_line("plugins test", folder),
            command_line("train", folder / "recipe.toml"),
        ):
            output.console.print(Text(f"  {line}", "cyan"), soft_wrap=True)


app.command("test")(run_the_kit)


def _to_json(entry: Entry) -> dict[str, Any]:
    return {
        "category": entry.category,
        "name": entry.name,
        "provider": entry.provider,
        "summary": entry.summary,
        "options": describe(entry.options),
    }


def _print(console: Console) -> None:
    for category, entries in groupby(installed(), key=lambda entry: entry.category):
        console.rule(Text(f"{category}: the kinds of [{TABLES[category]}]", "bold"), align="left")
        for entry in entries:
            provider = (f" ({entry.provider})", "dim")
            console.print(Text.assemble((entry.kind, "bold cyan"), provider, "  ", entry.summary))
            options = Table.grid(padding=(0, 2))
            options.add_column(width=min(32, console.width // 2 - 2), overflow="fold")
            options.add_column(style="dim", overflow="fold")
            for name, option in describe(entry.options).items():
                default = "" if option["default"] is None else f" = {brief_toml(option['default'])}"
                choices = (
                    option["choices"] and f" One of: {', '.join(map(str, option['choices']))}."
                )
                required = " Required." if option["required"] else ""
                options.add_row(
                    Text(name + default), Text(option["help"] + (choices or "") + required)
                )
            if options.rows:
                console.print(Padding.indent(options, 2))
            console.print()
