"""The one training loop. Every method is a plugin of it."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from qtool.acting.rollout import Rollout, count_steps
from qtool.experience.episodes import NO_EPISODES, Episodes
from qtool.plugin import Environment, Exploration, Progress, Setup, State, Steps
from qtool.plugin.base import overrides
from qtool.seeds import get_generators, set_generators
from qtool.training.runner import Runner
from qtool.training.timing import Stopwatch
from qtool.training.trainer import Trainer
from qtool.training.transforms import RewardTransform

if TYPE_CHECKING:
    from qtool.learner.learner import Learner


@dataclass(kw_only=True)
class Loop:
    """Acts, stores and learns. All state is in the parts, so a run can stop at any yield."""

    setup: Setup
    """Its random number generator chooses the warm-up's actions."""
    environment: Environment
    exploration: Exploration
    rollout: Rollout
    reward_transforms: list[RewardTransform]
    trainer: Trainer
    learner: "Learner"
    runner: Runner
    progress: Progress
    stopwatch: Stopwatch
    last_step: int = 0
    """Offline, a round of updates is cut short at this step."""
    _stage: Literal["between steps", "acting", "learning"] = "between steps"

    def run(self) -> Iterator[Episodes]:
        """Step all environments and learn, without end. Yield the episodes that each step ends."""
        rollout, runner, progress = self.rollout, self.runner, self.progress
        stopwatch, take_actions = self.stopwatch, self.rollout.take_actions
        has_a_bonus = overrides(self.exploration, Exploration, "observe")
        changes_rewards = has_a_bonus or self.reward_transforms
        yield from self.learn_offline()
        while True:
            self._stage, progress.seconds = "acting", stopwatch.elapsed
            steps, episodes = runner.step_environment(take_actions, rollout.choose_actions())
            self._stage = "learning"
            steps = count_steps(progress, steps, episodes)
            stopwatch.lap("environment")
            if len(steps.copies):  # in real time, no step may have finished yet
                steps = self._with_learning_rewards(steps) if changes_rewards else steps
                runner.store_and_learn(steps)
            self._stage = "between steps"
            yield episodes

    def learn_offline(self) -> Iterator[Episodes]:
        """Learn from the demonstrations alone, and yield after each round of updates.

        It ends when pretraining does. With `train.offline` it never ends, and counts each update as
        a step, so that limits, schedules and intervals need no other unit.
        """
        progress, trainer, at_once = self.progress, self.trainer, self.setup.updates
        while (left := trainer.offline_updates - progress.updates) > 0:
            self._stage, progress.seconds = "learning", self.stopwatch.elapsed
            if self.is_offline and self.last_step > progress.steps:
                left = self.last_step - progress.steps
            trainer.learn(int(min(left, at_once)), self.stopwatch.lap)
            progress.steps = progress.updates if self.is_offline else 0
            self._stage = "between steps"
            yield NO_EPISODES

    @property
    def is_offline(self) -> bool:
        return self.trainer.offline_updates == math.inf

    def _with_learning_rewards(self, steps: Steps) -> Steps:
        """Scale and clip the rewards, take off action costs, and add the exploration's bonus."""
        rewards = steps.learning_rewards
        for transform in self.reward_transforms:
            rewards = transform(rewards, steps.actions)
        if (bonus := self.exploration.observe(steps, self.progress)) is not None:
            rewards = rewards + np.asarray(bonus)
        is_unchanged = rewards is steps.learning_rewards
        return steps if is_unchanged else replace(steps, learning_rewards=rewards)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enter this around `run`. In real time it moves learning to the background."""
        if not self.environment.is_real_time:
            yield
            return
        self.learner.prepare_to_act(self.setup.count)
        with self.runner.in_the_background(), closing(self.environment):
            yield

    def recover(self, seeds: list[int]) -> bool:
        """After an exception, make the state fit to be saved. Return False if it cannot be."""
        if self._stage == "learning" or self.runner.error:
            return False
        if self._stage == "acting":  # some environments may have taken the step, and others not
            self.environment.reset(seeds)
        return True

    def metrics(self) -> dict[str, float]:
        """Collect the current metrics of the plugins and the learning rate."""
        if self.is_offline:
            return self.trainer.metrics()
        acting = self.environment.metrics(self.progress) | self.exploration.metrics(self.progress)
        return acting | self.trainer.metrics()

    def get_state(self) -> State:
        """Return the state of acting. The trainer has its own, as it may run on another thread."""
        return {
            "progress": {k: v for k, v in asdict(self.progress).items() if k != "seconds"},
            "is_learning": self.runner.is_learning,
            "generators": get_generators(self._generators()),
            "exploration": self.exploration.get_state(),
            "rollout": self.rollout.get_state(),
        }

    def set_state(self, state: State) -> None:
        for name, value in state["progress"].items():
            setattr(self.progress, name, value)
        self.runner.is_learning = state["is_learning"]
        set_generators(self._generators(), state["generators"])
        self.exploration.set_state(state["exploration"])
        self.rollout.set_state(state["rollout"])

    def _generators(self) -> dict[str, np.random.Generator]:
        return {"warmup": self.setup.rng, "exploration": self.exploration.setup.rng}
