"""What `train` and `resume` print when a run is over."""

import typer
from rich.console import Console
from rich.text import Text

from qtool.cli.output import Output
from qtool.cli.shell import command_line
from qtool.plugin.references import names_a_file
from qtool.recipe.recipe import Recipe
from qtool.runs.formatting import duration, number
from qtool.runs.result import Run, run_to_json
from qtool.runs.signals import SIGNALS

_ENDINGS = {
    "steps": "Finished",
    "episodes": "Finished its episodes",
    "max_minutes": "Ran out of time",
    "stop_at": "Reached its goal",
    "interrupted": "Interrupted and saved",
    "terminated": "Terminated and saved",
}


def conclude(output: Output, recipe: Recipe, run: Run) -> None:
    """Tell the result, and exit with a signal's status if one stopped the run."""
    _print_summary(output.console, recipe, run)
    output.json(run_to_json(run))
    if run.stop_reason in SIGNALS:
        raise typer.Exit(128 + SIGNALS[run.stop_reason])


def _print_summary(console: Console, recipe: Recipe, run: Run) -> None:
    rows, epsilon = {}, recipe.eval.epsilon
    episodes = f"episodes at ε = {epsilon:g}" if epsilon else "greedy episodes"
    if run.best_return is not None:
        rows["Best"] = (
            f"mean return {number(run.best_return)} over {recipe.eval.episodes} {episodes}, "
            f"at step {run.best_step:,}"
        )
    if run.final_return is not None and (recipe.eval.final_episodes or run.best_step < run.steps):
        played = recipe.eval.final_episodes or recipe.eval.episodes
        rows["Final"] = f"mean return {number(run.final_return)} over {played} {episodes}"
    if run.mean_return is not None:
        window = min(run.episodes, recipe.train.window_episodes)
        rows["Training"] = f"mean return {number(run.mean_return)} over the last {window} episodes"
    if run.random_return is not None:
        rows["Random"] = f"mean return {number(run.random_return)}, for comparison"
    if run.solved_at_step is not None:
        rows["Solved"] = f"at step {run.solved_at_step:,}, after {run.solved_at_episode:,} episodes"
    if run.learning_stopped_at_step is not None:
        rows["Learning"] = f"stopped at step {run.learning_stopped_at_step:,}; play went on"
    phases = sorted(run.timings.items(), key=lambda phase: -phase[1])
    times = [f"{phase} {duration(seconds)}" for phase, seconds in phases]
    rows["Time"] = f",\n{'':10}".join(", ".join(times[i : i + 3]) for i in range(0, len(times), 3))
    rows["Files"] = f"{run.run_dir} (best.keras, last.keras, recipe.toml and the logs)"
    rows["Next"] = _next_command(recipe, run)

    headline = (
        f"{_ENDINGS[run.stop_reason]} after {run.steps:,} steps, {run.episodes:,} episodes "
        f"and {run.updates:,} updates, in {duration(run.seconds)}."
    )
    console.print(Text(headline, style="bold"), soft_wrap=True)
    for label, text in rows.items():
        style = "bold cyan" if label == "Next" else ""
        console.print(Text.assemble((f"{label:10}", "dim"), (text, style)), soft_wrap=True)


def _next_command(recipe: Recipe, run: Run) -> str:
    if run.stop_reason in SIGNALS:
        return command_line("resume", run.run_dir)
    env = recipe.eval_env
    has_files = any(names_a_file(part.kind.name) for part in (env, recipe.network, recipe.agent))
    trust = ["--trust"] if has_files or env.kind.plugin.risks(env.options) else []
    return command_line("eval", run.run_dir, *trust)
