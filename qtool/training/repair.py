"""Mending a run folder's files before it is resumed, and keeping those that would be replaced."""

import os
import tomllib
from contextlib import suppress
from pathlib import Path

import tomli_w

from qtool.errors import InputError, warn
from qtool.runs import checkpoint
from qtool.runs.folder import RunFolder, copy_file, keep_a_copy
from qtool.training.callbacks.evaluation import BestPolicy
from qtool.training.curve import Curve
from qtool.training.session import Session


def report_damage(folder: RunFolder, *, was_saved: bool) -> None:
    """Warn of each file that is damaged, or that is missing although the run was saved."""
    is_whole = {path: _steps_of(path) is not None for path in (folder.best, folder.last)}
    is_whole[folder.manifest] = folder.read_manifest() is not None
    for path in (path for path in is_whole if not is_whole[path]):
        if was_saved or path.exists():
            fault = "cut short or damaged" if path.exists() else "missing"
            warn(f"{path} is {fault}. It will be written anew.")


def mend(session: Session, *, was_saved: bool, chooses_anew: bool) -> None:
    """Write the damaged checkpoints again, and keep a copy of what the resumed run would replace.

    With `chooses_anew`, the scores so far no longer count for the choice of best.keras.
    """
    folder, evaluation, steps = session.folder, session.evaluation, session.progress.steps
    best, last, chosen = _steps_of(folder.best), _steps_of(folder.last), evaluation.best.step
    if _was_edited(folder.recipe):
        _keep(folder.recipe)
    if session.loop.environment.is_real_time and not session.ending:
        chooses_anew = True  # its latest weights become the best
    is_ahead = chosen is None and best is not None and best > steps
    if best is None or is_ahead or (chosen is not None and chooses_anew):
        _keep(folder.best)
    if last is None or not (was_saved or last == best):
        _keep(folder.last)
    if chooses_anew:
        evaluation.best, chosen = BestPolicy(), None
        evaluation.curve = Curve(reopened_at=steps)
    if was_saved and last is None:
        session.saver.save_weights(folder.last, steps)
    if was_saved and best is None:
        if chosen is not None and _steps_of(folder.numbered_at(chosen)) == chosen:
            copy_file(folder.numbered_at(chosen), folder.best)
            return
        session.saver.save_best()
        if chosen not in (None, steps):
            evaluation.best = BestPolicy()
            warn(
                f"The best weights, of step {chosen:,}, are in no other file. {folder.best} now "
                f"has those of step {steps:,}, and the choice of the best begins again."
            )


def _steps_of(path: Path) -> int | None:
    """Return the step at which a checkpoint was saved, or None if it is missing or damaged."""
    with suppress(InputError):
        return checkpoint.read_description(path).steps
    return None


def _was_edited(recipe: Path) -> bool:
    """Return whether a run's recipe has comments, which writing it again would drop."""
    text = recipe.read_text("utf-8-sig", errors="replace")
    with suppress(ValueError, RecursionError):
        return "#" in text and tomli_w.dumps(tomllib.loads(text)) != text
    return True


def _keep(path: Path) -> None:
    if os.path.isfile(path):
        warn(f"{path} will be replaced, so it is kept as {keep_a_copy(path).name}.")
