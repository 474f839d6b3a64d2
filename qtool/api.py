"""Training and loading from Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console

from qtool.recipe.reader import read_recipe
from qtool.recipe.sources import from_overrides
from qtool.runs.checkpoint import locate
from qtool.runs.launch import launch
from qtool.runs.result import Run
from qtool.runs.signals import pass_on
from qtool.runs.trained import TrainedAgent


def train(
    recipe: str | Path,
    *,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int | None = None,
    backend: str | None = None,
    quiet: bool = False,
) -> Run:
    """Train an agent, as `qtool train` does.

    Args:
        recipe: a TOML file, or the name of a shipped recipe.
        out: the run folder. By default a new one under `runs/`.
        overrides: dotted keys and their values, such as `{"train.steps": 20_000}`.
        seed: instead of the recipe's.
        backend: "tensorflow" or "jax", instead of the recipe's.
        quiet: show no progress. It goes to stderr otherwise.

    Raises:
        InputError: the recipe or the folder is wrong. Nothing has been written.
        RunError: the run cannot go on.
        KeyboardInterrupt: on Ctrl-C, once the run is saved.
    """
    arguments = {"seed": seed, "backend": backend}
    sources = [
        from_overrides(overrides or {}, "overrides"),
        from_overrides({k: v for k, v in arguments.items() if v is not None}, "qtool.train"),
    ]
    folder = None if out is None else Path(out).expanduser()
    run = launch(read_recipe(recipe, sources), folder, None if quiet else Console(stderr=True))
    pass_on(run.stop_reason)
    return run


def load(checkpoint: str | Path, *, backend: str | None = None) -> TrainedAgent:
    """Open a checkpoint, or a run folder's `best.keras`. No environment is built."""
    return TrainedAgent(locate(checkpoint), backend)
