"""`qtool check`."""

from dataclasses import asdict

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from qtool.advice.checkup import Checkup, check_up
from qtool.cli import flags
from qtool.cli.output import command
from qtool.recipe.kinds import SLOTS
from qtool.recipe.reader import read_recipe
from qtool.recipe.recipe import Recipe
from qtool.runs.formatting import number
from qtool.training.memory import gigabytes

_COLOURS = {"error": "bold red", "warning": "bold yellow"}


def check(
    recipe: flags.Recipe,
    set_: flags.Set = None,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Try a recipe and its environment, and show the plan. Nothing is trained."""
    with command(as_json=as_json) as output:
        settings = read_recipe(recipe, flags.overrides(set_, {"backend": backend}))
        checkup = check_up(settings)
        _print(output.console, settings, checkup)
        output.json({"ok": checkup.ok, **asdict(checkup)})
        if not checkup.ok:
            raise typer.Exit(2)


def _print(console: Console, recipe: Recipe, checkup: Checkup) -> None:
    console.print(Text(recipe.name, style="bold"))
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    table.add_column(overflow="fold")
    for label, text in _plan(recipe, checkup).items():
        table.add_row(label, Text(text))
    console.print(table, "")
    for finding in checkup.findings:
        level = (f"{finding.level}: ", _COLOURS[finding.level])
        console.print(Text.assemble(level, finding.message), soft_wrap=True)
    if not checkup.findings:
        console.print("Nothing wrong was found.", style="bold green")


def _random_play(checkup: Checkup) -> str:
    if (rate := checkup.env_steps_per_second) is None:
        return "none, as it would be in real time"
    mean = checkup.random_return
    return (
        f"{checkup.probed_episodes:,} episodes in {checkup.probed_steps:,} steps, "
        + ("" if mean is None else f"mean return {number(mean)}, ")
        + f"{number(rate)} steps/s"
    )


def _plan(recipe: Recipe, checkup: Checkup) -> dict[str, str]:
    train, evaluation, env = recipe.train, recipe.eval, recipe.env.core
    limits = {"steps": train.steps, "episodes": train.episodes, "minutes": train.max_minutes}
    longest = checkup.max_episode_steps
    when = f"every {evaluation.every_steps:,} steps" if evaluation.every_steps else None
    when = when and ("after training" if recipe.env.kind.plugin.is_real_time else when)
    return {
        "Spaces": checkup.spaces + (", masked" if checkup.masked else ""),
        "Episodes": f"{env.count:,} at a time"
        + (f", of at most {longest:,} steps" if longest else ""),
        "Random play": _random_play(checkup),
        "Parts": ", ".join(f"{getattr(recipe, name).kind.name} {name}" for name in list(SLOTS)[1:]),
        "Length": " or ".join(f"{limit:,} {unit}" for unit, limit in limits.items() if limit)
        + f", the first {train.warmup_steps:,} steps at random",
        "Updates": f"{train.updates:,} × {train.batch_size} samples "
        f"every {train.every_steps:,} steps"
        + (f", {checkup.updates:,} in all" if checkup.updates else ""),
        "Evaluation": f"{evaluation.episodes:,} episodes {when}" if when else "none",
        "Memory": f"{gigabytes(checkup.replay_bytes)} for the replay, "
        f"of {gigabytes(checkup.memory_bytes)}",
    }
