"""`qtool train`."""

from pathlib import Path
from typing import Annotated

import typer

from qtool.cli import flags
from qtool.cli.output import command
from qtool.cli.summary import print_summary
from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import from_overrides
from qtool.runs.launch import launch
from qtool.runs.signals import SIGNALS


def train(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE", help="A TOML file, or a shipped recipe such as `frozenlake`."
        ),
    ],
    set_: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Change a setting, as in `--set train.steps=5000`."
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Instead of the recipe's.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. Default: a new one under `runs/`."),
    ] = None,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Train one agent."""
    with command(as_json=as_json) as output:
        overrides = [flags.assignments(set_)]
        for key, value in {"seed": seed, "backend": backend}.items():
            if value is not None:
                overrides.append(from_overrides({key: value}, f"--{key}"))
        settings = read_recipe(recipe, overrides)
        run = launch(settings, out and out.expanduser(), output.console)
        print_summary(output.console, settings, run)
        if as_json:
            output.json(run.to_json())
        if run.stop_reason in SIGNALS:
            raise typer.Exit(128 + SIGNALS[run.stop_reason])
