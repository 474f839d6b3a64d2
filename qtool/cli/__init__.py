"""The command line: a thin file per command."""

import io
import sys

import typer

from qtool.backend import claim_the_process
from qtool.cli.added import CommandShell, add_commands
from qtool.cli.check import check
from qtool.cli.eval import evaluate
from qtool.cli.experiment import experiment
from qtool.cli.init import init
from qtool.cli.plugins import plugins
from qtool.cli.report import report
from qtool.cli.resume import resume
from qtool.cli.train import train
from qtool.cli.tune import tune

app = typer.Typer(
    name="qtool",
    help="Deep Q-learning from a TOML recipe. Try: qtool train frozenlake",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"], "obj": CommandShell()},
)
app.command("init")(init)
app.command("check")(check)
app.command("train")(train)
app.command("resume")(resume)
app.command("eval")(evaluate)
app.command("experiment")(experiment)
app.command("report")(report)
app.command("tune")(tune)
app.command("plugins")(plugins)
add_commands(app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a Windows pipe may have no ε
    claim_the_process()
    app(prog_name="qtool")
