"""The interface that the command line offers to a package that adds commands to it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from qtool.plugin.environment import Environment
from qtool.plugin.options import Options

if TYPE_CHECKING:
    from rich.console import Console


class Shell(Protocol):
    """What a Typer app in the entry-point group `qtool.commands` gets as `context.obj`."""

    def running(self) -> AbstractContextManager["Console"]:
        """Open a context that prints warnings and errors briefly, and sets the exit status."""

    def read_env(self, recipe: str, sets: Sequence[str]) -> tuple[type[Environment], Options]:
        """Return the plugin and the options of a recipe's [env], with `--set` flags applied."""

    def command_line(self, name: str, path: Path) -> str:
        """Return the line that this user would type to run a qtool command on a path."""
