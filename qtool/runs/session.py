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
from qtool.runs.examiner import Examiner
from qtool.runs.folder import RunFolder
from qtool.runs.journal import Journal
from qtool.runs.result import Run, Status
from qtool.runs.signals import StopRequest
from qtool.runs.statistics import RecentMeans
from qtool.training.cadence import passes_multiple
from qtool.training.evaluation import Evaluator
from qtool.training.loop import Loop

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
        self._folder, self._journal, self._display = folder, journal, display
        self._examiner = Examiner(
            recipe,
            loop,
            evaluator=evaluator,
            journal=journal,
            after_step=self._between_evaluation_steps,
            save_best=lambda: self._save(folder.best),
        )
        self._milestones: dict[str, int] = {}
        """When the run was solved and when it stopped learning, once that has happened."""
        self._shown_means = RecentMeans()
        self._next_tick = 0.0
        self._stop = StopRequest()

    def run(self) -> Run:
        self._folder.write_manifest({"versions": checkpoint.versions()})
        reason, seconds = "", None
        with self._stop:
            try:
                self._examiner.score_baseline()
                reason = self._train()
                seconds = self._loop.stopwatch.elapsed
                if not self._stop.reason:
                    reason = "stop_at" if self._meets_its_goal() else reason
                    self._examiner.play_at_the_end()
            except _Stopped:
                pass
            except Exception as error:
                self._save_what_is_left(error)
                raise
            return self._finish(
                self._stop.reason or reason, seconds or self._loop.stopwatch.elapsed
            )

    def _train(self) -> str:
        train, progress, before = self._recipe.train, self._progress, self._progress.steps
        for episodes in self._loop.run():
            must_report = passes_multiple(train.report_every_steps, before, progress.steps)
            must_save = passes_multiple(train.checkpoint_every_steps, before, progress.steps)
            if episodes:
                self._record(episodes)
                counts = progress.episodes - len(episodes), progress.episodes
                must_report |= passes_multiple(train.report_every_episodes, *counts)
                must_save |= passes_multiple(train.checkpoint_every_episodes, *counts)
            if must_report:
                self._journal.report(self._loop, self._landmarks())
            if must_save:
                self._save_last(keep=train.keep_checkpoints or 0)
            if reason := self._stop.reason or self._limit_reached():
                return reason
            is_due = passes_multiple(self._recipe.eval.every_steps, before, progress.steps)
            if is_due and progress.updates and self._meets_its_goal():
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
        train, step, recent = self._recipe.train, self._progress.steps, self._journal.recent
        for number, episode in enumerate(episodes, self._progress.episodes - len(episodes) + 1):
            self._journal.episode(episode, step=step, number=number)
            if recent.has_reached(train.solved_at):
                self._note_solved(number)
            if recent.has_reached(train.stop_learning_at):
                self._milestones.setdefault("learning_stopped_at_step", step)
                self._loop.is_learning = False

    def _meets_its_goal(self) -> bool:
        if is_met := self._examiner.evaluate():
            self._note_solved(self._progress.episodes)
        return is_met

    def _note_solved(self, episode: int) -> None:
        self._milestones.setdefault("solved_at_step", self._progress.steps)
        self._milestones.setdefault("solved_at_episode", episode)

    def _landmarks(self) -> dict[str, float]:
        """The figures that are found once and then stay."""
        baseline = self._examiner.random_return
        return {**({} if baseline is None else {"random_return": baseline}), **self._milestones}

    def _between_evaluation_steps(self) -> None:
        if self._stop.reason:
            raise _Stopped
        self._tick()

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
        if self._examiner.best.step is None:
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
            metrics=self._journal.metrics(self._loop, self._shown_means) | self._landmarks(),
            evaluation=self._examiner.latest,
        )

    def _finish(self, reason: str, seconds: float) -> Run:
        self._journal.report(self._loop, self._landmarks())
        self._save_last()
        self._display.show(self._status(), is_last=True)
        examiner, steps = self._examiner, self._progress.steps
        latest = examiner.latest
        run = Run(
            run_dir=self._folder.path,
            steps=steps,
            episodes=self._progress.episodes,
            updates=self._progress.updates,
            seconds=seconds,
            stop_reason=reason,
            timings=dict(self._loop.stopwatch.seconds),
            mean_return=self._journal.recent.metrics().get("mean_return"),
            best_step=examiner.best.step or steps,
            best_return=examiner.best.mean,
            final_return=latest.mean if latest and latest.step == steps else None,
            random_return=examiner.random_return,
            backend=str(self._recipe.backend),
            **self._milestones,
        )
        result = run.to_json()
        del result["run_dir"]  # the folder may be moved
        self._folder.write_manifest({"versions": checkpoint.versions(), "result": result})
        return run

    def get_state(self) -> State:
        return {
            "loop": self._loop.get_state(),
            "journal": self._journal.get_state(),
            "examiner": self._examiner.get_state(),
            "milestones": dict(self._milestones),
        }

    def set_state(self, state: State) -> None:
        self._loop.set_state(state["loop"])
        self._journal.set_state(state["journal"])
        self._examiner.set_state(state["examiner"])
        self._milestones = dict(state["milestones"])
