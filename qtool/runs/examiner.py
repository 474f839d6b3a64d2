"""The evaluations of a run: its baseline, the periodic ones, and the final play."""

from collections.abc import Callable
from dataclasses import astuple

from qtool.experience.choices import random_actions
from qtool.experience.records import Array, State, View
from qtool.recipe.recipe import Recipe
from qtool.runs.journal import Journal
from qtool.runs.result import Evaluation
from qtool.runs.value_trace import ValueTrace
from qtool.training import seeds
from qtool.training.cadence import passes_multiple
from qtool.training.evaluation import Evaluator, Policy, Score, epsilon_greedy
from qtool.training.loop import Loop
from qtool.training.selection import BestPolicy


class Examiner:
    """Scores a loop's policy, on episodes that no earlier evaluation has played."""

    def __init__(
        self,
        recipe: Recipe,
        loop: Loop,
        *,
        evaluator: Evaluator | None,
        journal: Journal,
        after_step: Callable[[], None],
        save_best: Callable[[], None],
    ) -> None:
        self._settings, self._seed, self._loop = recipe.eval, recipe.seed, loop
        self._evaluator, self._journal = evaluator, journal
        self._after_step, self._save_best = after_step, save_best
        self._is_real_time = loop.environment.is_real_time
        """Then it plays only after training, as there is one keyboard and no time to spare."""
        self.best = BestPolicy()
        self.latest: Evaluation | None = None
        self.random_return: float | None = None
        self._final_play_step: int | None = None

    def score_baseline(self) -> None:
        is_wanted = self._evaluator and self._settings.baseline and not self._is_real_time
        if not is_wanted or self.random_return is not None:
            return
        rng = seeds.generator(self._seed, "baseline")
        actions = self._loop.environment.spaces.actions

        def act(view: View) -> Array:
            return random_actions(rng, len(view.copies), actions.count, view.observations.masks)

        self.random_return = self._score(act, "baseline", self._settings.episodes).mean

    def is_due(self, examined_step: int) -> bool:
        progress, interval = self._loop.progress, self._settings.every_steps
        has_passed = passes_multiple(interval, examined_step, progress.steps)
        return has_passed and progress.updates > 0 and not self._is_real_time

    def evaluate(self) -> bool:
        """Score the policy, keep it if it is the best, and tell whether the goal is met."""
        step = self._loop.progress.steps
        goal, episodes = self._settings.stop_at, self._settings.episodes
        if not self._evaluator or (self.latest and self.latest.step == step):
            return False
        purpose, is_confirmed = "evaluation", False
        score = self._score_the_agent(purpose, episodes)
        if goal is not None and score.mean >= goal:
            # The first was picked for being high, so only the second is a fair measure.
            first, score = score, self._score_the_agent("confirmation", episodes)
            self._record(first, purpose)  # only now, as a signal may end the second
            purpose, is_confirmed = "confirmation", score.mean >= goal
        if is_best := self.best.consider(score, step, is_confirmed=is_confirmed):
            self._save_best()
        self._record(score, purpose, is_best=is_best)
        self._journal.values(self._trace.points(), step)
        return is_confirmed

    def play_at_the_end(self) -> None:
        step = self._loop.progress.steps
        if (episodes := self._settings.final_episodes) and self._final_play_step != step:
            self._record(self._score_the_agent("final", episodes), "final")
            self._final_play_step = step

    def _score_the_agent(self, purpose: str, episodes: int) -> Score:
        rng = seeds.generator(self._seed, f"ε of {purpose} {self._loop.progress.steps}")
        self._trace = ValueTrace(self._loop.learner.q)
        policy = self._trace.around(epsilon_greedy(self._trace.q, self._settings.epsilon, rng))
        return self._score(policy, purpose, episodes)

    def _score(self, policy: Policy, purpose: str, episodes: int) -> Score:
        assert self._evaluator is not None
        fresh = seeds.integers(self._seed, purpose, episodes, self._loop.progress.steps)
        try:
            with seeds.globals_set_aside(fresh[0]):
                return self._evaluator.score(policy, fresh, lambda _: self._after_step())
        finally:
            self._loop.stopwatch.lap("evaluation")

    def _record(self, score: Score, purpose: str, *, is_best: bool = False) -> None:
        progress = self._loop.progress
        self.latest = Evaluation(progress.steps, score.mean, score.standard_error)
        self._journal.evaluation(score, progress, purpose, is_best=is_best)

    def get_state(self) -> State:
        return {
            "best": self.best.get_state(),
            "latest": self.latest and list(astuple(self.latest)),
            "random_return": self.random_return,
            "final_play_step": self._final_play_step,
        }

    def set_state(self, state: State) -> None:
        self.best.set_state(state["best"])
        self.latest = state["latest"] and Evaluation(*state["latest"])
        self.random_return, self._final_play_step = state["random_return"], state["final_play_step"]
