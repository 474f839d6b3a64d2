"""The callback that evaluates the agent during a run, and chooses best.keras."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qtool import seeds
from qtool.acting.actor import Policy, greedy_policy, no_network, random_policy
from qtool.acting.evaluation import Evaluator, info_by_key
from qtool.errors import suggest, warn
from qtool.experience.records import Episode, Evaluation, Progress, Score, State, Steps
from qtool.plugin.callback import Callback
from qtool.recipe.tables import EvalTable, info_objective
from qtool.training.callbacks.values import ValueTrace
from qtool.training.curve import NOISE_MARGIN, Curve, Point

if TYPE_CHECKING:
    from qtool.training.session import Session

_SHARE_OF_THE_TIME, _LEAST_SECONDS = 0.1, 2.0
"""How much of `train.max_minutes` one evaluation may take."""
_FEWEST_EVALUATIONS = 16
_LONGEST_LOOP = 32
_PATIENCE_WHILE_LOSING = 4


class Latest(NamedTuple):
    step: int
    mean: float
    standard_error: float
    episodes: int | None = None
    cut_off: int | None = None


class _OutOfTime(Exception):
    """Leaves the evaluation of random play."""


class BestPolicy:
    """Keeps the newest policy that no earlier one has clearly beaten.

    The highest of many noisy scores is mostly the luckiest, while a later policy has learned
    more. So each evaluation sets a threshold at its mean less the noise margin, and a policy
    becomes the best if its own mean reaches the highest threshold so far. The threshold never
    falls, so a slow decline cannot pass. Without noise, the highest mean simply wins.
    """

    def __init__(
        self, step: int | None = None, mean: float | None = None, threshold: float | None = None
    ) -> None:
        self.step, self.mean, self.threshold = step, mean, threshold
        """`mean` is the best policy's mean return, whatever it was chosen by."""
        self.episodes: int | None = None
        self.cut_off: int | None = None
        self.games: dict[str, Any] | None = None

    def consider(
        self, values: Sequence[float], step: int, mean_return: float, *, must_win: bool = False
    ) -> bool:
        """Return whether the policy whose episodes had these values is now the best."""
        threshold = -math.inf if self.threshold is None else self.threshold
        if (mean := fmean(values)) < threshold and not must_win:
            return False
        standard_error = float(np.std(values)) / math.sqrt(max(len(values) - 1, 1))
        self.step, self.mean = step, mean_return
        self.threshold = max(threshold, mean - NOISE_MARGIN * standard_error)
        return True


def _share_in_a_loop(tail: Sequence[Steps]) -> float:
    """Return the share of the last step's observations that their episodes have just had before."""
    last = tail[-1]
    repeats = np.zeros(len(last.copies), bool)
    for steps in tail:
        _, rows, earlier = np.intersect1d(last.copies, steps.copies, return_indices=True)
        now, then = last.next_observations.take(rows), steps.observations.take(earlier)
        same = [now.frames[name] == then.frames[name] for name in now.frames]
        repeats[rows] |= np.all([a.all(axis=tuple(range(1, a.ndim))) for a in same], axis=0)
    return float(repeats.mean())


