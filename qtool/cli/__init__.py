"""The command line: a thin file per command."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from qtool.backend import claim_the_process
from qtool.cli import plugins
from qtool.cli.added import CommandShell, add_commands
from qtool.cli.check import check
from qtool.cli.eval import evaluate
from qtool.cli.experiment import experiment
from qtool.cli.export import export
from qtool.cli.init import init
from qtool.cli.recipes import recipes
from qtool.cli.report import report
from qtool.cli.resume import resume
from qtool.cli.schema import schema
from qtool.cli.train import train
from qtool.cli.tune import tune

app = typer.Typer(
    name="qtool",
    help="Deep Q-learning from a TOML recipe. Try: qtool train frozenlake",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # Its rich help shows a switch as taking a <bool>, and cuts names off on a narrow terminal.
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "obj": CommandShell(),
    },
)
app.command("init")(init)
app.command("check")(check)
app.command("train")(train)
app.command("resume")(resume)
app.command("eval")(evaluate)
app.command("export")(export)
app.command("experiment")(experiment)
app.command("report")(report)
app.command("tune")(tune)
app.command("recipes")(recipes)
app.command("schema")(schema)
app.add_typer(plugins.app, name="plugins")
add_commands(app)


def _show_the_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"qtool {version('qtool')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_show_the_version,
            is_eager=True,
            help="Show the version and exit.",
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a Windows pipe may have no ε
    claim_the_process()
    app(prog_name="qtool")
