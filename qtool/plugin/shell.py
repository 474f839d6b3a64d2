"""The contract between the command line and a package that adds commands to it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from qtool.plugin.environment import Environment
from qtool.plugin.options import Options

if TYPE_CHECKING:
    from rich.console import Console


class Shell(Protocol):
    """The `obj` of the context of a Typer app in the entry-point group `qtool.commands`."""

    def running(self) -> AbstractContextManager["Console"]:
        """Within it, a warning is a line, and a failure is one message and an exit status."""

    def read_env(self, recipe: str, sets: Sequence[str]) -> tuple[type[Environment], Options]:
        """The plugin and the options of a recipe's [env], after the `--set` flags."""

    def command_line(self, name: str, path: Path) -> str:
        """How this user would type a qtool command on a path."""
