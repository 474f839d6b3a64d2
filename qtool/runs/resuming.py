"""Going on with a run from its folder."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rich.console import Console

from qtool.backend import choose_backend
from qtool.errors import InputError, QtoolWarning
from qtool.experience.spaces import Spaces, spaces_from_json
from qtool.recipe.reader import read_recipe
from qtool.recipe.recipe import Recipe, changes_since
from qtool.recipe.sources import Source
from qtool.runs.display import waiting
from qtool.runs.folder import RunFolder
from qtool.runs.launch import built, run_session
from qtool.runs.limits import limit_reached
from qtool.runs.result import Run
from qtool.runs.session import Session
from qtool.runs.state_store import StateStore
from qtool.runs.warm_start import weights_to_start_from

_LIMITS = {"train.steps", "train.episodes", "train.max_minutes", "eval.stop_at"}
_OUTPUTS = ("train.report_*", "train.*checkpoint*", "train.tensorboard")
_MAY_CHANGE = (*_LIMITS, *_OUTPUTS, "backend", "eval.*", "tune", "tune.*", "*.on_device")


def read_run(path: Path, overrides: Sequence[Source]) -> Recipe:
    """The run's recipe, with the overrides."""
    folder = RunFolder(path)
    folder.check_is_a_run()
    recipe = read_recipe(folder.recipe, overrides)
    return replace(recipe, name=path.resolve().name, backend=choose_backend(recipe.backend))


def resume(recipe: Recipe, path: Path, console: Console | None) -> Run:
    """Nothing in the folder changes until the whole state has been read."""
    folder = RunFolder(path)
    store = StateStore(folder.state)
    with folder.locked():
        is_new = not (store.exists() or folder.last.exists() or folder.best.exists())
        saved = {} if is_new else store.outline()
        if not saved:  # it was killed before its first save
            with built(recipe, console, weights_to_start_from) as (loop, evaluator):
                session = Session(recipe, loop, evaluator, folder)
                return run_session(session, recipe, folder, console)
        changes = _changes(recipe, saved["recipe"], folder)

        def check_the_spaces(_: Recipe, spaces: Spaces) -> None:
            _check_the_spaces(spaces_from_json(saved["spaces"]), spaces, folder)

        with built(recipe, console, check_the_spaces) as (loop, evaluator):
            session = Session(recipe, loop, evaluator, folder)
            with waiting(console, "Reading the state, and playing the open episodes again"):
                session.set_state(store.fill(saved["session"], session.get_state()))
            is_scored_anew = any(key.startswith("eval.env.") for key in changes)
            if is_scored_anew or not (recipe.eval.every_steps and folder.best.exists()):
                session.forget_the_best()
            if changes & _LIMITS:
                session.ending = {}
                if limit := limit_reached(recipe.train, loop):
                    raise InputError(
                        f"{path} is at step {loop.progress.steps:,}, and has already reached "
                        f"train.{limit} = {getattr(recipe.train, limit):,}. Set that higher."
                    )
            if session.ending:
                _warn_that_it_is_over(path, session.ending["stop_reason"])
            return run_session(session, recipe, folder, console)


def _check_the_spaces(stored: Spaces, spaces: Spaces, folder: RunFolder) -> None:
    if spaces != stored:  # the bounds too, as the inputs are scaled by them
        now = "other bounds" if spaces.describe() == stored.describe() else spaces.describe()
        raise InputError(
            f"{folder.path} was trained on {stored.describe()}, but its environment now has "
            f"{now}. Put the spaces back as they were, or begin a new run."
        )


def _changes(recipe: Recipe, stored: dict[str, Any], folder: RunFolder) -> set[str]:
    changes = changes_since(stored, recipe)
    for key in changes:
        if not any(fnmatchcase(key, pattern) for pattern in _MAY_CHANGE):
            raise InputError(
                f"{key} cannot change in the middle of a run. Only its limits, reports, saves, "
                "[eval] and the place of a file can. For other settings begin a new run, with "
                f"`qtool train {folder.recipe} --init-from {folder.last} --set ...`."
            )
    return set(changes)


def _warn_that_it_is_over(path: Path, reason: str) -> None:
    change = "eval.stop_at=false" if reason == "stop_at" else f"train.{reason}=N"
    warnings.warn(
        f"{path} had already finished its training. To train on, add --set {change}.",
        QtoolWarning,
        stacklevel=1,
    )
