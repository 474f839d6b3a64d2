"""The process of one job: it trains or resumes a run, scores it, and writes its outcome."""

import json
import os
import signal
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from copy import deepcopy
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rich.console import Console

from qtool.backend import allow_lean_imports
from qtool.errors import Diverged, InputError, QtoolWarning, describe_error, warn
from qtool.experiments.jobs import OUTCOME, Job, Outcome, final_result
from qtool.experiments.keeping import hash_of, set_aside
from qtool.experiments.places import with_places_of
from qtool.recipe.reader import read_tables
from qtool.recipe.recipe import Recipe, changes_since
from qtool.recipe.sources import from_overrides, merge, read_files, value_at
from qtool.runs import checkpoint
from qtool.runs.atomic import writing
from qtool.runs.folder import RunFolder
from qtool.runs.scoring import score_checkpoint
from qtool.runs.state_store import StateStore
from qtool.signals import is_stopping
from qtool.training import launch

_SECONDS_TO_WAIT_FOR_THE_LOCK = 60
"""The process of an earlier, killed command may still be saving in the same folder."""
_ADAPTED = ("*env.count", "*env.single_instance", "*env.workers", "train.warmup_steps")
"""The keys that `train` may adapt before it starts."""
_FROM_THE_RESULT = ("steps", "episodes", "seconds", "solved_at_step", "solved_at_episode")


def serve() -> None:
    """Read a job from stdin, and run it."""
    allow_lean_imports()
    fields = json.loads(sys.stdin.readline())
    threading.Thread(target=_stop_when_the_input_closes, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, a blocked stdin can hang imports
    run_job(Job(**fields | {"folder": Path(fields["folder"])}))


def _stop_when_the_input_closes(descriptor: int) -> None:
    os.read(descriptor, 1)
    if not is_stopping.is_set():  # a system shutdown may have signalled this process already
        signal.raise_signal(signal.SIGTERM)


def run_job(job: Job) -> None:
    """Run a job in this process, and write its outcome unless a signal stops it."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome = _train_and_score(job)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            message = describe_error(error).partition("\nSet QTOOL_TRACEBACK")[0]
            outcome = job.failure(message, has_diverged=isinstance(error, Diverged))
    if outcome:
        ours = (str(w.message) for w in caught if w.category is QtoolWarning)
        outcome.warnings = list(dict.fromkeys(ours))
        outcome.write(job.folder / OUTCOME)


def _train_and_score(job: Job) -> Outcome | None:
    """Return the job's outcome, or None if a signal stopped it."""
    folder, console = RunFolder(job.folder), Console()
    with folder.locked(wait_seconds=_SECONDS_TO_WAIT_FOR_THE_LOCK):
        is_trained = _is_trained(folder)
        has_begun = is_trained or (folder.recipe.exists() and StateStore(folder.state).exists())
        if not has_begun:
            _make_room(folder)
    if not is_trained:
        if has_begun:
            run = launch.resume(_recipe_to_resume(job), job.folder, console)
        else:
            run = launch.train(_recipe(job, {}), job.folder, console)
        console.out(f"Saved at step {run.steps:,}: {run.stop_reason}", highlight=False)
    result = final_result(job.folder)
    return None if result is None else _score(job, result)


def _is_trained(folder: RunFolder) -> bool:
    """Return whether a run has ended, and has what it takes to be scored."""
    with suppress(InputError):
        checkpoint.read_description(folder.best)
        return folder.recipe.exists() and final_result(folder.path) is not None
    return False


def _make_room(folder: RunFolder) -> None:
    """Set aside the files of a run that can be neither resumed nor scored."""
    paths = (path for path in vars(folder).values() if isinstance(path, Path))
    if files := [path for path in paths if path.parent == folder.path and path.exists()]:
        with writing(folder.path):
            place = set_aside(folder.path, files)
        warn(
            "The run in its folder could be neither resumed nor scored, so it was trained anew. "
            f"The earlier files are in the subfolder {place.name}."
        )


def _own_settings(job: Job) -> dict[str, Any]:
    """Return the settings of the run's recipe.toml that `train` adapted or `resume` changed."""
    folder = RunFolder(job.folder)
    folder.check_is_a_run()
    tables = with_places_of(job.tables, read_files(folder.recipe)[-1].tables)
    changes = changes_since(tables, _recipe(job, {}))
    if others := [key for key in changes if not _is_among(key, *_ADAPTED, *launch.MAY_CHANGE)]:
        raise InputError(
            f"Its folder holds a run with another {', '.join(others)}. Move that folder away, and "
            "repeat this command."
        )
    return {key: value_at(tables, key, False) for key in changes}


def _is_among(key: str, *patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _recipe(job: Job, settings: dict[str, Any]) -> Recipe:
    merge(tables := deepcopy(job.tables), from_overrides(settings, job.name).tables)
    return read_tables(job.name, tables)


def _recipe_to_resume(job: Job) -> Recipe:
    """Take the run's own numbers. Any code stays the job's, as the folder may be a stranger's."""
    own = _own_settings(job).items()
    return _recipe(
        job, {key: value for key, value in own if _is_among(key, *_ADAPTED) or _names_no_code(key)}
    )


def _names_no_code(key: str) -> bool:
    return key.startswith(("train.", "eval.")) and not key.startswith("eval.env")


def _score(job: Job, result: dict[str, Any]) -> Outcome:
    """Score best.keras by the job's own [eval], so that all the scores can be compared."""
    best, own = RunFolder(job.folder).best, _own_settings(job)
    adapted = {key: value for key, value in own.items() if _is_among(key, *_ADAPTED)}
    recipe = _recipe(job, adapted)
    # The user's files may have moved since best.keras was saved, so pass their current paths.
    places = {"env": recipe.eval_env.to_table()}
    places |= {name: {"kind": job.tables[name]["kind"]} for name in ("network", "agent")}
    scored = hash_of(best)
    # Scoring has its own random stream, so these episodes played no part in choosing best.keras.
    score = score_checkpoint(
        best,
        episodes=job.episodes,
        seed=job.seed,
        epsilon=recipe.eval.epsilon,
        changes=from_overrides(places, job.name),
        backend=recipe.backend,
        consent=lambda risks: None,
    )
    return Outcome(
        score=score.mean,
        returns=score.returns,
        info=score.info,
        checkpoint=scored,
        changes=[key for key in own if key not in adapted],
        cut_off=score.cut_off,
        **{name: result[name] for name in _FROM_THE_RESULT},
    )
