"""Run a job in its own process, so that one run cannot affect or crash another."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console

from qtool.backend import claim_the_process
from qtool.blame import describe
from qtool.errors import Diverged, QtoolWarning
from qtool.experiments.jobs import (
    OUTCOME,
    OUTPUT,
    Job,
    JobProgress,
    Outcome,
    best_by_halfway,
    read_progress,
)
from qtool.recipe.reader import read_tables
from qtool.recipe.sources import from_overrides
from qtool.runs import resuming
from qtool.runs.atomic import writing
from qtool.runs.folder import RunFolder
from qtool.runs.launch import launch
from qtool.runs.scoring import score_checkpoint
from qtool.runs.signals import SIGNALS, is_stopping

_POLL_SECONDS = 0.5
_SECONDS_TO_SAVE = 120
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
# The path comes first, because it says where qtool and the user's modules are.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.stdin.readline()); "
    "from qtool.experiments.process import serve; serve()"
)
_SECONDS_FOR_AN_ORPHAN_TO_SAVE = 60


def usable_cores() -> list[int]:
    process = psutil.Process()
    is_known = hasattr(process, "cpu_affinity")  # not on macOS
    return process.cpu_affinity() if is_known else list(range(os.cpu_count() or 1))


def run_in_subprocess(
    job: Job,
    *,
    threads: int,
    cores: Sequence[int] = (),
    variables: Mapping[str, str] = {},
    working_folder: Path | None = None,
    tell: Callable[[JobProgress], None],
    must_stop: Callable[[], bool],
) -> None:
    """Afterwards its folder has an outcome, or, if it had to stop, a run that can be resumed."""
    run = RunFolder(job.folder)
    with writing(job.folder):
        if run.recipe.exists() and not run.state.exists():  # there is nothing to resume from
            shutil.rmtree(job.folder)
        job.folder.mkdir(parents=True, exist_ok=True)
        (job.folder / OUTCOME).unlink(missing_ok=True)
        output = (job.folder / OUTPUT).open("ab")
    limits = dict.fromkeys(_THREAD_LIMITS, str(threads))
    with output:
        child = subprocess.Popen(
            [sys.executable, "-P", "-X", "utf8", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=working_folder,
            env={**os.environ, **limits, **variables},
            start_new_session=True,  # one Ctrl-C must not come to it twice
        )
    try:
        _hand_over(job, child, cores)
        while _is_running(child) and not (must_stop() or _should_prune(job)):
            tell(read_progress(job))
    finally:
        _end(child)
    if _should_prune(job):
        Outcome(steps=read_progress(job).steps).write(job.folder / OUTCOME)
    elif not (job.outcome() or must_stop()):
        error = (
            f"Its process ended with status {child.returncode}. It may have crashed or run out of "
            f"memory: see its {OUTPUT}, or lower --jobs."
        )
        Outcome(error=error).write(job.folder / OUTCOME)
    if job.outcome() and not job.keep_state:
        shutil.rmtree(run.state, ignore_errors=True)


def _hand_over(job: Job, child: subprocess.Popen[bytes], cores: Sequence[int]) -> None:
    assert child.stdin is not None
    with suppress(psutil.Error, AttributeError):  # XLA counts its threads by these
        if cores:
            psutil.Process(child.pid).cpu_affinity(list(cores))
    messages = (
        [str(Path(p).absolute()) for p in sys.path],
        asdict(job) | {"folder": str(job.folder.resolve())},
    )
    with suppress(OSError):  # it has ended, which is reported
        child.stdin.write("".join(f"{json.dumps(message)}\n" for message in messages).encode())
        child.stdin.flush()


def _is_running(child: subprocess.Popen[bytes], wait_seconds: float = _POLL_SECONDS) -> bool:
    with suppress(subprocess.TimeoutExpired):
        child.wait(wait_seconds)
    return child.returncode is None


def _should_prune(job: Job) -> bool:
    if job.prune_below is None:
        return False
    best = best_by_halfway(job)
    return best is not None and best < job.prune_below


def _end(child: subprocess.Popen[bytes]) -> None:
    assert child.stdin is not None
    with suppress(OSError):
        child.stdin.close()
    if _is_running(child, _SECONDS_TO_SAVE):
        child.kill()
        child.wait()


def serve() -> None:
    claim_the_process()
    fields = json.loads(sys.stdin.readline())
    job = Job(**fields | {"folder": Path(fields["folder"])})
    threading.Thread(target=_stop_when_the_input_closes, args=[os.dup(0)], daemon=True).start()
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome = _train_and_score(job)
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


def _train_and_score(job: Job) -> Outcome | None:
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
