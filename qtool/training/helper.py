"""Who does the work that a real-time environment cannot wait for."""

import gc
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

BEHIND_SECONDS = 1.0
_SWITCH_SECONDS = 0.0005


class Helper:
    """Does jobs in the order given: at once, or within `in_the_background` on another thread."""

    def __init__(self) -> None:
        self.is_behind = False
        """The job now being done has had to wait long."""
        self._jobs: queue.SimpleQueue[Any] | None = None
        self._error: BaseException | None = None

    def do(self, job: Callable[..., None], *arguments: Any) -> None:
        """Raises what an earlier job has raised."""
        if self._jobs is None:
            job(*arguments)
        elif self._error:
            raise self._error
        else:
            self._jobs.put((perf_counter(), job, arguments))

    @contextmanager
    def in_the_background(self) -> Iterator[None]:
        """The block ends when all its jobs are done."""
        jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._jobs = jobs
        thread = threading.Thread(target=self._work, args=[jobs], name="helper", daemon=True)
        with _short_pauses():
            thread.start()
            try:
                yield
            finally:
                jobs.put(None)
                thread.join()
                self._jobs, self.is_behind = None, False
                error, self._error = self._error, None
                if error:  # even if the block was left by another, such as a request to stop
                    raise error

    def _work(self, jobs: queue.SimpleQueue[Any]) -> None:
        try:
            for given_at, job, arguments in iter(jobs.get, None):
                self.is_behind = perf_counter() - given_at > BEHIND_SECONDS
                job(*arguments)
        except BaseException as error:
            self._error = error


@contextmanager
def _short_pauses() -> Iterator[None]:
    """Neither a busy thread nor a collection of Keras's million objects may hold up acting."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)
