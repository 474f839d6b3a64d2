"""The commands for writing a recipe: `qtool init`, `check`, `recipes` and `schema`."""

import json
import os
import re
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Column, Table
from rich.text import Text

from qtool.advice.checkup import Checkup, check_up
from qtool.advice.choosing import name_for, read_or_choose, recipe_text
from qtool.cli import flags
from qtool.cli.output import Output, command
from qtool.errors import InputError, suggest
from qtool.extras import command_line
from qtool.recipe.kinds import SLOTS
from qtool.recipe.recipe import Recipe
from qtool.recipe.schema import recipe_schema
from qtool.recipe.sources import shipped_recipes
from qtool.runs.atomic import check_can_write, replacing
from qtool.runs.formatting import duration, gigabytes, number, waiting

_COLOURS = {"error": "bold red", "warning": "bold yellow"}


def init(
    env: Annotated[
        str,
        typer.Argument(
            metavar="ENV", help="An id such as `CartPole-v1`, `my_env.py:MyEnv`, or a dataset."
        ),
    ],
    out: Annotated[
        Path | None, flags.path("Write this file. Default: ENV.toml.", "FILE", "-o", "--out")
    ] = None,
    set_: Annotated[
        flags.Texts, flags.setting("Set a key, as in `--set env.kwargs.size=8`.", "env.KEY=VALUE")
    ] = None,
) -> None:
    """Write a commented recipe that suits an environment."""
    with command(as_json=False) as output:
        given = flags.assignments(set_)
        others = {name: table for name, table in given.tables.items() if name != "env"}
        if others not in [{}, *({"network": {"memory": kind}} for kind in ("gru", "lstm", False))]:
            raise InputError(
                '--set takes only env keys here, and network.memory = "gru", "lstm" or false. '
                f"Edit `{min(others)}` in the file."
            )
        path = out or Path(re.sub(r"-v\d+$", "", name_for(env)).lower() + ".toml")
        if os.path.lexists(path):
            raise InputError(f"{path} exists, and is never overwritten. Name another with -o.")
        text = recipe_text(env, [given], path.parent)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{path.parent} cannot be made: {error.strerror}.") from error
        with replacing(path) as partial:
            partial.write_text(text, encoding="utf-8")
        output.say((f"Wrote {path}. Next:", "bold"))
        for word in ("check", "train"):
            output.say((f"  {command_line(word, path)}", "cyan"))


