"""`qtool init`."""

import os
import re
from contextlib import suppress
from os.path import expanduser
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from qtool.advice.probe import probe
from qtool.advice.starter import starter_recipe
from qtool.backend import choose_backend, prepare_for_keras
from qtool.cli import flags
from qtool.cli.output import command
from qtool.cli.shell import command_line
from qtool.errors import InputError
from qtool.plugin.references import names_a_file
from qtool.recipe.reader import read_for_evaluation
from qtool.recipe.sources import from_overrides
from qtool.runs.atomic import replacing


def init(
    env: Annotated[
        str,
        typer.Argument(metavar="ENV", help="An id such as `CartPole-v1`, or `my_env.py:MyEnv`."),
    ],
    out: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="FILE", help="Default: named after the environment."),
    ] = None,
    set_: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="env.KEY=VALUE", help="As in `--set env.kwargs.size=8`."),
    ] = None,
) -> None:
    """Write a commented recipe that suits an environment."""
    with command(as_json=False) as output:
        given = flags.assignments(set_)
        if others := given.tables.keys() - {"env"}:
            raise InputError(
                f"--set takes only keys of env here. Edit `{min(others)}` in the file."
            )
        prepare_for_keras(choose_backend(None))
        choice, _ = read_for_evaluation(from_overrides({"env.id": env}, "qtool init"), [given])
        name = re.sub(r"-v\d+$", "", re.split("[:/]", env)[-1]).lower()
        path = Path(expanduser(out or f"{name}.toml"))
        if os.path.lexists(path):
            raise InputError(f"{path} exists, and is never overwritten. Name another with -o.")
        resolved = choice.to_table()
        table = {key: resolved[key] for key in ("id", *given.tables.get("env", ()))}
        text = starter_recipe(table | {"id": _seen_from(path.parent, table["id"])}, probe(choice))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{path.parent} cannot be made: {error.strerror}.") from error
        with replacing(path) as partial:
            partial.write_text(text, encoding="utf-8")
        output.console.print(Text(f"Wrote {path}. Next:", style="bold"), soft_wrap=True)
        for word in ("check", "train"):
            output.console.print(Text(f"  {command_line(word, path)}", "cyan"), soft_wrap=True)


def _seen_from(folder: Path, env: str) -> str:
    """A file's path is made relative to the recipe, so that the two can move together."""
    if not names_a_file(env):
        return env
    file, _, name = env.rpartition(":")
    with suppress(ValueError):  # it is on another of Windows's drives
        file = os.path.relpath(file, folder.resolve())
    return f"{Path(file).as_posix()}:{name}"
