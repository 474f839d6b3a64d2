"""What `train` prints when a run is over."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

from qtool.recipe.recipe import Recipe
from qtool.runs.formatting import duration, number
from qtool.runs.result import Run

_ENDINGS = {
    "steps": "Finished",
    "episodes": "Finished its episodes",
    "max_minutes": "Ran out of time",
    "stop_at": "Reached its goal",
    "interrupted": "Interrupted and saved",
    "terminated": "Terminated and saved",
}


def print_summary(console: Console, recipe: Recipe, run: Run) -> None:
    rows = {}
    if run.best_return is not None:
        rows["Best"] = (
            f"mean return {number(run.best_return)} over {recipe.eval.episodes} greedy episodes, "
            f"at step {run.best_step:,}"
        )
    if run.final_return is not None and (recipe.eval.final_episodes or run.best_step < run.steps):
        played = recipe.eval.final_episodes or recipe.eval.episodes
        rows["Final"] = f"mean return {number(run.final_return)} over {played} greedy episodes"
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
    trust = ["--trust"] if recipe.eval_env.kind.plugin.risks(recipe.eval_env.options) else []
    rows["Next"] = _shell_line([*_program(), "eval", _as_argument(run.run_dir), *trust])

    headline = (
        f"{_ENDINGS[run.stop_reason]} after {run.steps:,} steps, {run.episodes:,} episodes "
        f"and {run.updates:,} updates, in {duration(run.seconds)}."
    )
    console.print(Text(headline, style="bold"), soft_wrap=True)
    for label, text in rows.items():
        style = "bold cyan" if label == "Next" else ""
        console.print(Text.assemble((f"{label:10}", "dim"), (text, style)), soft_wrap=True)


def _program() -> list[str]:
    """How this user can start qtool: a virtual environment that is not active is not on PATH."""
    started_as, on_path = Path(sys.argv[0]), shutil.which("qtool")
    if started_as.stem == "qtool":
        is_on_path = on_path and Path(on_path).resolve().parent == started_as.resolve().parent
        return ["qtool" if is_on_path else sys.argv[0]]
    return ["qtool"] if on_path else [sys.executable, "-m", "qtool"]


def _as_argument(path: Path) -> str:
    return f".{os.sep}{path}" if str(path).startswith("-") else str(path)


def _shell_line(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
