"""The commands that packages add."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path

import typer
from rich.console import Console

from qtool.cli import flags
from qtool.cli.output import command
from qtool.cli.shell import command_line
from qtool.errors import QtoolWarning
from qtool.plugin.environment import Environment
from qtool.plugin.options import Options
from qtool.recipe.reader import read_recipe


class CommandShell:
    @contextmanager
    def running(self) -> Iterator[Console]:
        with command(as_json=False) as output:
            yield output.console

    def read_env(self, recipe: str, sets: Sequence[str]) -> tuple[type[Environment], Options]:
        env = read_recipe(recipe, [flags.assignments(list(sets))]).env
        return env.kind.plugin, env.options

    def command_line(self, name: str, path: Path) -> str:
        return command_line(name, path)


def add_commands(app: typer.Typer) -> None:
    for entry_point in entry_points(group="qtool.commands"):
        try:
            app.add_typer(entry_point.load(), name=entry_point.name)
        except Exception as error:
            message = f"The command `{entry_point.name}` failed to load and is left out ({error})."
            warnings.warn(message, QtoolWarning, stacklevel=1)
