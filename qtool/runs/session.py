"""Driving the loop to a limit, with evaluations, logs and saves on the way."""

import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from copy import copy, deepcopy
from time import perf_counter
from typing import Any

from qtool.errors import Diverged, QtoolWarning
from qtool.experience.records import Episode, State
from qtool.recipe.recipe import Recipe
from qtool.runs import checkpoint
from qtool.runs.atomic import WriteError
from qtool.runs.display import Display
from qtool.runs.examiner import Examiner
from qtool.runs.folder import RunFolder
from qtool.runs.journal import Journal
from qtool.runs.limits import limit_reached, shares_done
from qtool.runs.result import Run, Status, run_to_json
from qtool.runs.saver import Saver
from qtool.runs.signals import StopRequest
from qtool.runs.statistics import RecentMeans
from qtool.training import seeds
from qtool.training.cadence import next_multiple, passes_multiple
from qtool.training.evaluation import Evaluator
from qtool.training.loop import Loop
from qtool.training.selection import BestPolicy

TICK_SECONDS = 0.25
NO_UPDATES = (
    "The run ends before its first update, so nothing is learned. "
    "Make it longer, or lower train.warmup_steps or train.every_steps."
)


class _Stopped(Exception):
    """Leaves training or an evaluation when a signal has come."""