class EvalCallback(Callback):
    """Scores a random policy first, then the agent periodically and at the end, on new episodes.

    A real-time game is evaluated only after training, as there is one keyboard and no spare time.
    With a single instance, an evaluation waits for the training episode to end.
    """

    run: "Session"

    def __init__(self, settings: EvalTable, evaluator: Evaluator | None) -> None:
        self._settings, self._evaluator = settings, evaluator
        self.best = BestPolicy()
        self.latest: Latest | None = None
        self.random_return: float | None = None
        self.curve = Curve()
        self.share_in_a_loop = 0.0
        """The share of the latest episodes that were repeating themselves when they ended."""
        self._could_earn_more = False
        """Whether most of the latest episodes terminated, although their other steps paid."""
        self._final_play_step: int | None = None
        self._last_seconds = 0.0
        self._objective = info_objective(settings.best_by or "")
        self._has_warned = self._has_shortened = self._is_waiting = False

    def on_start(self) -> None:
        if self.run.loop.environment.is_real_time:
            if not self.run.ending:  # too few games are played to rank it against the earlier best
                self.best = BestPolicy()
        elif self._evaluator:
            self.every_steps = self._settings.every_steps
            if self._settings.baseline and self.random_return is None:
                self._score_the_baseline()

    def on_interval(self) -> None:
        # A saved state may have it due even without `every_steps`.
        if self.every_steps and self.run.progress.updates and self._has_the_time():
            is_playing = self.run.progress.steps and not self.run.loop.is_offline
            self._is_waiting = bool(is_playing and self._shares_the_environment)
            if not self._is_waiting:
                self._evaluate()

    def _has_the_time(self) -> bool:
        """Return whether `eval.time_share` has room for an evaluation, and for the last one."""
        share, stopwatch = self._settings.time_share, self.run.loop.stopwatch
        if not (share and self.run.progress.steps):  # the pretrained policy may stay the best
            return True
        coming = 2 * self._last_seconds
        return stopwatch.seconds["evaluation"] + coming <= share * (stopwatch.elapsed + coming)

    def note_an_ending(self) -> None:
        """Make the evaluation that was waiting for a training episode to end."""
        if self._is_waiting:
            self._evaluate()
            self._is_waiting = False

    @property
    def _shares_the_environment(self) -> bool:
        return bool(self._evaluator and self._evaluator.environment is self.run.loop.environment)

    def on_training_end(self) -> None:
        self._evaluate()
        step = self.run.progress.steps
        if (episodes := self._settings.final_episodes) and self._final_play_step != step:
            self._announce(self._play_the_agent("final", episodes)[0], "final")
            self._final_play_step = step

    def metrics(self, progress: Progress) -> dict[str, float]:
        return {} if self.random_return is None else {"random_return": self.random_return}

    def _score_the_baseline(self) -> None:
        rng = seeds.generator(self.run.recipe.seed, "baseline")
        policy = random_policy(self.run.loop.setup.spaces, rng)
        try:
            score, episodes = self._play(policy, "baseline", self._settings.episodes)
        except _OutOfTime:
            warn(
                "Random play is not scored, as it would take more than a tenth of "
                "train.max_minutes. To save that time too, set eval.baseline = false."
            )
            return
        self._objective_values(episodes)  # so that a misspelt eval.best_by is reported at once
        self.random_return = score.mean
        self.curve.random = Point(0, score.mean, score.standard_error)
        if (goal := self._settings.stop_at) is not None and score.mean >= goal:
            warn(
                f"Random play scores {score.mean:g}, which already meets eval.stop_at = {goal:g}, "
                "so the run may stop before it has learned. Raise that, or set it to false."
            )

    def _evaluate(self) -> None:
        """Score the policy, save it if it is the best, and end training if it meets the goal."""
        run, goal, count = self.run, self._settings.stop_at, self._settings.episodes
        if not self._evaluator or (self.latest and self.latest.step == run.progress.steps):
            return
        purpose, is_confirmed = "evaluation", False
        score, episodes = self._play_the_agent(purpose, count)
        if goal is not None and score.mean >= goal:
            # The first score was picked for being high, so only the second is a fair measure.
            first, (score, episodes) = score, self._play_the_agent("confirmation", count)
            self._announce(first, purpose)  # only now, as a signal may interrupt the second
            purpose, is_confirmed = "confirmation", score.mean >= goal
        values, must_win = self._objective_values(episodes), is_confirmed and not self._objective
        is_best = bool(values) and self.best.consider(
            values, run.progress.steps, score.mean, must_win=must_win
        )
        if is_best:
            self.best.episodes, self.best.cut_off = score.episodes, score.cut_off
            self.best.games = score.games
            run.saver.save_best()
        if is_confirmed:
            run.reporter.note_solved(run.progress.episodes)
            run.stop()
            run.ending["stop_reason"] = "stop_at"  # also at the step where a limit was reached
        self.curve.points.append(Point(run.progress.steps, score.mean, score.standard_error))
        patience = self._settings.patience_steps
        if patience and self._could_earn_more:
            patience *= _PATIENCE_WHILE_LOSING
        if patience and self.curve.has_plateaued(patience):
            run.end_training("plateau")
        self._announce(score, purpose, is_best=is_best)
        run.logger.log_values(self._trace.points())

    def _objective_values(self, episodes: list[Episode]) -> list[float]:
        """Return what `eval.best_by` measures in each episode that has it. Higher is better."""
        if not self._objective:
            return [episode.total_reward for episode in episodes]
        (key, sign), found = self._objective, info_by_key(episodes)
        if key not in found and not self._has_warned:
            self._has_warned = True
            warn(
                f"eval.best_by needs the number `{key}` in the last `info` of an episode, and no "
                f"episode of this evaluation had it. {suggest(key, found)} "
                "Until one has, best.keras is the same as last.keras."
            )
        return [sign * value for value in found.get(key, ())]

    def _play_the_agent(self, purpose: str, count: int) -> tuple[Score, list[Episode]]:
        rng = seeds.generator(self.run.recipe.seed, f"ε of {purpose} {self.run.progress.steps}")
        actions = self.run.loop.setup.spaces.actions
        self._trace = ValueTrace(greedy_policy(actions, self._settings.epsilon, rng), actions)
        return self._play(self._trace.choose, purpose, count)

    def _play(self, policy: Policy, purpose: str, count: int) -> tuple[Score, list[Episode]]:
        assert self._evaluator is not None
        run = self.run
        fresh = seeds.integers(run.recipe.seed, purpose, count, run.progress.steps)
        seconds, began = self._seconds_allowed(purpose), perf_counter()

        tail: deque[Steps] = deque(maxlen=_LONGEST_LOOP)
        terminated, before_the_end = 0, 0.0

        def after_step(steps: Steps) -> None:
            nonlocal terminated, before_the_end
            terminated += sum(steps.terminal.tolist())
            before_the_end += sum(steps.rewards[~steps.terminal].tolist())
            tail.append(steps)
            run.stay_responsive()
            if purpose == "baseline" and perf_counter() - began > 1.5 * self._most_seconds():
                raise _OutOfTime

        try:
            with seeds.globals_set_aside(fresh[0]):
                q = no_network if purpose == "baseline" else run.loop.learner.q
                score, episodes = self._evaluator.play(q, policy, fresh, after_step, seconds)
        finally:
            self._last_seconds = perf_counter() - began
            if self._shares_the_environment:
                restart = seeds.integers(run.recipe.seed, "restart", 1, run.progress.steps)
                run.loop.environment.reset(restart)
        self.share_in_a_loop = _share_in_a_loop(tail) * (1 - terminated / score.episodes)
        self._could_earn_more = before_the_end > 0 and 2 * terminated > score.episodes
        if score.episodes < count and not (self._has_shortened or self._settings.time_share):
            self._has_shortened = True
            warn(
                f"An evaluation of {count:,} episodes would take more than a tenth of "
                f"train.max_minutes, so it has fewer: this one had {score.episodes:,}."
            )
        return score, episodes

    def _seconds_allowed(self, purpose: str) -> float:
        """Return the time after which an evaluation begins no more episodes."""
        if purpose == "final" or self.run.loop.environment.is_real_time:
            return math.inf
        if not (share := self._settings.time_share):
            return self._most_seconds()
        own = share * self.run.loop.stopwatch.elapsed / _FEWEST_EVALUATIONS
        return min(max(own, _LEAST_SECONDS / 2), self._most_seconds())

    def _most_seconds(self) -> float:
        minutes = self.run.recipe.train.max_minutes
        if not minutes or self.run.loop.environment.is_real_time:
            return math.inf
        return max(60 * minutes * _SHARE_OF_THE_TIME, _LEAST_SECONDS)

    def _announce(self, score: Score, purpose: str, *, is_best: bool = False) -> None:
        step = self.run.progress.steps
        self.latest = Latest(step, score.mean, score.standard_error, score.episodes, score.cut_off)
        evaluation = Evaluation(**asdict(score), step=step, purpose=purpose, is_best=is_best)
        self.run.emit("on_evaluation", evaluation)

    def get_state(self) -> State:
        best = self.best
        return {
            "best": {"step": best.step, "mean": best.mean, "threshold": best.threshold},
            "best_counts": [best.episodes, best.cut_off],
            "best_games": best.games,
            "is_waiting": self._is_waiting,
            "latest": self.latest and self.latest._asdict(),
            "random_return": self.random_return,
            "final_play_step": self._final_play_step,
            "curve": self.curve.get_state(),
            "share_in_a_loop": self.share_in_a_loop,
        }

    def set_state(self, state: State) -> None:
        self.best = BestPolicy(**state["best"])
        self.best.episodes, self.best.cut_off = state.get("best_counts", (None, None))
        self.best.games = state.get("best_games")
        self.curve = Curve.from_state(state.get("curve", {}))
        self.share_in_a_loop = state.get("share_in_a_loop", 0.0)
        self._is_waiting = state.get("is_waiting", False)
        self.latest = state["latest"] and Latest(**state["latest"])
        self.random_return, self._final_play_step = state["random_return"], state["final_play_step"]
