"""The one training loop. Every method is a plugin of it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from qtool.experience.choices import random_actions
from qtool.experience.history import History
from qtool.experience.records import Array, Episode, Progress, State, Steps, View
from qtool.plugin.agent import Agent
from qtool.plugin.base import Part
from qtool.plugin.environment import Environment
from qtool.plugin.exploration import Exploration
from qtool.plugin.network import Network
from qtool.plugin.replay import Replay
from qtool.plugin.schedule import Schedule
from qtool.recipe.tables import EnvTable
from qtool.training.cadence import Cadence, chunks
from qtool.training.checks import check_steps, check_view
from qtool.training.episodes import EpisodeCounter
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
    replay: Replay
    network: Network
    agent: Agent
    learner: "Learner"
    cadence: Cadence
    learning_rate: Schedule
    warmup_rng: np.random.Generator
    stopwatch: Stopwatch
    progress: Progress = field(default_factory=Progress)
    is_learning: bool = True
    """Once this is False, the loop only plays."""
    stage: Literal["waiting", "playing", "learning"] = "waiting"
    """Where in a step the loop is, which after an exception tells what is still whole."""

    def run(self) -> Iterator[list[Episode]]:
        """Step and learn without end, yielding after each step the episodes that it finished."""
        copies, lap = np.arange(self.env_settings.count), self.stopwatch.lap
        while True:
            self.stage = "playing"
            view = self.environment.observe(copies)
            check_view(view)
            lap("environment")
            actions = self._act(self.history.push(view))
            lap("acting")
            steps = self.environment.step(actions)
            check_steps(steps)
            self.stage = "learning"
            episodes = self.counter.add(steps)
            steps = self._count(steps, episodes)
            lap("environment")
            self.replay.add(self._for_learning(steps))
            lap("replay")
            if self.is_learning and (due := self.cadence.due(self.progress)):
                self._learn(due)
            self.stage = "waiting"
            yield episodes

    def _act(self, view: View) -> Array:
        if self.progress.steps >= self.cadence.warmup_steps:
            return self.exploration.act(view, self.learner.q, self.progress)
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
        progress.failures += int(np.count_nonzero(failures))
        return steps

    def _for_learning(self, steps: Steps) -> Steps:
        rewards, settings = steps.learning_rewards, self.env_settings
        if settings.reward_scale != 1:
            rewards = rewards * settings.reward_scale
        if limit := float(settings.reward_clip):
            rewards = rewards.clip(-limit, limit)
        if (bonus := self.exploration.observe(steps, self.progress)) is not None:
            rewards = rewards + bonus
        is_unchanged = rewards is steps.learning_rewards
        return steps if is_unchanged else replace(steps, learning_rewards=rewards)

    def _learn(self, due: int) -> None:
        learner, progress, lap = self.learner, self.progress, self.stopwatch.lap
        rate = self.learning_rate.at(progress)
        sizes = chunks(due, learner.fused_updates)
        for ids, batch in self.replay.batches(sizes, learner.q, progress):
            lap("replay")
            phase = "learning" if learner.is_compiled else "compiling"
            errors = learner.update(batch, rate)
            progress.updates += len(errors)
            lap(phase)
            self.replay.feedback(ids, errors)

    def metrics(self) -> dict[str, float]:
        """What the plugins and the schedules stand at."""
        metrics = {"learning_rate": self.learning_rate.at(self.progress)}
        for plugin in (self.environment, *self._plugins().values()):
            metrics |= plugin.metrics(self.progress)
        return metrics

    def get_state(self) -> State:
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

    def _plugins(self) -> dict[str, Part]:
        return {name: getattr(self, name) for name in ("exploration", "replay", "network", "agent")}

    def _parts(self) -> dict[str, Any]:
        others = ("environment", "history", "counter", "learner")
        return self._plugins() | {name: getattr(self, name) for name in others}

    def _rngs(self) -> dict[str, np.random.Generator]:
        plugins = {name: plugin.setup.rng for name, plugin in self._plugins().items()}
        return {"warmup": self.warmup_rng, **plugins}
