"""`qtool train`."""

from os.path import expanduser
from pathlib import Path
from typing import Annotated

import typer

from qtool.cli import flags
from qtool.cli.output import command
from qtool.cli.summary import conclude
from qtool.recipe.reader import read_recipe
from qtool.runs.launch import launch


def train(
    recipe: flags.Recipe,
    set_: flags.Set = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Instead of the recipe's.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. Default: a new one under `runs/`."),
    ] = None,
    init_from: Annotated[
        str | None, typer.Option(metavar="CHECKPOINT", help="Start from this one's weights.")
    ] = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also write event files for TensorBoard.")
    ] = False,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Train one agent."""
    with command(as_json=as_json) as output:
        by_flag = {"seed": seed, "backend": backend, "train.init_from": init_from}
        by_flag["train.tensorboard"] = tensorboard or None
        settings = read_recipe(recipe, flags.overrides(set_, by_flag))
        conclude(output, settings, launch(settings, out and Path(expanduser(out)), output.console))
