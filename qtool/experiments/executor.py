"""Run several jobs at once, each in its own process, so that none can affect or crash another."""

import json
import os
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qtool.errors import warn
from qtool.experiments import supervisor
from qtool.experiments.jobs import (
    OUTCOME,
    OUTPUT,
    Job,
    JobProgress,
    OnProgress,
    Outcome,
    final_result,
)
from qtool.experiments.shares import Shares
from qtool.runs.atomic import writing
from qtool.runs.folder import RunFolder
from qtool.signals import APART_FROM_THE_TERMINAL, StopRequest

_TICK_SECONDS = 0.25
_POLL_SECONDS = 0.5
SECONDS_TO_STOP = 20
"""A job that is asked to stop is killed once it has saved nothing for this long."""
# Dask sets it for its workers. A job would give its arrays' memory back, and ask again each update.
_SLOWS_A_JOB = "MALLOC_TRIM_THRESHOLD_"
# Both processes read sys.path first, to find qtool, its dependencies and the user's modules.
_PYTHON = (sys.executable, "-P", "-X", "utf8", "-c")
_READ_PATH = "import json, runpy, sys; sys.path[:] = json.loads(sys.stdin.readline())"
_SUPERVISOR = f"{_READ_PATH}; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
_JOB = f"{_READ_PATH}; from qtool.experiments.child import serve; serve()"

Task = Callable[[], Any]


class Executor(ABC):
    """Runs up to `size` tasks at once. A task is a function, on its own thread, that runs jobs."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.running: dict[Path, tuple[Job, JobProgress]] = {}
        """The running jobs and their progress, keyed by the job's folder."""
        self.stop_reason: str | None = None
        self._stopping, self._killing = threading.Event(), threading.Event()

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

    def run_tasks(
        self, tasks: Iterator[Task], on_result: Callable[[Any], None], tick: Callable[[], None]
    ) -> None:
        """Pass on the tasks' results as they finish. The next task is taken only when it can start.

        A signal makes the running jobs save and stop, and sets `stop_reason`. An exception also
        makes them save and stop. A second Ctrl-C kills them.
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
                    for future in done:
                        on_result(future.result())
                    tick()
        except (Exception, SystemExit):
            self._stopping.set()
            wait(pending)
            raise
        finally:
            if not all(future.done() for future in pending):
                self._killing.set()
                self._stopping.set()
            pool.shutdown()

    def close(self) -> None:  # noqa: B027
        """Close any connection."""


class LocalExecutor(Executor):
    """Runs jobs on this machine, each with its own share of the cores and the GPUs."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._shares = Shares(size, pins_cores=True)

    def _run(self, job: Job, on_progress: OnProgress) -> None:
        with self._shares.borrowed() as share:
            on_progress(JobProgress())
            run_in_subprocess(
                job,
                on_progress,
                self._stopping.is_set,
                must_kill=self._killing.is_set,
                cores=share.cores,
                variables=share.variables,
            )


def run_in_subprocess(
    job: Job,
    on_progress: OnProgress,
    must_stop: Callable[[], bool],
    *,
    must_kill: Callable[[], bool] = lambda: False,
    cores: Sequence[int] = (),
    variables: Mapping[str, str] = {},
    working_folder: Path | None = None,
) -> None:
    """Run a job. Its folder then holds an outcome or, if it was stopped, a resumable run."""
    was_trained = final_result(job.folder) is not None
    with writing(job.folder):
        job.folder.mkdir(parents=True, exist_ok=True)
        (job.folder / OUTCOME).unlink(missing_ok=True)
        output = (job.folder / OUTPUT).open("ab")
    inherited = {name: value for name, value in os.environ.items() if name != _SLOWS_A_JOB}
    settings = json.dumps([str(job.folder.resolve()), SECONDS_TO_STOP, list(cores)])
    with output:
        child = subprocess.Popen(
            [*_PYTHON, _SUPERVISOR, supervisor.__file__, settings, *_PYTHON, _JOB],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=working_folder,
            env={**inherited, **variables},
            **APART_FROM_THE_TERMINAL,  # the parent gets Ctrl-C, and then stops the child
        )
    try:
        _send_job(job, child)
        while _is_running(child) and not (must_stop() or job.should_be_pruned()):
            on_progress(job.progress())
    finally:
        _stop(child, must_kill)
    if job.should_be_pruned():
        Outcome(steps=job.progress().steps).write(job.folder / OUTCOME)
    elif not (job.outcome() or must_stop()):
        job.failure(
            f"Its process ended with status {child.returncode}. It may have crashed or run out of "
            f"memory: see its {OUTPUT}, or lower --jobs."
        ).write(job.folder / OUTCOME)
    elif child.returncode == supervisor.KILLED and not job.outcome():
        warn(f"{job.name}, seed {job.seed} was killed before it saved. It keeps its previous save.")
    outcome = job.outcome()
    if outcome and not (job.keep_state or was_trained or outcome.may_be_retried):
        delete_state(job.folder)


def delete_state(run: Path) -> None:
    """Delete the index and the chunks of a run's state, and no other file."""
    folder = RunFolder(run).state
    with suppress(OSError):
        for path in (folder / "index.json", *folder.glob("[0-9a-f]" * 32)):
            path.unlink()
        folder.rmdir()


def _send_job(job: Job, child: subprocess.Popen[bytes]) -> None:
    paths = [str(Path(path).absolute()) for path in sys.path]
    fields = asdict(job) | {"folder": str(job.folder.resolve())}
    _send(child, f"{json.dumps(paths)}\n{json.dumps(fields)}")


def _send(child: subprocess.Popen[bytes], line: str) -> None:
    assert child.stdin is not None
    with suppress(OSError):  # the child has ended, which the caller reports
        child.stdin.write(f"{line}\n".encode())
        child.stdin.flush()


def _is_running(child: subprocess.Popen[bytes]) -> bool:
    with suppress(subprocess.TimeoutExpired):
        child.wait(_POLL_SECONDS)
    return child.returncode is None


def _stop(child: subprocess.Popen[bytes], must_kill: Callable[[], bool]) -> None:
    """Have the supervisor stop its job, and wait until all the job's processes have ended."""
    assert child.stdin is not None
    _send(child, "stop")
    while _is_running(child):
        if must_kill():
            _send(child, "kill")
    with suppress(OSError):
        child.stdin.close()
