"""The one training loop. Every method is a plugin of it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from qtool.experience.choices import random_actions
from qtool.experience.history import History
from qtool.experience.records import Array, Episode, Progress, State, Steps, View
from qtool.plugin.environment import Environment
from qtool.plugin.exploration import Exploration
from qtool.recipe.tables import EnvTable
from qtool.training.cadence import Cadence
from qtool.training.checks import check_steps, check_view
from qtool.training.episodes import EpisodeCounter
from qtool.training.helper import Helper
from qtool.training.learning import Learning
from qtool.training.stopwatch import Stopwatch

if TYPE_CHECKING:
    from qtool.learner.learner import Learner


@dataclass(kw_only=True)
class Loop:
    """The parts of a run. All state is in them, and none in `run`, so it can stop at any yield."""

    environment: Environment
    env_settings: EnvTable
    history: History
    counter: EpisodeCounter
    exploration: Exploration
    learning: Learning
    helper: Helper
    cadence: Cadence
    overlaps: bool
    """A step's updates are made during the next step."""
    action_costs: Array | None
    warmup_rng: np.random.Generator
    stopwatch: Stopwatch
    progress: Progress
    is_learning: bool = True
    """Once this is False, the loop only plays."""
    stage: Literal["waiting", "playing", "learning"] = "waiting"
    """Where in a step the loop is, which after an exception tells what is still whole."""

    @property
    def learner(self) -> "Learner":
        return self.learning.learner

    def run(self) -> Iterator[list[Episode]]:
        """Step and learn without end, yielding after each step the episodes that it finished."""
        copies, lap = np.arange(self.env_settings.count), self.stopwatch.lap
        while True:
            self.stage = "playing"
            view = self.environment.observe(copies)
            check_view(view)
            lap("environment")
            actions = self._act(self.history.push(view)) if len(view.copies) else view.copies
            lap("acting")
            steps = (
                self._step_and_learn(actions) if self.overlaps else self.environment.step(actions)
            )
            check_steps(steps)
            self.stage = "learning"
            episodes = self.counter.add(steps)
            steps = self._count(steps, episodes)
            lap("environment")
            if len(steps.copies):
                updates = 0 if self.overlaps else self._updates_so_far()
                self.helper.do(self.learning.take, self._for_learning(steps), updates)
            self.stage = "waiting"
            yield episodes

    @contextmanager
    def keeping_pace(self) -> Iterator[None]:
        """Around `run`. In real time, nothing that acting would wait for is left on its thread."""
        if not self.environment.is_real_time:
            yield
            return
        self.learner.prepare_to_act(self.env_settings.count)
        with self.helper.in_the_background(), closing(self.environment):
            yield

    def _updates_so_far(self) -> int:
        return self.cadence.updates_by(self.progress.steps) if self.is_learning else 0

    def _step_and_learn(self, actions: Array) -> Steps:
        """Neither touches what the other does, so the result does not depend on which is faster."""
        phase = "learning" if self.learner.is_compiled else "compiling"
        updating = self.learning.begin_to_catch_up(self._updates_so_far())
        try:
            return self.environment.step(actions)
        finally:
            if updating:
                self.stopwatch.lap("environment")
                self.stage = "learning"
                updating.result()
                self.stage = "playing"
                self.stopwatch.lap(phase)

    def _act(self, view: View) -> Array:
        if self.progress.steps >= self.cadence.warmup_steps:
            return np.asarray(self.exploration.act(view, self.learner.exploring_q, self.progress))
        actions = self.environment.spaces.actions.count
        return random_actions(self.warmup_rng, len(view.copies), actions, view.observations.masks)

    def _count(self, steps: Steps, episodes: list[Episode]) -> Steps:
        """Advance the progress, and mark the steps that end a successful episode."""
        progress, failures = self.progress, steps.terminal
        if episodes and (winners := {episode.copy for episode in episodes if episode.success}):
            successes = np.array([copy in winners for copy in steps.copies.tolist()])
            steps, failures = replace(steps, successes=successes), failures & ~successes
            progress.successes += len(winners)
        progress.steps += len(steps.copies)
        progress.episodes += len(episodes)
        progress.failures += sum(failures.tolist())
        return steps

    def _for_learning(self, steps: Steps) -> Steps:
        rewards, settings = steps.learning_rewards, self.env_settings
        if settings.reward_scale != 1:
            rewards = rewards * settings.reward_scale
        if limit := float(settings.reward_clip):
            rewards = rewards.clip(-limit, limit)
        if self.action_costs is not None:
            rewards = rewards - self.action_costs[steps.actions]
        if (bonus := self.exploration.observe(steps, self.progress)) is not None:
            rewards = rewards + np.asarray(bonus)
        is_unchanged = rewards is steps.learning_rewards
        return steps if is_unchanged else replace(steps, learning_rewards=rewards)

    def metrics(self) -> dict[str, float]:
        """What the plugins and the schedules stand at."""
        environment, exploration, progress = self.environment, self.exploration, self.progress
        return (
            environment.metrics(progress) | exploration.metrics(progress) | self.learning.metrics()
        )

    def get_state(self) -> State:
        """Without the learning's, which only the helper can take."""
        return {
            "progress": asdict(self.progress),
            "is_learning": self.is_learning,
            "generators": {name: rng.bit_generator.state for name, rng in self._rngs().items()},
            **{name: part.get_state() for name, part in self._parts().items()},
        }

    def set_state(self, state: State) -> None:
        for name, value in state["progress"].items():
            setattr(self.progress, name, value)
        self.is_learning = state["is_learning"]
        for name, rng in self._rngs().items():
            rng.bit_generator.state = state["generators"][name]
        for name, part in self._parts().items():
            part.set_state(state[name])

    def _parts(self) -> dict[str, Any]:
        names = ("exploration", "environment", "history", "counter")
        return {name: getattr(self, name) for name in names}

    def _rngs(self) -> dict[str, np.random.Generator]:
        return {"warmup": self.warmup_rng, "exploration": self.exploration.setup.rng}
