"""Run several jobs at once, each in its own process, so that none can affect or crash another."""

import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console

from qtool.backend import allow_lean_imports
from qtool.errors import Diverged, QtoolWarning, describe_error
from qtool.experiments.jobs import OUTCOME, OUTPUT, Job, JobProgress, OnProgress, Outcome
from qtool.recipe.reader import read_tables
from qtool.recipe.sources import from_overrides
from qtool.runs.atomic import writing
from qtool.runs.folder import RunFolder
from qtool.runs.scoring import score_checkpoint
from qtool.runs.signals import SIGNALS, StopRequest, is_stopping
from qtool.training import launch

_TICK_SECONDS = 0.25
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
    "from qtool.experiments.executor import serve; serve()"
)
_SECONDS_TO_WAIT_FOR_THE_LOCK = 60
"""The process of an earlier, killed command may still be saving in the same folder."""

Task = Callable[[], Any]


class Executor(ABC):
    """Runs up to `size` tasks at once. A task is a function, on its own thread, that runs jobs."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.running: dict[Path, tuple[Job, JobProgress]] = {}
        """The running jobs and their progress, keyed by the job's folder."""
        self.stop_reason: str | None = None
        self._stopping = threading.Event()

    def run(self, job: Job) -> Outcome | None:
        """Run a job to its end, from within a task. Return None if the executor stopped first."""
        if self._stopping.is_set():
            return None
        try:
            self._run(job, lambda now: self.running.update({job.folder: (job, now)}))
        finally:
            self.running.pop(job.folder, None)
        return job.outcome()

    @abstractmethod
    def _run(self, job: Job, on_progress: OnProgress) -> None: ...

    def run_tasks(self, tasks: Iterator[Task], tick: Callable[[], None]) -> Iterator[Any]:
        """Yield the tasks' results as they finish. The next task is taken only when it can start.

        A signal makes the running jobs save and stop, and sets `stop_reason`.
        """
        pool, pending = ThreadPoolExecutor(self.size), set[Future[Any]]()
        try:
            with StopRequest() as request:
                while True:
                    if request.reason:
                        self.stop_reason = request.reason
                        self._stopping.set()
                    while len(pending) < self.size and not self._stopping.is_set():
                        if (task := next(tasks, None)) is None:
                            break
                        pending.add(pool.submit(task))
                    if not pending:
                        return
                    done, pending = wait(pending, _TICK_SECONDS, FIRST_COMPLETED)
                    yield from (future.result() for future in done)
                    tick()
        finally:
            if pending:
                self._stopping.set()
            pool.shutdown()

    def close(self) -> None:  # noqa: B027
        """Close any connection."""


class LocalExecutor(Executor):
    """Runs jobs on this machine, each pinned to its own share of the cores."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        cores = usable_cores()
        self._core_sets: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
        for slot in range(size):
            self._core_sets.put(cores[slot::size] if size <= len(cores) else [])

    def _run(self, job: Job, on_progress: OnProgress) -> None:
        cores = self._core_sets.get()
        try:
            on_progress(JobProgress())
            run_in_subprocess(job, on_progress, self._stopping.is_set, len(cores) or 1, cores=cores)
        finally:
            self._core_sets.put(cores)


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
            start_new_session=True,  # Ctrl-C reaches only the parent, which then stops the child
        )
    try:
        _send_job(job, child, cores)
        while _is_running(child) and not (must_stop() or job.should_be_pruned()):
            on_progress(job.progress())
    finally:
        _stop(child)
    if job.should_be_pruned():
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


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Ask the child to save and stop by closing its stdin. Kill it if that takes too long."""
    assert child.stdin is not None
    with suppress(OSError):
        child.stdin.close()
    if _is_running(child, _SECONDS_TO_SAVE):
        child.kill()
        child.wait()


def serve() -> None:
    """Run as the child process: read a job from stdin, run it and write its outcome."""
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
    if not is_stopping.is_set():  # a system shutdown may have signalled this process already
        signal.raise_signal(signal.SIGTERM)


def _train_and_score(job: Job) -> Outcome | None:
    """Return the job's outcome, or None if a signal stopped it."""
    folder, recipe, console = RunFolder(job.folder), read_tables(job.name, job.tables), Console()
    with folder.locked(wait_seconds=_SECONDS_TO_WAIT_FOR_THE_LOCK):
        has_begun = folder.recipe.exists()
    warnings.filterwarnings("ignore", ".* had already (finished|been stopped)")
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
