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

from qtool.backend import allow_lean_imports
from qtool.errors import Diverged, QtoolWarning, describe_error
from qtool.experiments.jobs import OUTCOME, OUTPUT, Job, OnProgress, Outcome
from qtool.recipe.reader import read_tables
from qtool.recipe.sources import from_overrides
from qtool.runs.atomic import writing
from qtool.runs.folder import RunFolder
from qtool.runs.scoring import score_checkpoint
from qtool.runs.signals import SIGNALS, is_stopping
from qtool.training import launch

_POLL_SECONDS = 0.5
_SECONDS_TO_SAVE = 120
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
# The child reads sys.path first, to find qtool and the user's modules.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.stdin.readline()); "
    "from qtool.experiments.process import serve; serve()"
)
_SECONDS_TO_WAIT_FOR_THE_LOCK = 60
"""The process of an earlier, killed command may still be saving in the same folder."""


def usable_cores() -> list[int]:
    process = psutil.Process()
    is_known = hasattr(process, "cpu_affinity")  # macOS has no CPU affinity
    return process.cpu_affinity() if is_known else list(range(os.cpu_count() or 1))


def run_in_subprocess(
    job: Job,
    on_progress: OnProgress,
    must_stop: Callable[[], bool],
    threads: int,
    *,
    cores: Sequence[int] = (),
    variables: Mapping[str, str] = {},
    working_folder: Path | None = None,
) -> None:
    """Run a job. Its folder then holds an outcome or, if it was stopped, a resumable run."""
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
            start_new_session=True,  # so that it hears of Ctrl-C only once, from us
        )
    try:
        _send_job(job, child, cores)
        while _is_running(child) and not (must_stop() or _should_prune(job)):
            on_progress(job.progress())
    finally:
        _stop(child)
    if _should_prune(job):
        Outcome(steps=job.progress().steps).write(job.folder / OUTCOME)
    elif not (job.outcome() or must_stop()):
        error = (
            f"Its process ended with status {child.returncode}. It may have crashed or run out of "
            f"memory: see its {OUTPUT}, or lower --jobs."
        )
        Outcome(error=error).write(job.folder / OUTCOME)
    if job.outcome() and not job.keep_state:
        shutil.rmtree(run.state, ignore_errors=True)


def _send_job(job: Job, child: subprocess.Popen[bytes], cores: Sequence[int]) -> None:
    assert child.stdin is not None
    with suppress(psutil.Error, AttributeError):  # XLA sizes its thread pool by the affinity
        if cores:
            psutil.Process(child.pid).cpu_affinity(list(cores))
    paths = [str(Path(path).absolute()) for path in sys.path]
    fields = asdict(job) | {"folder": str(job.folder.resolve())}
    with suppress(OSError):  # the child has died, which the caller reports
        child.stdin.write(f"{json.dumps(paths)}\n{json.dumps(fields)}\n".encode())
        child.stdin.flush()


def _is_running(child: subprocess.Popen[bytes], wait_seconds: float = _POLL_SECONDS) -> bool:
    with suppress(subprocess.TimeoutExpired):
        child.wait(wait_seconds)
    return child.returncode is None


def _should_prune(job: Job) -> bool:
    threshold = job.prune_below
    return (
        threshold is not None and (best := job.best_by_halfway()) is not None and best < threshold
    )


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Ask the child to save and stop by closing its stdin. Kill it if that takes too long."""
    assert child.stdin is not None
    with suppress(OSError):
        child.stdin.close()
    if _is_running(child, _SECONDS_TO_SAVE):
        child.kill()
        child.wait()


def serve() -> None:
    """Be the child process: read a job from stdin, run it and write its outcome."""
    allow_lean_imports()
    fields = json.loads(sys.stdin.readline())
    job = Job(**fields | {"folder": Path(fields["folder"])})
    threading.Thread(target=_stop_when_the_input_closes, args=[os.dup(0)], daemon=True).start()
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome = _train_and_score(job)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            message = describe_error(error).partition("\nSet QTOOL_TRACEBACK")[0]
            outcome = Outcome(error=message, has_diverged=isinstance(error, Diverged))
    if outcome:
        ours = (str(w.message) for w in caught if w.category is QtoolWarning)
        outcome.warnings = list(dict.fromkeys(ours))
        outcome.write(job.folder / OUTCOME)


def _stop_when_the_input_closes(descriptor: int) -> None:
    """Stop the run when stdin closes, which also happens if the parent is killed."""
    os.read(descriptor, 1)
    if not is_stopping.is_set():  # a shutdown signals every process at once
        signal.raise_signal(signal.SIGTERM)


def _train_and_score(job: Job) -> Outcome | None:
    """Return the job's outcome, or None if a signal stopped it."""
    folder, recipe, console = RunFolder(job.folder), read_tables(job.name, job.tables), Console()
    with folder.locked(wait_seconds=_SECONDS_TO_WAIT_FOR_THE_LOCK):
        has_begun = folder.recipe.exists()
    warnings.filterwarnings("ignore", ".*had already finished")
    run = (launch.resume if has_begun else launch.train)(recipe, job.folder, console)
    console.out(f"Saved at step {run.steps:,}: {run.stop_reason}", highlight=False)
    if run.stop_reason in SIGNALS:
        return None
    # The user's files may have moved since best.keras was saved, so pass their current paths.
    places = {"env": recipe.eval_env.to_table()}
    places |= {name: {"kind": job.tables[name]["kind"]} for name in ("network", "agent")}
    # Scoring has its own random stream, so these episodes played no part in choosing best.keras.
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
    return Outcome(score=score.mean, returns=score.returns, info=score.info, **training)
