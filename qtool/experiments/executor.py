"""The base class that runs several jobs at once, and its subclass for this machine."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from qtool.experiments.jobs import Job, JobProgress, OnProgress, Outcome
from qtool.experiments.process import run_in_subprocess, usable_cores
from qtool.runs.signals import StopRequest

_TICK_SECONDS = 0.25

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
