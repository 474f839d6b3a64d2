"""`qtool plugins`."""

from itertools import groupby
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from qtool.cli import flags
from qtool.cli.output import command
from qtool.plugin.options import describe
from qtool.plugin.registry import Entry, installed
from qtool.recipe.inline import brief_toml
from qtool.recipe.kinds import SLOTS


def plugins(as_json: flags.Json = False) -> None:
    """List the installed plugins and their options."""
    with command(as_json=as_json) as output:
        if as_json:
            output.json([_to_json(entry) for entry in installed()])
        else:
            _print(output.console)


def _to_json(entry: Entry) -> dict[str, Any]:
    return {
        "category": entry.category,
        "name": entry.name,
        "provider": entry.provider,
        "summary": entry.summary,
        "options": describe(entry.options),
    }


def _print(console: Console) -> None:
    tables = {slot.category: name for name, slot in SLOTS.items()}
    for category, entries in groupby(installed(), key=lambda entry: entry.category):
        console.rule(Text(f"{category}: the kinds of [{tables[category]}]", "bold"), align="left")
        for entry in entries:
            provider = (f" ({entry.provider})", "dim")
            console.print(Text.assemble((entry.kind, "bold cyan"), provider, "  ", entry.summary))
            options = Table.grid(padding=(0, 2), pad_edge=True)
            options.add_column(width=32, overflow="fold")
            options.add_column(style="dim")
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
                console.print(options)
            console.print()