def check(
    recipe: flags.RecipeOrEnv,
    set_: flags.Set = None,
    no_timing: Annotated[
        bool, typer.Option("--no-timing", help="Do not start Keras to estimate the duration.")
    ] = False,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Check a recipe and its environment without training."""
    with command(as_json=as_json) as output:
        settings = read_or_choose(recipe, flags.overrides(set_, {"backend": backend}))
        with waiting(output.console, "Checking"):
            checkup = check_up(settings, times_it=not no_timing)
        _print_checkup(output, settings, checkup)
        output.json({"ok": checkup.ok, **asdict(checkup)})
        if not checkup.ok:
            raise typer.Exit(2)


def _print_checkup(output: Output, recipe: Recipe, checkup: Checkup) -> None:
    output.console.print(Text(recipe.name, style="bold"))
    table = Table.grid(Column(style="dim"), Column(overflow="fold"), padding=(0, 2))
    for label, text in _plan(recipe, checkup).items():
        table.add_row(label, Text(text))
    output.console.print(table, "")
    for finding in checkup.findings:
        output.say((f"{finding.level}: ", _COLOURS[finding.level]), finding.message)
    if not checkup.findings:
        output.say(("Nothing wrong was found.", "bold green"))


def _random_play(checkup: Checkup) -> str:
    if (rate := checkup.env_steps_per_second) is None:
        return "skipped, because the environment runs in real time"
    mean = checkup.random_return
    return (
        f"{checkup.probed_episodes:,} episodes in {checkup.probed_steps:,} steps, "
        + ("" if mean is None else f"mean return {number(mean)}, ")
        + f"{number(rate)} steps/s"
    )


def _duration(recipe: Recipe, checkup: Checkup) -> str:
    rate, seconds = checkup.steps_per_second or 0, checkup.seconds
    pace = f"at about {float(f'{rate:.2g}'):,g} steps/s"
    if seconds is None:
        return f"unknown, {pace}"
    if (patience := recipe.eval.patience_steps) and patience / rate < seconds:
        return f"{duration(patience / rate)} to {duration(seconds)}, {pace}"
    most = "at most " * bool(recipe.eval.stop_at is not None)
    more = ", plus evaluations" * bool(recipe.eval.every_steps and not recipe.train.max_minutes)
    return f"{most}{duration(seconds)}{more}, {pace}"


def _plan(recipe: Recipe, checkup: Checkup) -> dict[str, str]:
    train, evaluation = recipe.train, recipe.eval
    limits = {"steps": train.steps, "episodes": train.episodes, "minutes": train.max_minutes}
    plugins = (f"{getattr(recipe, name).kind.name} {name}" for name in list(SLOTS)[1:])
    longest = checkup.max_episode_steps
    when = f"every {evaluation.every_steps:,} steps" if evaluation.every_steps else None
    when = when and ("after training" if recipe.env.kind.plugin.is_real_time else when)
    rows = {
        "Spaces": checkup.spaces + (", masked" if checkup.masked else ""),
        "Environments": (f"{checkup.count:,} in parallel" if checkup.count > 1 else "one")
        + (f", with a time limit of {longest:,} steps" if longest else ""),
        "Random play": _random_play(checkup),
        "Plugins": ", ".join(plugins),
        "Training": " or ".join(f"{limit:,} {unit}" for unit, limit in limits.items() if limit)
        + f", the first {checkup.warmup_steps:,} steps at random",
        "Updates": f"{train.updates:,} with batches of {train.batch_size}, "
        f"every {train.every_steps:,} steps"
        + (f", {checkup.updates:,} in all" if checkup.updates else ""),
        "Evaluation": f"{evaluation.episodes:,} episodes {when}" if when else "none",
        **({"Duration": _duration(recipe, checkup)} if checkup.steps_per_second else {}),
        "Memory": f"{gigabytes(checkup.replay_bytes)} for the replay buffer, "
        f"of {gigabytes(checkup.memory_bytes)}",
    }
    return _with_demonstrations(rows, recipe, checkup) if checkup.demonstrations else rows


def _with_demonstrations(rows: dict[str, str], recipe: Recipe, checkup: Checkup) -> dict[str, str]:
    train, data = recipe.train, checkup.demonstrations or {}
    rows = rows | {
        "Data": f"{data['episodes']:,} episodes of {data['steps']:,} steps, "
        f"mean return {number(data['mean_return'])}",
        "Memory": rows["Memory"].replace("the replay buffer", "the replay buffer and the data"),
    }
    limits = rows["Training"].partition(", the first")[0]
    if not train.offline:
        pretrained = f"{limits}, after {train.pretrain_updates:,} updates of pretraining"
        return rows | {"Training": pretrained} if train.pretrain_updates else rows
    rows |= {"Training": f"{limits}, offline", "Updates": f"with batches of {train.batch_size}"}
    if not recipe.has_an_environment:
        rows |= {"Environments": "none", "Evaluation": "no score; held-out episodes are compared"}
        del rows["Random play"]
    about_updates = ("Training", "Evaluation", "Duration")
    return {
        k: v.replace(" steps", " updates") if k in about_updates else v for k, v in rows.items()
    }


def recipes(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME",
            help="Print this recipe, to read or to copy.",
            autocompletion=lambda: list(shipped_recipes()),
        ),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """List the shipped recipes, or print one."""
    with command(as_json=as_json) as output:
        shipped = shipped_recipes()
        if name is not None and name not in shipped:
            raise InputError(f"No shipped recipe is called `{name}`. {suggest(name, shipped)}")
        listed = [
            {"name": own, "summary": _summary(path), "path": str(path)}
            for own, path in shipped.items()
            if name in (None, own)
        ]
        if as_json:
            output.json(listed)
        elif name:
            typer.echo(shipped[name].read_bytes(), nl=False)  # always UTF-8, whatever the locale
        else:
            names = Column(style="bold cyan", no_wrap=True)
            table = Table.grid(names, Column(overflow="fold"), padding=(0, 2))
            for recipe in listed:
                table.add_row(recipe["name"], Text(recipe["summary"]))
            output.console.print(table, "")
            output.console.print("`qtool train NAME` trains one; `qtool recipes NAME` prints it.")


def _summary(path: Path) -> str:
    """Return the first sentence of a recipe's opening comment."""
    lines = takewhile(lambda line: line.startswith("# "), path.read_text("utf-8").splitlines())
    return re.split(r"(?<=\.) (?=[A-Z])", " ".join(line[2:] for line in lines))[0]


def schema(
    out: Annotated[Path | None, flags.path("Write this file.", "FILE.json", "-o", "--out")] = None,
) -> None:
    """Print or write the JSON Schema of recipes, for your editor."""
    with command(as_json=out is None) as output:
        if out is None:
            return output.json(recipe_schema())
        check_can_write("-o", out, ".json")
        with replacing(out) as partial:
            partial.write_text(json.dumps(recipe_schema(), indent=1), encoding="utf-8")
        output.say((f"Wrote {out}. Start a recipe in the same folder with this line:", "bold"))
        return output.say((f"  #:schema ./{out.name}", "cyan"))
