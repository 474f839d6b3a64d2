"""Who does the jobs: this machine's cores, or a cluster."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from qtool.experiments.jobs import Job, JobProgress, Outcome
from qtool.experiments.process import run_in_subprocess, usable_cores
from qtool.runs.signals import StopRequest

_TICK_SECONDS = 0.25

Task = Callable[[], Any]


class Executor(ABC):
    """Does tasks, `size` at a time, each on a thread that waits for its jobs."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.running: dict[str, tuple[Job, JobProgress]] = {}
        """By the job's folder."""
        self.stop_reason: str | None = None
        self._stopping = threading.Event()

    def do(self, job: Job) -> Outcome | None:
        """For a task to call. None if the executor was stopped first."""
        if self._stopping.is_set():
            return None
        try:
            self._do(job, lambda seen: self.running.update({str(job.folder): (job, seen)}))
        finally:
            self.running.pop(str(job.folder), None)
        return job.outcome()

    def tasks_for(self, jobs: Iterable[Job]) -> Iterator[Task]:
        """Each gives its job and the outcome."""
        return (partial(lambda job: (job, self.do(job)), job) for job in jobs)

    @abstractmethod
    def _do(self, job: Job, tell: Callable[[JobProgress], None]) -> None: ...

    def work(self, tasks: Iterator[Task], tick: Callable[[], None]) -> Iterator[Any]:
        """Their results as they come. A task is asked for only when it can begin.

        A signal stops the jobs, each once it is saved, and sets `stop_reason`.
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
        """Let go of any connection."""


class LocalExecutor(Executor):
    """Each job has its own share of the cores."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        cores = usable_cores()
        self._shares: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
        for place in range(size):
            self._shares.put(cores[place::size] if size <= len(cores) else [])

    def _do(self, job: Job, tell: Callable[[JobProgress], None]) -> None:
        cores = self._shares.get()
        try:
            tell(JobProgress())
            threads, must_stop = len(cores) or 1, self._stopping.is_set
            run_in_subprocess(job, threads=threads, cores=cores, tell=tell, must_stop=must_stop)
        finally:
            self._shares.put(cores)
