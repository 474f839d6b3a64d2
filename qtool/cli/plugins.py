"""`qtool plugins`, `qtool plugins new` and `qtool plugins test`."""

import os
from collections import Counter
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from qtool.cli import flags
from qtool.cli.output import Output, command
from qtool.extras import command_line, pip
from qtool.plugin.options import describe
from qtool.plugin.registry import CONTRACTS, installed
from qtool.recipe.inline import brief_toml
from qtool.recipe.kinds import TABLES
from qtool.runs.formatting import waiting
from qtool.scaffold.package import read_categories, write_package

app = typer.Typer()
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}
_FUNDAMENTAL = {"loading", "options", "shapes"}
"""If one of these checks fails, the rest are skipped: they would fail for the same reason."""


@app.callback(invoke_without_command=True)
def plugins(context: typer.Context, as_json: flags.Json = False) -> None:
    """List the plugins and their options; write and test your own."""
    if context.invoked_subcommand:
        return
    with command(as_json=as_json) as output:
        if as_json:
            keys = "category", "name", "provider", "summary"
            output.json(
                [
                    {k: getattr(e, k) for k in keys} | {"options": describe(e.options)}
                    for e in installed()
                ]
            )
        else:
            _print_plugins(output.console)


@app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new package's name.")],
    categories: Annotated[
        list[str] | None,
        typer.Option(
            "--category",
            metavar="CATEGORY",
            help=f"Include a plugin of this category: {', '.join(CONTRACTS)} or all. "
            "May be repeated. Default: exploration.",
            autocompletion=lambda: [*CONTRACTS, "all"],
        ),
    ] = None,
) -> None:
    """Write a small package in `./NAME` that installs and passes its tests."""
    with command(as_json=False) as output:
        folder = Path(name)
        source = write_package(name, read_categories(categories or ["exploration"]))
        output.say((f"Wrote {folder}. Its code is in {source}. Next:", "bold"))
        for line in (
            pip("install", "-e", f"./{name}"),
            command_line("plugins test", folder),
            command_line("train", folder / "recipe.toml"),
        ):
            output.say((f"  {line}", "cyan"))


def _print_plugins(console: Console) -> None:
    for category, entries in groupby(installed(), key=lambda entry: entry.category):
        table = "callbacks.NAME" if category == "callbacks" else TABLES[category]
        console.rule(Text(f"{category}: the kinds of [{table}]", "bold"), align="left")
        for entry in entries:
            provider = (f" ({entry.provider})", "dim")
            console.print(Text.assemble((entry.kind, "bold cyan"), provider, "  ", entry.summary))
            names = Column(width=min(32, console.width // 2 - 2), overflow="fold")
            options = Table.grid(names, Column(style="dim", overflow="fold"), padding=(0, 2))
            for name, option in describe(entry.options).items():
                default = "" if option["default"] is None else f" = {brief_toml(option['default'])}"
                choices = ", ".join(map(str, option["choices"] or ()))
                notes = f" One of: {choices}." * bool(choices) + " Required." * option["required"]
                options.add_row(Text(name + default), Text(option["help"] + notes))
            if options.rows:
                console.print(Padding.indent(options, 2))
            console.print()


@app.command("test")
def run_checks(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="A package's folder or name, or one plugin: `package:kind` or `file.py:Name`.",
        ),
    ],
    backend: flags.Backend = None,
    trust: Annotated[
        bool,
        typer.Option("--trust", help="Let a real-time environment start games and press keys."),
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Test plugins for common mistakes: wrong shapes, ignored masks, lost state."""
    with command(as_json=as_json) as output:
        from qtool.conformance.kit import checks

        results: list[dict[str, str]] = []
        every = checks(name, backend=backend, trust=trust)
        for subject, own in groupby(every, key=lambda check: check.subject):
            outcomes, skipped = {}, None
            for check in own:
                with waiting(output.console, str(check)):
                    outcomes[check.name] = skipped or _outcome_of(check.run)
                if outcomes[check.name][0] == "failed" and check.name in _FUNDAMENTAL:
                    skipped = "skipped", f"Fix `{check.name}` first."
            _print_checks(output, subject, outcomes)
            results += [
                {"subject": subject, "check": check, "outcome": outcome, "message": message}
                for check, (outcome, message) in outcomes.items()
            ]
        counts = Counter(result["outcome"] for result in results)
        totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in _STYLES if counts[outcome])
        output.say((totals, "bold red" if counts["failed"] else "bold green"))
        output.json({"ok": not counts["failed"], "checks": results})
        if counts["failed"]:
            raise typer.Exit(1)


def _outcome_of(check: Callable[[], None]) -> tuple[str, str]:
    from unittest import SkipTest

    try:
        check()
    except SkipTest as reason:
        return "skipped", str(reason)
    except AssertionError as failure:
        if os.environ.get("QTOOL_TRACEBACK"):
            raise
        return "failed", str(failure)
    return "passed", ""


def _print_checks(output: Output, subject: str, outcomes: dict[str, tuple[str, str]]) -> None:
    output.say((subject, "bold"))
    for outcome, message in dict.fromkeys(outcomes.values()):
        names = ", ".join(name for name in outcomes if outcomes[name] == (outcome, message))
        output.say((f"  {outcome:9}", _STYLES[outcome]), names)
        for line in message.splitlines():
            output.say(f"    {line}")
