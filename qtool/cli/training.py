"""`qtool train` and `qtool resume`, and the summary that they print."""

from collections.abc import Iterator
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any

import typer

from qtool.advice.choosing import read_or_choose
from qtool.cli import flags
from qtool.cli.consent import for_a_run
from qtool.cli.output import Output, command
from qtool.extras import command_line
from qtool.plugin.references import names_a_file
from qtool.recipe.recipe import Recipe
from qtool.recipe.tables import info_objective
from qtool.runs.formatting import counted, duration, games_won, number
from qtool.runs.result import Run, run_to_json
from qtool.signals import SIGNALS, signal_of
from qtool.training import launch

_ENDINGS = {
    "steps": "Finished",
    "episodes": "Finished its episodes",
    "max_minutes": "Ran out of time",
    "stop_at": "Reached its goal",
    "plateau": "Stopped improving",
    "callback": "Stopped by a callback",
    "interrupted": "Interrupted and saved",
    "terminated": "Terminated and saved",
}


def train(
    recipe: flags.RecipeOrEnv,
    set_: flags.Set = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Use this seed.")] = None,
    out: Annotated[
        Path | None, flags.path("The run folder. Default: a new one under `runs/`.", "DIR")
    ] = None,
    init_from: Annotated[
        str | None, typer.Option(metavar="CHECKPOINT", help="Start from this checkpoint's weights.")
    ] = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also write event files for TensorBoard.")
    ] = False,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Train one agent."""
    with command(as_json=as_json) as output:
        by_flag = {"seed": seed, "backend": backend, "train.init_from": init_from}
        by_flag["train.tensorboard"] = tensorboard or None
        settings = read_or_choose(recipe, flags.overrides(set_, by_flag))
        _finish(output, settings, launch.train(settings, out, output.console))


def resume(
    run_dir: Annotated[
        Path, typer.Argument(metavar="RUN_DIR", help="The folder that `qtool train` wrote to.")
    ],
    set_: Annotated[
        flags.Texts,
        flags.setting("Change a limit, logging, evaluation or callbacks: `train.steps=200000`."),
    ] = None,
    trust: flags.Trust = False,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Continue a stopped run exactly, or extend a finished one."""
    with command(as_json=as_json) as output:
        folder = Path(expanduser(run_dir))
        overrides = flags.overrides(set_, {"backend": backend})
        recipe = launch.read_run(folder, overrides, for_a_run(folder, trust=trust))
        _finish(output, recipe, launch.resume(recipe, folder, output.console))


def _finish(output: Output, recipe: Recipe, run: Run) -> None:
    """Print the result. If a signal stopped the run, exit with that signal's status."""
    _print_summary(output, recipe, run)
    output.json(run_to_json(run))
    if run.stop_reason in SIGNALS:
        raise typer.Exit(128 + signal_of(run.stop_reason))


def _print_summary(output: Output, recipe: Recipe, run: Run) -> None:
    rows, epsilon, unit = {}, recipe.eval.epsilon, "update" if recipe.train.offline else "step"
    episodes = f"episodes at ε = {epsilon:g}" if epsilon else "greedy episodes"

    def played(count: int | None, cut_off: int | None) -> str:
        text = f"{count or recipe.eval.episodes} {episodes}"
        return text + f" ({cut_off} cut off by the time limit)" * bool(cut_off)

    if run.best_return is not None:
        rows["Best"] = (
            f"mean return {number(run.best_return)} over "
            f"{played(run.best_episodes, run.best_cut_off)}, at {unit} {run.best_step:,}"
        )
        if info := info_objective(recipe.eval.best_by or ""):
            extreme = "highest" if info[1] > 0 else "lowest"
            rows["Best"] += f", chosen by the {extreme} info.{info[0]}"
    if run.best_games:
        rows["Games"] = games_won(run.best_games)
    if run.final_return is not None and (recipe.eval.final_episodes or run.best_step < run.steps):
        final = played(run.final_episodes or recipe.eval.final_episodes, run.final_cut_off)
        rows["Final"] = f"mean return {number(run.final_return)} over {final}"
    if run.mean_return is not None:
        window = min(run.episodes, recipe.train.window_episodes)
        rows["Training"] = f"mean return {number(run.mean_return)} over the last {window} episodes"
    if run.random_return is not None:
        rows["Random"] = f"mean return {number(run.random_return)}, for comparison"
    if data := run.demonstrations:
        rows["Data"] = (
            f"mean return {number(data['mean_return'])} over {counted(data['episodes'], 'episode')}"
        )
    if not recipe.has_an_environment:
        rows["Held out"] = f"\n{'':10}".join(_about_held_out_episodes(run.held_out))
    if run.solved_at_step is not None:
        after = f", after {run.solved_at_episode:,} episodes" * bool(run.solved_at_episode)
        rows["Solved"] = f"at {unit} {run.solved_at_step:,}{after}"
    if run.learning_stopped_at_step is not None:
        rows["Learning"] = f"stopped at step {run.learning_stopped_at_step:,}; acting continued"
    phases = sorted(run.timings.items(), key=lambda phase: -phase[1])
    times = [f"{phase} {duration(seconds)}" for phase, seconds in phases]
    rows["Time"] = f",\n{'':10}".join(", ".join(times[i : i + 3]) for i in range(0, len(times), 3))
    rows["Files"] = f"{run.run_dir} (best.keras, last.keras, recipe.toml and the logs)"
    if run.stop_reason in ("plateau", "max_minutes") and recipe.eval.patience_steps:
        rows["Longer"] = command_line("resume", run.run_dir)
    rows["Next"] = _next_command(recipe, run)

    counts = f"{run.steps:,} steps, {run.episodes:,} episodes and {run.updates:,} updates"
    counts = f"{run.updates:,} offline updates" if recipe.train.offline else counts
    output.say((f"{_ENDINGS[run.stop_reason]} after {counts}, in {duration(run.seconds)}.", "bold"))
    for label, text in rows.items():
        output.row(label, text)
    for found in run.diagnosis:
        output.say(("diagnosis: ", "bold yellow"), found.advice(run.run_dir))


def _about_held_out_episodes(found: dict[str, Any] | None) -> Iterator[str]:
    if not found:
        yield "nothing, as that takes at least two episodes"
    elif "agreement" in found:
        yield (
            f"in {counted(found['episodes'], 'episode')}, it would take {found['agreement']:.1%} "
            f"of the logged actions (always the commonest: {found['commonest_agreement']:.1%})"
        )
    if found and "value" in found:
        yield (
            f"it expects a discounted return of {number(found['value'])} from their starts, and "
            f"{number(found['return'])} was logged"
        )
        yield f"its mean absolute TD error is {number(found['td_error'])}"
    yield "This is no score: only playing can show how good the agent is."


def _next_command(recipe: Recipe, run: Run) -> str:
    if run.stop_reason in SIGNALS:
        return command_line("resume", run.run_dir)
    if not recipe.has_an_environment:
        return command_line("eval", run.run_dir, "--set", "env.id=ENV") + ", if you get one"
    env = recipe.eval_env
    has_files = any(names_a_file(part.kind.name) for part in (env, recipe.network, recipe.agent))
    trust = ["--trust"] if has_files or env.kind.plugin.risks(env.options) else []
    return command_line("play" if run.best_games else "eval", run.run_dir, *trust)
