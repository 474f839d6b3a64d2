"""The public functions: train, resume and load."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from os.path import expanduser
from pathlib import Path
from typing import Any, Protocol

from qtool.advice.choosing import read_or_choose, reference_to
from qtool.errors import warn
from qtool.plugin.callback import Callback
from qtool.recipe.reader import read_sources
from qtool.recipe.sources import Source, from_overrides, from_tables
from qtool.runs.checkpoint import locate
from qtool.runs.console import Console
from qtool.runs.result import Run
from qtool.runs.trained import TrainedAgent
from qtool.runs.trust import unsigned
from qtool.signals import pass_on
from qtool.training import launch


class _HasSteps(Protocol):
    def step(self, action: Any, /) -> Any: ...


def train(
    recipe: str | Path | Mapping[str, Any] | Callable[..., Any] | _HasSteps,
    *,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int | None = None,
    backend: str | None = None,
    init_from: str | Path | None = None,
    quiet: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Train an agent, as `qtool train` does.

    Args:
        recipe: a TOML file, the name of a shipped recipe, or its tables as a dict. There, and in
            `overrides`, a class or a function stands for its "module:name". Or an environment,
            for which qtool chooses a recipe: its id, its class, a function that makes it, or an
            instance, of which copies are trained on.
        out: the run folder. By default a new one under `runs/`.
        overrides: dotted keys and their values, such as `{"train.steps": 20_000}`.
        seed: replaces the recipe's seed.
        backend: "tensorflow", "jax" or "torch", instead of the recipe's.
        init_from: a checkpoint or a run folder, to start from its weights.
        quiet: show no progress. It goes to stderr otherwise.
        callbacks: instances of `qtool.plugin.Callback`, called after the recipe's own.

    Raises:
        InputError: the recipe or the folder is wrong. Nothing has been written.
        RunError: the run cannot go on.
        KeyboardInterrupt: on Ctrl-C, once the run is saved.
    """
    sources = _sources(overrides, {"seed": seed, "backend": backend, "train.init_from": init_from})
    folder = None if out is None else Path(expanduser(out))
    if isinstance(recipe, Mapping):
        settings = read_sources("recipe", from_tables(recipe), sources)
    else:
        name = fspath(recipe) if isinstance(recipe, str | PathLike) else reference_to(recipe)
        settings = read_or_choose(name, sources, may_speed_up=not callbacks)
    console = None if quiet else Console(stderr=True)
    return _finish(launch.train(settings, folder, console, callbacks), console)


def resume(
    run_dir: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    backend: str | None = None,
    quiet: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Continue a stopped run, or extend a finished one. The arguments are as for `train`.

    Pass the same `callbacks` as to `train`, and each gets its saved state back. If the run is not
    known to be this user's, a warning names its code before any of that is imported.
    """
    folder = Path(expanduser(run_dir))

    def name_the_code(risks: list[str]) -> None:
        if unsigned(folder, risks):
            warn(f"Resuming {folder} will {' and '.join(risks)}.")

    recipe = launch.read_run(folder, _sources(overrides, {"backend": backend}), name_the_code)
    console = None if quiet else Console(stderr=True)
    return _finish(launch.resume(recipe, folder, console, callbacks), console)


def load(
    checkpoint: str | Path, *, backend: str | None = None, trust: bool = False
) -> TrainedAgent:
    """Open a checkpoint, or a run folder's `best.keras`. No environment is built.

    If its network has layers from a user's file, that file is imported only with `trust`.
    """
    return TrainedAgent(locate(checkpoint), backend, trust=trust)


def _finish(run: Run, console: Console | None) -> Run:
    if console:
        for found in run.diagnosis:
            console.say(("diagnosis: ", "bold yellow"), found.advice(run.run_dir))
    pass_on(run.stop_reason)
    return run


def _sources(overrides: Mapping[str, Any] | None, arguments: dict[str, Any]) -> list[Source]:
    given = {key: value for key, value in arguments.items() if value is not None}
    return [from_overrides(overrides or {}, "overrides"), from_overrides(given, "arguments")]