class Session:
    """One run, from its first step or its saved state to its result."""

    def __init__(
        self, recipe: Recipe, loop: Loop, evaluator: Evaluator | None, folder: RunFolder
    ) -> None:
        self._recipe, self._loop, self._progress = recipe, loop, loop.progress
        self._folder, self._saver = folder, Saver(recipe, loop, folder)
        self._journal = Journal(folder, window_episodes=recipe.train.window_episodes)
        self._examiner = Examiner(
            recipe,
            loop,
            evaluator=evaluator,
            journal=self._journal,
            after_step=self._stay_responsive,
            save_best=self._saver.save_best,
        )
        self.ending: dict[str, Any] = {}
        """Why and after how many seconds training ended, once it has."""
        self._milestones: dict[str, int] = {}
        """When the run was solved and when it stopped learning, once that has happened."""
        self._examined_step = 0
        """No evaluation is still owed for a step up to this one."""
        self._shown_means = RecentMeans()
        self._next_tick = self._saved_at_second = 0.0
        self._saved_at_step = 0
        self._stop = StopRequest()

    @property
    def device(self) -> str:
        return self._loop.learner.gpu or "CPU"

    def forget_the_best(self) -> None:
        self._examiner.best = BestPolicy()

    def run(self, display: Display) -> Run:
        self._display = display
        step, tensorboard = self._progress.steps, self._recipe.train.tensorboard
        with self._stop, self._journal.opened(step=step, tensorboard=tensorboard):
            try:
                with suppress(_Stopped):
                    self._examiner.score_baseline()
                    self.ending = self.ending or self._train()
                    self._examiner.play_at_the_end()
            except (Exception, SystemExit) as error:  # games call sys.exit when they are closed
                self._save_what_is_left(error)
                raise
            return self._finish()

    def _train(self) -> dict[str, Any]:
        loop, stepping, progress = self._loop, self._loop.run(), self._progress
        if loop.environment.is_real_time:  # too few games are played to rank its policies
            self.forget_the_best()
        with loop.keeping_pace():
            while not (reason := limit_reached(self._recipe.train, loop)):
                self._stay_responsive()
                if self._examiner.is_due(self._examined_step) and self._meets_its_goal():
                    return {"stop_reason": "stop_at", "seconds": loop.stopwatch.elapsed}
                self._examined_step = steps = progress.steps
                loop.stopwatch.lap("reporting")
                self._report_and_save(self._step_until_needed(stepping), before=steps)
        seconds = loop.stopwatch.elapsed
        if loop.environment.is_real_time:  # its evaluation takes minutes
            self._save()
        if not progress.updates:
            warnings.warn(NO_UPDATES, QtoolWarning, stacklevel=1)
        return {"stop_reason": "stop_at" if self._meets_its_goal() else reason, "seconds": seconds}

    def _step_until_needed(self, stepping: Iterator[list[Episode]]) -> list[Episode]:
        """Past all the steps that end no episode and make nothing due."""
        step, moment, progress = self._next_due_step(), self._next_due_moment(), self._progress
        while True:
            episodes = next(stepping)
            if episodes or progress.steps >= step or self._stop.reason or perf_counter() >= moment:
                return episodes

    def _next_due_step(self) -> float:
        train, evaluations = self._recipe.train, self._recipe.eval.every_steps
        intervals = train.steps, train.report_every_steps, train.checkpoint_every_steps, evaluations
        return min(next_multiple(interval, self._progress.steps) for interval in intervals)

    def _next_due_moment(self) -> float:
        train, began = self._recipe.train, perf_counter() - self._loop.stopwatch.elapsed
        end = 60 * (train.max_minutes or math.inf)
        save = self._saved_at_second + 60 * (train.checkpoint_every_minutes or math.inf)
        return min(self._next_tick, began + end, began + save)

    def _report_and_save(self, episodes: list[Episode], *, before: int) -> None:
        train, progress = self._recipe.train, self._progress
        must_report = passes_multiple(train.report_every_steps, before, progress.steps)
        must_save = passes_multiple(train.checkpoint_every_steps, before, progress.steps)
        if episodes:
            self._record(episodes)
            counts = progress.episodes - len(episodes), progress.episodes
            must_report |= passes_multiple(train.report_every_episodes, *counts)
            must_save |= passes_multiple(train.checkpoint_every_episodes, *counts)
        if must_report:
            self._journal.report(self._loop, self._landmarks())
        unsaved_minutes = (self._loop.stopwatch.elapsed - self._saved_at_second) / 60
        if must_save or 0 < (train.checkpoint_every_minutes or 0) <= unsaved_minutes:
            self._save(is_numbered=must_save)

    def _record(self, episodes: list[Episode]) -> None:
        train, step, recent = self._recipe.train, self._progress.steps, self._journal.recent
        for number, episode in enumerate(episodes, self._progress.episodes - len(episodes) + 1):
            self._journal.episode(episode, step=step, number=number)
            if recent.has_reached(train.solved_at):
                self._note_solved(number)
            if self._progress.updates and recent.has_reached(train.stop_learning_at):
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

    def _stay_responsive(self) -> None:
        if self._stop.reason:
            raise _Stopped
        if (now := perf_counter()) >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            self._journal.flush()
            self._display.show(self._status())

    def _status(self) -> Status:
        return Status(
            progress=copy(self._progress),
            done=min(max(shares_done(self._recipe.train, self._loop).values()), 1.0),
            seconds=self._loop.stopwatch.elapsed,
            metrics=self._journal.metrics(self._loop, self._shown_means) | self._landmarks(),
            evaluation=self._examiner.latest,
        )

    def _save(self, *, is_numbered: bool = False) -> None:
        self._journal.flush()
        playing = self._playing_state()
        if self._loop.environment.is_real_time:  # play goes on until it is written
            playing = deepcopy(playing)
        self._loop.helper.do(self._write, playing, is_numbered)
        self._saved_at_second = self._loop.stopwatch.elapsed

    def _write(self, playing: State, is_numbered: bool) -> None:
        """A job for the helper, which by then has learned from just the steps that were played."""
        self._journal.sync()
        steps, is_best = playing["loop"]["progress"]["steps"], self._examiner.best.step is None
        self._saver.save_last(steps, is_best=is_best, is_numbered=is_numbered)
        self._saver.save_state(playing | {"learning": self._loop.learning.get_state()})
        self._saved_at_step = steps

    def _save_what_is_left(self, error: BaseException) -> None:
        """Of a step that broke off while it was learned from, only the weights can be kept."""
        loop = self._loop
        with suppress(Exception):
            self._journal.flush()
            if not isinstance(error, Diverged):
                self._saver.save_last(loop.progress.steps, is_best=self._examiner.best.step is None)
            if loop.stage == "playing":  # some copies may have taken the step, and others not
                count, steps = self._recipe.env.core.count, self._progress.steps
                loop.environment.reset(seeds.integers(self._recipe.seed, "restart", count, steps))
            if loop.stage != "learning" and not isinstance(error, WriteError | Diverged):
                self._save()
        error.add_note(
            f"The run stopped after step {self._progress.steps:,}. "
            f"`qtool resume` continues {self._folder.path} from step {self._saved_at_step:,}."
        )

    def _finish(self) -> Run:
        self._save()  # before the last report, which a run that goes on would not have made
        self._journal.report(self._loop, self._landmarks())
        self._journal.flush()
        self._display.show(self._status(), is_last=True)
        examiner, steps = self._examiner, self._progress.steps
        # After a kill, best.keras can be from a later step than the state that was resumed.
        best_step = checkpoint.read_description(self._folder.best).steps
        latest = examiner.latest
        run = Run(
            run_dir=self._folder.path,
            steps=steps,
            episodes=self._progress.episodes,
            updates=self._progress.updates,
            seconds=self.ending.get("seconds", self._loop.stopwatch.elapsed),
            stop_reason=self._stop.reason or self.ending["stop_reason"],
            timings=dict(self._loop.stopwatch.seconds),
            mean_return=self._journal.recent.metrics().get("mean_return"),
            best_step=best_step,
            best_return=examiner.best.mean if examiner.best.step == best_step else None,
            final_return=latest.mean if latest and latest.step == steps else None,
            random_return=examiner.random_return,
            backend=str(self._recipe.backend),
            device=self.device,
            **self._milestones,
        )
        result = run_to_json(run)
        del result["run_dir"]  # the folder may be moved
        self._folder.write_manifest({"versions": checkpoint.versions(), "result": result})
        return run

    def get_state(self) -> State:
        return self._playing_state() | {"learning": self._loop.learning.get_state()}

    def _playing_state(self) -> State:
        return {
            "loop": self._loop.get_state(),
            "journal": self._journal.get_state(),
            "examiner": self._examiner.get_state(),
            "timings": self._loop.stopwatch.get_state(),
            "globals": seeds.get_globals(),
            "ending": dict(self.ending),
            "milestones": dict(self._milestones),
            "examined_step": self._examined_step,
        }

    def set_state(self, state: State) -> None:
        self._loop.set_state(state["loop"])
        self._loop.learning.set_state(state["learning"])
        self._journal.set_state(state["journal"])
        self._examiner.set_state(state["examiner"])
        self._loop.stopwatch.set_state(state["timings"])
        seeds.set_globals(state["globals"])  # last, as an environment may draw while it catches up
        self.ending, self._milestones = dict(state["ending"]), dict(state["milestones"])
        self._examined_step = state["examined_step"]
        self._saved_at_second = self._loop.stopwatch.elapsed
        self._saved_at_step = self._progress.steps
        self._shown_means.read(self._loop.learner.metric_totals, self._progress.updates)
