"""Driving the loop to a limit, with evaluations, logs and saves on the way."""

from contextlib import suppress
from copy import copy
from pathlib import Path
from time import perf_counter

from qtool.errors import RunError
from qtool.experience.records import Episode, State
from qtool.recipe.recipe import Recipe
from qtool.runs import checkpoint
from qtool.runs.display import Display
from qtool.runs.folder import RunFolder
from qtool.runs.journal import Journal
from qtool.runs.result import Run, Status
from qtool.runs.signals import StopRequest
from qtool.runs.statistics import RecentMeans
from qtool.training import seeds
from qtool.training.cadence import passes_multiple
from qtool.training.evaluation import Evaluator, Score, epsilon_greedy
from qtool.training.loop import Loop
from qtool.training.selection import BestPolicy

TICK_SECONDS = 0.25


class _Stopped(Exception):
    """Leaves an evaluation when a signal has come."""


class Session:
    """One run, from its first step to its result."""

    def __init__(
        self,
        recipe: Recipe,
        loop: Loop,
        *,
        evaluator: Evaluator | None,
        folder: RunFolder,
        journal: Journal,
        display: Display,
    ) -> None:
        self._recipe, self._loop, self._progress = recipe, loop, loop.progress
        self._evaluator, self._folder = evaluator, folder
        self._journal, self._display = journal, display
        self._best = BestPolicy()
        self._solved_at_step: int | None = None
        self._evaluation: tuple[int, float, float] | None = None
        self._shown_means = RecentMeans()
        self._next_tick = 0.0
        self._stop = StopRequest()

    def run(self) -> Run:
        self._folder.write_manifest({"versions": checkpoint.versions()})
        with self._stop:
            try:
                reason = self._train()
                seconds = self._loop.stopwatch.elapsed
                if not self._stop.reason and self._evaluate():
                    reason = "stop_at"
            except Exception as error:
                self._save_what_is_left(error)
                raise
            return self._finish(self._stop.reason or reason, seconds)

    def _train(self) -> str:
        train, progress, before = self._recipe.train, self._progress, self._progress.steps
        for episodes in self._loop.run():
            if episodes:
                self._record(episodes)
            if passes_multiple(train.report_every_steps, before, progress.steps):
                self._journal.report(self._loop)
            if passes_multiple(train.checkpoint_every_steps, before, progress.steps):
                self._save_last(keep=train.keep_checkpoints or 0)
            if reason := self._stop.reason or self._limit_reached():
                return reason
            is_due = passes_multiple(self._recipe.eval.every_steps, before, progress.steps)
            if is_due and progress.updates and self._evaluate():
                return "stop_at"
            before = progress.steps
            self._tick()
            self._loop.stopwatch.lap("reporting")
        raise AssertionError("the loop has no end of its own")

    def _shares_done(self) -> dict[str, float]:
        train, progress = self._recipe.train, self._progress
        shares = {}
        if train.steps:
            shares["steps"] = progress.steps / train.steps
        if train.episodes:
            shares["episodes"] = progress.episodes / train.episodes
        if train.max_minutes:
            shares["max_minutes"] = self._loop.stopwatch.elapsed / 60 / train.max_minutes
        return shares

    def _limit_reached(self) -> str | None:
        for limit, share in self._shares_done().items():
            if share >= 1:
                return limit
        return None

    def _record(self, episodes: list[Episode]) -> None:
        first_number = self._progress.episodes - len(episodes) + 1
        for number, episode in enumerate(episodes, first_number):
            self._journal.episode(episode, step=self._progress.steps, number=number)
            if not self._solved_at_step and self._journal.recent.averages(
                self._recipe.train.solved_at
            ):
                self._solved_at_step = self._progress.steps

    def _evaluate(self) -> bool:
        """Score the policy, keep it if it is the best, and tell whether the goal is met."""
        step, goal = self._progress.steps, self._recipe.eval.stop_at
        if self._evaluator is None or (self._evaluation and self._evaluation[0] == step):
            return False
        try:
            score, is_confirmed = self._score(self._evaluator, "evaluation"), False
            if goal is not None and score.mean >= goal:
                # The first was picked for being high, so only the second is a fair measure.
                self._journal.evaluation(score, self._progress, is_best=False)
                score = self._score(self._evaluator, "confirmation")
                is_confirmed = score.mean >= goal
        except _Stopped:
            return False
        finally:
            self._loop.stopwatch.lap("evaluation")
        self._evaluation = step, score.mean, score.standard_error
        if is_best := self._best.consider(score, step, is_confirmed=is_confirmed):
            self._save(self._folder.best)
        self._journal.evaluation(score, self._progress, is_best=is_best)
        if is_confirmed:
            self._solved_at_step = self._solved_at_step or step
        return is_confirmed

    def _score(self, evaluator: Evaluator, purpose: str) -> Score:
        def after_step() -> None:
            if self._stop.reason:
                raise _Stopped
            self._tick()

        recipe = self._recipe
        fresh = seeds.integers(recipe.seed, purpose, recipe.eval.episodes, self._progress.steps)
        with seeds.globals_set_aside(fresh[0]):
            return evaluator.score(epsilon_greedy(self._loop.learner.q), fresh, after_step)

    def _save(self, path: Path) -> None:
        description = checkpoint.Description(
            recipe=self._recipe.to_tables(),
            spaces=self._loop.environment.spaces,
            history=self._recipe.env.core.history,
            steps=self._progress.steps,
        )
        checkpoint.save(self._loop.learner.q_model(), description, path)
        self._loop.stopwatch.lap("saving")

    def _save_last(self, keep: int = 0) -> None:
        self._save(self._folder.last)
        if keep:
            self._folder.keep_last(self._progress.steps, keep=keep)
        if self._best.step is None:
            self._folder.make_last_the_best()

    def _save_what_is_left(self, error: Exception) -> None:
        """Weights that are not finite are refused, so the last good checkpoint stays."""
        with suppress(RunError, OSError):
            self._save_last()
        error.add_note(
            f"The run stopped after step {self._progress.steps:,}. "
            f"What it had saved is in {self._folder.path}."
        )

    def _tick(self) -> None:
        if (now := perf_counter()) >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            self._journal.flush()
            self._display.show(self._status())

    def _status(self) -> Status:
        return Status(
            progress=copy(self._progress),
            done=min(max(self._shares_done().values()), 1.0),
            seconds=self._loop.stopwatch.elapsed,
            metrics=self._journal.metrics(self._loop, self._shown_means),
            evaluation=self._evaluation,
        )

    def _finish(self, reason: str, seconds: float) -> Run:
        self._journal.report(self._loop)
        self._save_last()
        self._display.show(self._status(), is_last=True)
        run = Run(
            run_dir=self._folder.path,
            steps=self._progress.steps,
            episodes=self._progress.episodes,
            updates=self._progress.updates,
            seconds=seconds,
            stop_reason=reason,
            solved_at_step=self._solved_at_step,
            timings=dict(self._loop.stopwatch.seconds),
            mean_return=self._journal.recent.metrics().get("mean_return"),
            best_step=self._best.step or self._progress.steps,
            best_return=self._best.mean,
            backend=str(self._recipe.backend),
        )
        result = run.to_json()
        del result["run_dir"]  # the folder may be moved
        self._folder.write_manifest({"versions": checkpoint.versions(), "result": result})
        return run

    def get_state(self) -> State:
        return {
            "loop": self._loop.get_state(),
            "journal": self._journal.get_state(),
            "best": self._best.get_state(),
            "solved_at_step": self._solved_at_step,
            "evaluation": self._evaluation and list(self._evaluation),
        }

    def set_state(self, state: State) -> None:
        self._loop.set_state(state["loop"])
        self._journal.set_state(state["journal"])
        self._best.set_state(state["best"])
        self._solved_at_step = state["solved_at_step"]
        self._evaluation = state["evaluation"] and tuple(state["evaluation"])
