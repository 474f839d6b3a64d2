"""The commands that make a dataset: `qtool record` and `qtool convert`."""

import warnings
from contextlib import closing
from dataclasses import asdict
from os.path import expanduser
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from qtool.acting.environments import make_environment
from qtool.advice.choosing import read_or_choose
from qtool.cli import flags
from qtool.cli.checkpoints import progress_bar
from qtool.cli.consent import for_a_checkpoint
from qtool.cli.output import Output, command
from qtool.errors import InputError, QtoolWarning
from qtool.extras import command_line
from qtool.recipe.inline import inline_toml
from qtool.recipe.recipe import Recipe
from qtool.recipe.sources import Source, parse_assignment
from qtool.runs.formatting import counted, number
from qtool.signals import signal_of

_Out = Annotated[
    Path, flags.path("The dataset's folder: new, or one to add to.", "DIR", "-o", "--out")
]


def record(
    recipe: flags.RecipeOrEnv,
    out: _Out,
    episodes: Annotated[
        int | None, flags.count("Episodes to record. Default: 20, or for a person until stopped.")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:NAME|CHECKPOINT",
            help="A function from an observation to an action, or a trained agent. Default: you.",
        ),
    ] = None,
    keys: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Each action's keys, as in `nothing,left,left+space`."),
    ] = None,
    fps: Annotated[
        float | None,
        typer.Option(min=0.1, max=1000, metavar="N", help="Steps per second to play at."),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The seed of the episodes.")] = None,
    set_: Annotated[flags.Texts, flags.setting("Change the environment.", "env.KEY=VALUE")] = None,
    trust: flags.Trust = False,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Record demonstrations: your own play, a function's or a trained agent's."""
    with command(as_json=as_json) as output:
        from qtool.datasets import recording

        settings = _read(recipe, flags.overrides(set_, {"seed": seed, "backend": backend}))
        episodes = episodes or (recording.EPISODES_OF_A_POLICY if policy else None)
        with progress_bar(output.console) as show:

            def show_progress(so_far: recording.Recording) -> None:
                if policy and episodes:
                    show(len(so_far.returns), episodes)
                else:
                    output.say(f"Episode {len(so_far.returns):,}: {number(so_far.returns[-1])}")

            result = recording.record(
                settings,
                out,
                episodes=episodes,
                policy=policy,
                keys=keys,
                fps=fps,
                consent=for_a_checkpoint("Playing", Path(policy or ""), trust=trust),
                say=output.say,
                show_progress=show_progress,
            )
        _print_what_was_stored(output, out, result.returns, result.steps, result.earlier_episodes)
        if result.dropped_steps:
            output.row(
                "Left out", f"an unfinished episode of {counted(result.dropped_steps, 'step')}"
            )
        if result.returns:
            output.row("Next", _training_on(out, recipe, set_))
        output.json({"out": str(out), "episodes": len(result.returns), **asdict(result)})
        if result.stop_reason:
            raise typer.Exit(128 + signal_of(result.stop_reason))


def convert(
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="A CSV or Parquet file with a step in each row.")
    ],
    out: _Out,
    env: Annotated[
        str | None,
        typer.Option(metavar="RECIPE", help="The environment or recipe whose spaces it must fit."),
    ] = None,
    column: Annotated[
        flags.Texts,
        typer.Option(
            metavar="ROLE=NAMES", help="Say what columns hold: `observation=stock,price`."
        ),
    ] = None,
    set_: Annotated[flags.Texts, flags.setting("Change the environment.", "env.KEY=VALUE")] = None,
    as_json: flags.Json = False,
) -> None:
    """Turn a table of logged steps into a dataset."""
    with command(as_json=as_json) as output:
        from qtool.datasets import converting
        from qtool.datasets.as_gymnasium import as_gymnasium

        named, target = {}, None
        for text in column or ():
            role, sign, names = (part.strip() for part in text.partition("="))
            if not sign:
                raise InputError(f"--column {text} needs a role and a name, as in reward=profit.")
            named[role] = [name.strip() for name in names.split(",") if name.strip()]
        if set_ and not env:
            raise InputError("--set changes the environment, so it needs --env.")
        if env:
            choice = _read(env, flags.overrides(set_, {})).env.with_core(count=1, workers=0)
            with closing(make_environment(choice, purpose="evaluation")) as opened:
                own = as_gymnasium(opened)
                spaces = own.observation_space, own.action_space, opened.spaces
                target = converting.Target(*spaces, opened.max_episode_steps)
        result = converting.convert(Path(expanduser(table)), out, named, target)
        _print_what_was_stored(output, out, result.returns, result.steps, result.earlier_episodes)
        for role, used in result.columns.items():
            output.row(role, ", ".join(used), 18)
        for name, labels in result.labels.items():
            numbered = ", ".join(f"{index} = {label}" for index, label in enumerate(labels[:50]))
            output.row("numbered", f"{name}: {numbered}", 18)
        output.row("Spaces", result.spaces, 18)
        output.row("Next", _training_on(out, env, set_) if env else command_line("train", out), 18)
        output.json({"out": str(out), "episodes": len(result.returns), **asdict(result)})


def _read(recipe: str, overrides: list[Source]) -> Recipe:
    with warnings.catch_warnings(action="ignore", category=QtoolWarning):  # they are about training
        return read_or_choose(recipe, overrides, may_speed_up=False)


def _print_what_was_stored(
    output: Output, out: Path, returns: list[float], steps: int, earlier: int
) -> None:
    if not returns:
        output.say(("No episode was finished, so nothing was stored.", "bold"))
        return
    added = f"{counted(len(returns), 'episode')} of {counted(steps, 'step')}"
    output.say(
        (
            f"Added {added} to the {earlier:,} in {out}."
            if earlier
            else f"Stored {added} in {out}.",
            "bold",
        )
    )
    extremes = f"from {number(min(returns))} to {number(max(returns))}"
    output.say(f"Their mean return is {number(fmean(returns))}, {extremes}.")


def _training_on(out: Path, recipe: str, sets: list[str] | None) -> str:
    own = f"train.demonstrations={out}"
    if parse_assignment(own)[1] != str(out):  # a name such as 2024 would be read as a number
        own = f"train.demonstrations={inline_toml(str(out))}"
    words = (word for text in [*(sets or ()), own] for word in ("--set", text))
    return command_line("train", Path(recipe), *words)
