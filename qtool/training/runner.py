"""Running the trainer inline, overlapped with the environment's step, or in the background."""

import gc
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from time import perf_counter
from typing import Any, Literal, TypeVar

from qtool.experience.records import Array, Steps
from qtool.training.timing import Stopwatch, updates_by
from qtool.training.trainer import Trainer

Result = TypeVar("Result")

MAX_DELAY_SECONDS = 1.0
"""In the background, updates that have waited longer than this are skipped."""
_THREAD_SWITCH_SECONDS = 0.0005


class Runner:
    """Decides when, and on which thread, the trainer stores steps and makes updates.

    - inline: after each step, and acting waits for it.
    - overlapped: updates run during the next step of the environment. Both wait for each other,
      so the result does not depend on which is faster.
    - background: acting never waits, and updates are skipped if they fall behind.
    """

    def __init__(self, trainer: Trainer, stopwatch: Stopwatch, *, overlap: bool) -> None:
        self.mode: Literal["inline", "overlapped", "background"]
        self.mode = "overlapped" if overlap else "inline"
        self.is_learning = True
        """If False, steps are still stored but no update is made."""
        self.error: BaseException | None = None
        """What a job on the other thread has raised. No later job runs."""
        self._trainer, self._lap = trainer, stopwatch.lap
        self._next_round_step = 0
        """No update can become due before this step."""
        self._thread = ThreadPoolExecutor(1, "trainer")  # started by its first job

    def step_environment(self, step: Callable[[Array], Result], actions: Array) -> Result:
        """Step the environment. When overlapped, make the updates that are due meanwhile."""
        if self.mode != "overlapped" or (due := self._updates_due(self._scheduled())) <= 0:
            return step(actions)
        phase = "learning" if self._trainer.learner.is_compiled else "compiling"
        updating = self._on_the_thread(self._trainer.learn, due)
        try:
            return step(actions)
        finally:
            self._lap("environment")
            updating.result()
            self._lap(phase)

    def store_and_learn(self, steps: Steps) -> None:
        """Add the steps to the replay buffer and, unless overlapped, make the updates due."""
        if self.mode == "background":
            self.submit(self._catch_up, steps, self._scheduled(), perf_counter())
            return
        trainer = self._trainer
        trainer.store(steps)
        if self.mode == "inline" and trainer.progress.steps >= self._next_round_step:
            plan = trainer.plan
            ahead = (plan.warmup_steps - trainer.progress.steps - 1) % plan.every_steps
            self._next_round_step = trainer.progress.steps + ahead + 1
            if (due := self._updates_due(self._scheduled())) > 0:
                trainer.learn(due, self._lap)
                return
        self._lap("replay")

    def submit(self, job: Callable[..., None], *arguments: Any) -> None:
        """Run a job that uses the trainer: now, or in the background after the earlier ones."""
        if self.mode != "background":
            job(*arguments)
        elif self.error:
            raise self.error
        else:
            self._on_the_thread(job, *arguments)

    @contextmanager
    def in_the_background(self) -> Iterator[None]:
        """Use the background mode within the block, which ends when all its jobs are done."""
        mode, self.mode, interval = self.mode, "background", sys.getswitchinterval()
        # Neither the busy thread nor a garbage collection of Keras's objects may delay acting.
        sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
        gc.freeze()
        try:
            yield
        finally:
            try:
                self._on_the_thread(lambda: None).result()  # raises if any job has failed
            finally:
                self.mode = mode
                gc.unfreeze()
                sys.setswitchinterval(interval)

    def _scheduled(self) -> int:
        """Count the updates that should have been made by now."""
        trainer = self._trainer
        by_steps = updates_by(trainer.plan, trainer.progress.steps)
        return int(trainer.offline_updates) + by_steps if self.is_learning else 0

    def _updates_due(self, scheduled: int) -> int:
        """Count how many of the scheduled updates are neither made nor skipped yet."""
        return scheduled - self._trainer.progress.updates - self._trainer.skipped_updates

    def _catch_up(self, steps: Steps, scheduled: int, submitted_at: float) -> None:
        is_late = perf_counter() - submitted_at > MAX_DELAY_SECONDS
        self._trainer.store(steps)
        due = self._updates_due(scheduled)
        if due > 0 and is_late:
            self._trainer.skipped_updates += due
        elif due > 0:
            self._trainer.learn(due)

    def _on_the_thread(self, job: Callable[..., None], *arguments: Any) -> Future[None]:
        def run() -> None:
            if self.error:
                raise self.error
            try:
                job(*arguments)
            except BaseException as error:
                self.error = error
                raise

        return self._thread.submit(run)
