"""`qtool resume`."""

from os.path import expanduser
from pathlib import Path
from typing import Annotated

import typer

from qtool.cli import completion, flags
from qtool.cli.output import command
from qtool.cli.summary import conclude
from qtool.runs import resuming


def resume(
    run_dir: Annotated[
        Path, typer.Argument(metavar="RUN_DIR", help="The folder that `qtool train` wrote to.")
    ],
    set_: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change a limit, as in `--set train.steps=200000`.",
            autocompletion=completion.assignments,
        ),
    ] = None,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Continue a stopped run exactly, or extend a finished one."""
    with command(as_json=as_json) as output:
        folder = Path(expanduser(run_dir))
        recipe = resuming.read_run(folder, flags.overrides(set_, {"backend": backend}))
        conclude(output, recipe, resuming.resume(recipe, folder, output.console))
