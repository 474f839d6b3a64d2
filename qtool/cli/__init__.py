"""The command line: the Typer app and its entry point."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points, version
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperGroup

from qtool.backend import allow_lean_imports
from qtool.cli import flags, plugins
from qtool.cli.checkpoints import evaluate, export, play
from qtool.cli.datasets import convert, record
from qtool.cli.experiments import experiment, report, tune
from qtool.cli.output import command
from qtool.cli.recipes import check, init, recipes, schema
from qtool.cli.streams import guarding_the_streams
from qtool.cli.training import resume, train
from qtool.errors import printable, warn
from qtool.extras import command_line
from qtool.plugin import Environment, Options
from qtool.recipe.reader import read_recipe


class CommandShell:
    """Implements `qtool.plugin.Shell` for the commands that other packages add."""

    @contextmanager
    def running(self) -> Iterator[Console]:
        with command(as_json=False, markup=True) as output:
            yield output.console

    def read_env(self, recipe: str, sets: Sequence[str]) -> tuple[type[Environment], Options]:
        env = read_recipe(recipe, [flags.assignments(list(sets))]).env
        return env.kind.plugin, env.options

    command_line = staticmethod(command_line)


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Escape the arguments that a usage error repeats, as `runs/*` can expand to anything."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message") and hasattr(error, "message"):
                error.message = printable(error.message)
            raise


app = typer.Typer(
    name="qtool",
    cls=_Commands,
    help="Deep Q-learning from a TOML recipe. Try: qtool train frozenlake",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # Typer's rich help shows a switch as taking a <bool>, and cuts off names in a narrow terminal.
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "obj": CommandShell(),
    },
)
_OF_ONE_RUN = init, check, train, resume, evaluate, play, export
for function in (*_OF_ONE_RUN, record, convert, experiment, report, tune, recipes, schema):
    app.command("eval" if function is evaluate else function.__name__)(function)
app.add_typer(plugins.app, name="plugins")
for entry_point in entry_points(group="qtool.commands"):
    try:
        app.add_typer(entry_point.load(), name=entry_point.name)
    except Exception as error:
        warn(f"The command `{entry_point.name}` failed to load and is left out ({error}).")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"qtool {version('qtool')}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_show_version, is_eager=True, help="Show the version and exit."
)


@app.callback()
def _before_any_command(_: Annotated[bool, _VERSION] = False) -> None:
    pass


def main() -> None:
    allow_lean_imports()
    with guarding_the_streams():
        app(prog_name="qtool")
