"""The process of one job. It reads the job from its input, and stops when that closes."""

import json
import os
import signal
import sys
import threading
import traceback
import warnings
from pathlib import Path
from typing import Any

from rich.console import Console

from qtool.backend import claim_the_process
from qtool.blame import describe
from qtool.errors import Diverged, QtoolWarning
from qtool.experiments.jobs import OUTCOME, Job, Outcome
from qtool.recipe.reader import read_tables
from qtool.recipe.sources import from_overrides
from qtool.runs import resuming
from qtool.runs.folder import RunFolder
from qtool.runs.launch import launch
from qtool.runs.scoring import score_checkpoint
from qtool.runs.signals import SIGNALS, is_stopping

_SECONDS_FOR_AN_ORPHAN_TO_SAVE = 60


def serve() -> None:
    claim_the_process()
    fields = json.loads(sys.stdin.readline())
    job = Job(**fields | {"folder": Path(fields["folder"])})
    threading.Thread(target=_stop_when_the_input_closes, args=[os.dup(0)], daemon=True).start()
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome = _do(job)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            message = describe(error).partition("\nSet QTOOL_TRACEBACK")[0]
            outcome = Outcome(error=message, has_diverged=isinstance(error, Diverged))
    if outcome:
        ours = (str(w.message) for w in caught if w.category is QtoolWarning)
        outcome.warnings = list(dict.fromkeys(ours))
        outcome.write(job.folder / OUTCOME)


def _stop_when_the_input_closes(descriptor: int) -> None:
    """As it also does when the parent is killed."""
    os.read(descriptor, 1)
    if not is_stopping.is_set():  # a shutdown signals every process at once
        signal.raise_signal(signal.SIGTERM)


def _do(job: Job) -> Outcome | None:
    """None if it was stopped."""
    folder, recipe, console = RunFolder(job.folder), read_tables(job.name, job.tables), Console()
    with folder.locked(wait_seconds=_SECONDS_FOR_AN_ORPHAN_TO_SAVE):
        has_begun = folder.recipe.exists()
    warnings.filterwarnings("ignore", ".*had already finished")
    run = (resuming.resume if has_begun else launch)(recipe, job.folder, console)
    console.out(f"Saved at step {run.steps:,}: {run.stop_reason}", highlight=False)
    if run.stop_reason in SIGNALS:
        return None
    # best.keras may be from before the user's files were moved.
    places = {"env": recipe.eval_env.to_table()}
    places |= {name: {"kind": job.tables[name]["kind"]} for name in ("network", "agent")}
    # Its episodes come from another stream of the seed than any that chose best.keras.
    score = score_checkpoint(
        folder.best,
        episodes=job.episodes,
        seed=job.seed,
        epsilon=recipe.eval.epsilon,
        changes=from_overrides(places, job.name),
        backend=recipe.backend,
        consent=lambda risks: None,
    )
    names = ("steps", "episodes", "seconds", "solved_at_step", "solved_at_episode")
    training: dict[str, Any] = {name: getattr(run, name) for name in names}
    return Outcome(score=score.mean, returns=score.returns, **training)
